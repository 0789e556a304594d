import numpy as np
import pytest

from support.browser import chromium_page
from support.studies import grids
from unghost.study import analyse

pytestmark = pytest.mark.filterwarnings("ignore:.*text window")


@pytest.fixture(scope="module")
def _page():
    with chromium_page(viewport={"width": 360, "height": 740}) as page:
        page.set_default_timeout(15_000)
        yield page


@pytest.fixture
def page(_page, built, tmp_path):
    """The test fails if the page logs an error, or asks for anything but itself."""
    built.save(tmp_path)
    _page.address, requests = (tmp_path / "user-study.html").as_uri(), set()
    _page.context.on("request", lambda request: requests.add(request.url.partition("#")[0]))
    yield _page
    assert (_page.errors, _page.outside_requests) == ([], [])
    assert {url for url in requests if not url.startswith(("data:", "blob:"))} == {_page.address}


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def choose(place):
    """The keys that go to the next group of options, and choose one."""
    return ["Tab", *(["ArrowDown"] * place or ["Space"])]


def start(page, number):
    page.goto(f"{page.address}#{number}")
    press(page, "Tab", "Enter", "Tab", "Enter", "Tab", "Enter")


def test_the_study_is_taken_by_keyboard_on_a_phone_and_analysed(page, built, tmp_path):
    key, expected = built.key, []
    page.goto(page.address)
    assert "Write to <i>us</i>." in page.inner_text("#welcome")
    press(page, "Tab", "9", "9", "Enter")
    assert page.is_visible("#welcome")
    press(page, "Backspace", "Backspace", "2", "Enter")
    assert page.inner_text("h1") == "Example 1 of 2"
    press(page, "Tab", "Enter", "Tab", "Enter")
    for place, entry in enumerate(key["lists"][1]):
        shown = key["maps"][entry // 2]
        first, second, _ = key["photos"][shown["photo"]]["prompts"]
        options = [*([second, first] if entry % 2 else [first, second]), "None of them"]
        right = [first, second, "None of them"][shown["prompt"]]
        assert page.locator("#options label").all_inner_texts() == options
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        chosen = place % 3 if shown["method"] else options.index(right)
        press(page, *choose(chosen), "Enter")
        assert not page.is_visible("#reveal")  # without a confidence
        press(page, *choose(place)[1:], "Enter")
        if place == 1:
            page.reload()
        assert page.inner_text("h1") == f"Heatmap {place + 1} of 5"
        assert page.locator("#verdict b").all_inner_texts() == [options[chosen], right]
        assert not page.is_visible("#guess")
        press(page, *choose(1), "Enter")
        if shown["method"]:
            expected.append([shown["method"], shown["arm"], options[chosen] == right, place + 1, 2])
    page.reload()
    with page.expect_download() as started:
        press(page, "Tab", "Enter")
    started.value.save_as(tmp_path / "answers" / started.value.suggested_filename)
    rows = list(analyse(tmp_path / "answers", tmp_path).rows())
    columns = ("method", "arm", "accuracy", "confidence", "trust")
    assert [[row[name] for name in columns] for row in rows] == expected
    assert {row["participant"] for row in rows} == {2}


def test_the_heat_lies_where_its_grid_says(page, built):
    start(page, 3)
    grid = grids(built)[built.key["lists"][2][0] // 2]
    light = page.evaluate(
        """([rows, columns]) => {
          const canvas = document.querySelector("canvas"), { width, height } = canvas;
          const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
          return Array.from({ length: rows * columns }, (_, i) => {
            const y = ((i / columns | 0) + 0.5) * height / rows | 0;
            const at = 4 * (y * width + ((i % columns + 0.5) * width / columns | 0));
            return data[at] + data[at + 1];
          });
        }""",
        list(grid.shape),
    )
    assert np.corrcoef(light, grid.ravel())[0, 1] > 0.95


def test_neither_another_tab_nor_another_number_undoes_an_answer(page):
    start(page, 4)
    with page.context.new_page() as other:
        other.goto(f"{page.address}#4")
        assert other.is_visible("#guess")
        press(page, *choose(0), *choose(0), "Enter")
        other.wait_for_selector("#reveal")
    page.goto(f"{page.address}#0")
    page.wait_for_selector("#unknown")
    page.go_back()
    page.wait_for_selector("#reveal")


def test_a_browser_without_storage_says_so_and_goes_on(page):
    with page.context.new_page() as other:
        other.add_init_script(
            "Object.defineProperty(window, 'localStorage', { get() { throw 1 } })"
        )
        other.address = page.address
        start(other, 5)
        press(other, *choose(0), *choose(0), "Enter", *choose(0), "Enter")
        assert (other.is_visible("#unkept"), other.inner_text("h1")) == (True, "Heatmap 2 of 5")
