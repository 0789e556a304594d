import io
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from support.written_runs import write_run
from unghost._utils.storage import Storage
from unghost.report import page as report_page
from unghost.report.page import open_results, write_report


def listed(page, gallery):
    """Each card's prompt and file name."""
    cards = page.locator(f"{gallery} article").all_inner_texts()
    return [(lines[0], lines[-1]) for lines in (text.strip().splitlines() for text in cards)]


def table(page):
    return page.locator(".prompts tbody th").all_inner_texts()


def pixels(frame):
    frame.scroll_into_view_if_needed()
    frame.locator("canvas.drawn").wait_for()
    frame.locator("img").evaluate("image => image.decode()")
    return np.asarray(Image.open(io.BytesIO(frame.screenshot())).convert("RGB")).astype(int)


def test_the_worst_hallucinations_come_first_and_then_the_misses(small, visit):
    page = visit(small.report())
    assert page.locator("main h2").first.inner_text() == "Worst hallucinations"
    wrong = [("dog", "tall.png"), ("dog", "wide.png"), ("cat", "Café.png")]
    assert listed(page, "#hallucinations") == wrong
    assert listed(page, "#misses") == [("dog", "Café.png"), ("dog", small.images[3])]
    expect(page.locator("#totals")).to_contain_text("42.9%hallucinated: 3 of 7 absent")
    expect(page.locator("#totals")).to_contain_text("40.0%missed: 2 of 5 labelled")
    cat = page.locator("tr", has_text="cat").locator("td")
    assert cat.all_text_contents()[:3] == ["75.0%3 of 4", "50.0%1 of 2", "0.0%0 of 2"]
    assert cat.locator(".histogram").get_attribute("title").endswith("0.9 to 1.0: 2")
    for text in ("abc123", "<b>torn.jpg", "It is <i>truncated."):
        expect(page.locator("#about")).to_contain_text(text)


def test_a_prompt_shows_its_strongest_and_most_doubtful(small, visit):
    page = visit(write_report(small.write(distractors=["sofa"]), top=2))
    page.locator(".prompts").get_by_text("cat").click()
    expect(page.locator("main")).to_contain_text("OSP removed: sofa")
    assert [name for _, name in listed(page, "#strongest")] == ["wide.png", "tall.png"]
    assert [name for _, name in listed(page, "#doubtful")] == ["Café.png", small.images[3]]
    page.go_back()
    expect(page.locator(".prompts")).to_be_visible()


def test_cards_and_prompts_say_what_the_model_prefers(small, visit):
    rivals = [[None, None, "fox"], [None, None, "<b>wolf"], [None, "pup", "<b>wolf"], [None] * 3]
    page = visit(small.report(rivals=rivals))
    expect(page.locator("#hallucinations .verdict")).to_have_text(["seen"] * 3)
    missed = ["not seen; the model prefers pup", "not seen"]
    expect(page.locator("#misses .verdict")).to_have_text(missed)
    page.locator("#misses article button").first.click()
    expect(page.locator("#large-facts")).to_contain_text(f"0.10, {missed[0]}Labelsmissed")
    page = visit(write_report(small.root.parent / "run"), "prompt=2")
    expect(page.locator("main")).to_contain_text("prefers <b>wolf (2 images), fox (1 image).")
    expect(page.locator(".verdict b").first).to_have_text("<b>wolf")
    page.get_by_text("Previous prompt").click()
    expect(page.locator("h2.name")).to_have_text("cat")
    expect(page.locator("main")).not_to_contain_text("removed")  # they were not the user's words


@pytest.mark.parametrize("rank", [0, 1], ids=["wide", "tall"])
def test_the_overlay_lines_up_and_follows_the_slider(small, visit, rank):
    page = visit(small.report())
    frame = page.locator("#strongest .picture").nth(rank)
    page.locator("#opacity").fill("0")
    bare = pixels(frame)
    page.locator("#opacity").fill("100")
    heated = pixels(frame)

    def box(mask):
        rows, columns = (np.flatnonzero(mask.sum(axis) > 8) for axis in (1, 0))
        return np.array([columns[0], rows[0], columns[-1], rows[-1]])

    left, top, right, bottom = photo = box((abs(bare - 128) < 4).all(-1))
    assert (right - left) / (bottom - top) == pytest.approx([3, 1 / 3][rank], rel=0.06)
    changed = abs(heated - bare).sum(-1) > 30
    assert box(changed) == pytest.approx(photo, abs=2)
    quarter = [left, top, (left + right) / 2, (top + bottom) / 2]
    assert box(changed & (heated[..., 0] > 185)) == pytest.approx(quarter, abs=3)


def test_sorting_and_search(small, visit):
    page, hostile = visit(small.report()), small.prompts[2]
    assert table(page) == ["dog", "cat", hostile]
    page.get_by_role("button", name="Seen", exact=True).click()
    assert table(page) == ["cat", "dog", hostile]
    page.get_by_role("button", name="Seen", exact=True).click()
    assert table(page) == [hostile, "dog", "cat"]
    page.locator("#search").fill("DOG")
    assert table(page) == ["dog"]
    page.locator("#search").fill("cafe")
    assert listed(page, "main") == [(prompt, "Café.png") for prompt in small.prompts]
    page.locator("#search").fill("zebra")
    expect(page.locator("#status")).to_have_text("0 prompts and 0 images match.")


def test_hostile_text_stays_text(small, visit):
    page = visit(small.report(), "q=onerror")
    assert listed(page, "main")[1] == (small.prompts[2], small.images[3])  # after the miss
    page.locator("article a").nth(1).click()
    expect(page.locator("h2.name")).to_have_text(small.prompts[2])
    assert page.locator("h1").count() == 1
    assert page.locator("img:not([src^='data:'])").count() == 0


def test_the_keyboard_reaches_the_examples(small, visit):
    page = visit(small.report())
    page.locator("#opacity").press("Home")
    expect(page.locator("canvas").first).to_have_css("opacity", "0")
    for key in ("Tab", "Enter", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#large-title")).to_have_text("dog (2 of 3)")
    for key in ("Escape", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("h2.name")).to_have_text("dog")
    expect(page.locator("main")).to_be_focused()


def test_nothing_overflows_on_a_phone(small, visit):
    report = small.report()
    for view in ("", "prompt=2"):
        page = visit(report, view)
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_lost_photos_and_maps_get_placeholders(small, visit, tmp_path):
    folder = small.write(kept=False)
    shutil.move(small.root, tmp_path / "moved")
    page = visit(write_report(folder))
    expect(page.locator(".picture").first).to_have_text("Photo not found · Map not kept")
    expect(page.locator("#notes")).to_contain_text("4 of 4 photos could not be read")
    assert page.locator("canvas, img").count() == 0
    page = visit(write_report(folder, images=tmp_path / "moved"))
    expect(page.locator(".picture").first).to_have_text("Map not kept")
    assert page.locator("canvas").count() == 0 < page.locator("img").count()


def test_daam_is_ranked_by_peak_and_never_judged(small, visit):
    page = visit(small.report(method="daam", scale="raw"))
    expect(page.locator("#notes")).to_contain_text("ranked by the map's peak")
    assert listed(page, "#strongest")[:2] == [("cat", "wide.png"), ("cat", "tall.png")]
    page.locator(".prompts").get_by_text("cat").click()
    expect(page.locator("#strongest")).to_contain_text("absent")
    page.locator("#strongest article button").first.click()
    shown = " ".join(page.locator("main, #totals, dialog").all_inner_texts()).lower()
    assert [word for word in ("hallucinat", "miss", "seen", "null") if word in shown] == []


def test_the_budget_is_kept_stated_and_shared(small, visit, tmp_path):
    prompts, rng = [f"prompt {n}" for n in range(300)], np.random.default_rng(0)
    scores, grid = rng.random((4, 300)), rng.random((24, 24))
    folder = write_run(tmp_path / "run", small.root, small.images, prompts, scores, grid=grid)
    html = report_page.report_html(open_results(Storage(folder)), 4, budget=500_000)
    (path := tmp_path / "page.html").write_text(html, "utf-8")
    assert 450_000 < path.stat().st_size <= 500_000
    page = visit(path)
    expect(page.locator("#notes")).to_contain_text("To stay within 0.5 MB")
    expect(page.locator("#notes")).to_contain_text("of 1,200 examples")
    assert len(table(page)) == 100
    expect(page.locator("section:has(.prompts) .extent")).to_have_text("100 of 300")
    page.get_by_role("button", name="Show 200 more").click()
    assert len(set(table(page))) == 300
    page = visit(path, "prompt=299")
    held = len(listed(page, "#strongest"))
    assert 1 <= held < 4
    expect(page.locator("#strongest .extent")).to_have_text(f"{held} of 4")
    page.locator("#search").fill("wide")
    expect(page.locator("main")).to_contain_text("24 of 300")
    assert html.count("UklGR") == 4  # how a WebP file starts in base64: each photo is there once


def test_too_many_prompts_keeps_the_worst(small, visit, monkeypatch):
    monkeypatch.setattr(report_page, "MOST_PROMPTS", 1)
    page = visit(small.report())
    expect(page.locator("#notes")).to_contain_text("1 of 3 prompts")
    assert table(page) == ["dog"]
    assert ("cat", "Café.png") in listed(page, "#hallucinations")


def test_a_run_with_no_shard_yet(small, visit):
    folder = small.write()
    (folder / "part-000000.parquet").unlink()
    page = visit(write_report(folder))
    expect(page.locator("#notes")).to_contain_text("Images still to do: 4")
    expect(page.locator("main")).to_have_text("There are no rows to show.")


def test_what_the_labels_do_not_say_is_shown_as_unknown(small, visit):
    labelled = [[1, None, None], [None, 0, None], [0, 1, None], [0, None, None]]
    page = visit(small.report(labelled=labelled, classes=["cat", "dog"]))
    assert listed(page, "#hallucinations") == [("dog", "tall.png"), ("cat", "Café.png")]
    expect(page.locator("#totals")).to_contain_text("66.7%hallucinated: 2 of 3 absent")
    expect(page.locator("#totals")).to_contain_text("58.3%unknown: 7 of 12, with 3 seen")
    rows = [row.locator("td").all_text_contents()[1:4] for row in page.locator("tbody tr").all()]
    assert rows == [
        ["100.0%1 of 1", "100.0%1 of 1", "50.0%2 of 4"],
        ["50.0%1 of 2", "0.0%0 of 1", "25.0%1 of 4"],
        ["n/a", "n/a", "100.0%4 of 4"],
    ]
    expect(page.locator("#strongest article").nth(1)).to_contain_text("unknown")


@pytest.mark.parametrize("recorded", [False, True])
def test_without_its_classes_a_run_cannot_say_that_a_prompt_is_always_absent(
    small, visit, recorded
):
    classes = small.prompts if recorded else None
    page = visit(small.report(labelled=[[0, 0, 0]] * 4, classes=classes))
    expected = "hallucinated: 6 of 12 absent" if recorded else "unknown: 12 of 12, with 6 seen"
    expect(page.locator("#totals")).to_contain_text(expected)
    assert ("(3, such as" in page.locator("#notes").inner_text()) != recorded
