"""How an answer draws and saves itself, on constructed results."""

import io
import json
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from PIL import Image

from support.browser import chromium_page
from unghost import ChatExplanation, UnghostError
from unghost.chat import figure, marking
from unghost.chat.explanation import Phrase

AWKWARD = "<b>A dog</b> costs $5 or $x^{$,\r\n\n* **a cat** \x1b[31m&amp; 一只狗 {{ 1 }} \udcff"


def result(answer="A dog and a red cat.", scores=None, size=(60, 40), maps=True, **changes):
    """Phrase i is bright in cell i % 4 of a 2 x 2 grid."""
    phrases = []
    scores = {"dog": 0.9, "red cat": 0.2} if scores is None else scores
    for i, (words, score) in enumerate(scores.items()):
        grid = score * torch.eye(4)[i % 4].view(2, 2) if maps else None
        at = answer.index(words)
        phrases.append(Phrase(words, at, at + len(words), words, words, score, grid, size[::-1]))
    image, method = Image.new("RGB", size, "grey"), "probe" if maps else "ask"
    made = ChatExplanation(image, "What?", answer, phrases, False, False, "a/model", method, False)
    return replace(made, **changes)


def many(count=40, **options):
    scores = {f"thing{i}x": (7 * i % count) / count for i in range(count)}
    answer = "".join(f"- **Here** is a {w}" + ("\n" if w[-2] == "9" else ", ") for w in scores)
    return result(answer, scores, **options)


def test_overlapping_phrases_lose_no_word_and_no_tag():
    made = result("A brown dog bed.", {"brown dog": 0.1, "dog": 0.8, "dog bed": 0.5})
    assert [(p.text, p.phrase, p.doubtful) for p in marking.pieces(made)] == [
        ("A ", None, False),
        ("brown ", 0, True),
        ("dog", 1, False),
        ("2", 1, False),
        (",1?", 0, True),
        (" bed", 2, False),
        ("3", 2, False),
        (".", None, False),
    ]


def test_a_doubtful_score_is_not_rounded_up_to_the_cut():
    made = result(scores={"dog": 0.499, "cat": 0.501})
    assert list(map(marking.score, made.phrases)) == ["0.49", "0.50"]


@pytest.fixture
def drawn(monkeypatch):
    """The texts and pictures of a notebook's figure, once none is known to hide another."""
    from matplotlib.backends.backend_agg import RendererAgg

    sheets, make = [], figure.Sheet
    monkeypatch.setattr(figure, "Sheet", lambda *given: sheets.append(make(*given)) or sheets[-1])

    def draw(made):
        width, height = Image.open(io.BytesIO(made._repr_png_())).size
        (axes,), renderer = sheets[-1].figure.axes, RendererAgg(1, 1, 100)
        texts = [text for text in axes.texts if text.get_text().strip()]
        boxes = [(a, a.get_window_extent(renderer).padded(-2)) for a in [*texts, *axes.images]]
        assert [a for a, b in boxes if b.x0 < 0 or b.y0 < 0 or b.x1 > width or b.y1 > height] == []
        assert [(a, b) for (a, x), (b, y) in combinations(boxes, 2) if x.overlaps(y)] == []
        assert max(width, height) < 1800
        return [text.get_text() for text in texts], [np.asarray(i.get_array()) for i in axes.images]

    return draw


def test_the_figure_puts_each_map_under_its_number(drawn):
    texts, (photo, dog, cat, _) = drawn(result(cut_short=True))
    assert {"1 · dog", "grounded 0.90", "2? · red cat", "doubtful 0.20"} <= set(texts)
    assert "A dog1 and a red cat2?." in "".join(texts)
    assert any("cut short" in text for text in texts)
    assert (photo == 128).all()
    assert dog[0, 0].sum() > cat[0, -1].sum() > cat[0, 0].sum() == dog[0, -1].sum()


def test_of_many_phrases_the_figure_marks_all_and_maps_the_least_grounded(drawn):
    texts, pictures = drawn(many())
    assert len(pictures) == 1 + 15 + 1
    scores = sorted(text for text in texts if text.startswith(("doubtful ", "grounded ")))
    assert scores == [f"doubtful {i / 40:.2f}" for i in range(15)]
    assert {f"thing{i}x" for i in range(40)} <= set(texts)
    assert "The 15 least grounded are on the right." in texts


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize(
    ("made", "pictures", "text"),
    [
        (result("Yes.", {}), 1, "Nothing was judged"),
        (result("", {}), 1, "said nothing"),
        (result(size=(3000, 2)), 4, "2? · red cat"),
        (many(5, size=(2, 3000)), 7, "5 · thing4x"),
        (many(10, maps=False), 1, "it has no maps"),
        (result(AWKWARD, {"dog": 0.1}), 3, "</b> costs $5 or $x^{$,"),
        (result("W" * 200, {"W" * 90: 0.1}), 3, "WWW…"),
        (result("a\n" * 5000, {}, question="Why? " * 300), 1, "and more"),
    ],
    ids=["no phrase", "no answer", "wide", "tall", "no maps", "markup", "one word", "endless"],
)
def test_the_figure_stays_readable(drawn, made, pictures, text):
    texts, shown = drawn(made)
    assert len(shown) == pictures
    assert text in "\n".join(texts)
    assert all(map(str.isprintable, texts))


def test_an_overlay_has_the_photos_size_and_the_maps_place():
    made = result(size=(1500, 800))  # more than one band
    picture = np.asarray(made.overlay("dog", label=False)).astype(int).sum(-1)
    assert picture.shape == (800, 1500)
    assert picture[0, 0] > 2 * picture[0, -1] == 2 * picture[-1, 0] == 2 * picture[-1, -1]
    assert np.abs(np.diff(picture, axis=0)).max() < 12  # no seam
    assert made.overlay("dog") != made.overlay("dog", label=False)
    small = result()
    assert small.overlay(small.phrases[1]) == small.overlay("cat") != small.overlay("dog")
    with pytest.raises(UnghostError, match="of another answer"):
        small.overlay(made.phrases[0])
    with pytest.raises(UnghostError, match="whether, not where"):
        result(maps=False).overlay("dog")


def test_saving_replaces_nothing(tmp_path):
    (tmp_path / "photo.html").write_text("mine")
    made = result()
    summary = made.save(tmp_path, name="trip/photo.jpg")
    names = [f"photo-2.{end}" for end in ("html", "json", "npz", "png")]
    assert sorted(path.name for path in tmp_path.iterdir()) == [*names, "photo.html"]
    assert (tmp_path / "photo.html").read_text() == "mine"
    assert json.loads((tmp_path / "photo-2.json").read_text()) == summary
    assert (summary["format"], summary["image"]) == ("unghost-chat", "trip/photo.jpg")
    with np.load(summary["files"]["arrays"]) as arrays:
        expected = np.float32([[[0.9, 0], [0, 0]], [[0, 0.2], [0, 0]]])
        np.testing.assert_array_equal(arrays["grids"], expected)
    assert set(result(maps=False).save(tmp_path)["files"]) == {"figure", "page", "json"}


def test_the_page_and_a_notebooks_answers_in_a_browser(tmp_path):
    scores = {"dog": 0.9, "**a cat**": 0.2, "一只狗": 0.6}
    made = result(AWKWARD, scores, question="</title><script>x()</script>", model="<i>m</i>")
    made.save(tmp_path)
    with chromium_page() as page:
        page.goto((tmp_path / "chat.html").as_uri())
        assert page.locator(".ugc-answer").text_content() == (
            "<b>A dog1</b> costs $5 or $x^{$,\n\n* **a cat**2?  [31m&amp; 一只狗3 {{ 1 }}  "
        )
        assert page.title() == page.locator(".ugc-question").text_content() == made.question
        assert page.locator("script, i").count() == 0
        assert page.locator("mark").all_text_contents() == ["**a cat**"]

        def chosen():
            maps = page.locator(".ugc-chosen:visible img").all()
            return [each.get_attribute("alt").partition(": ")[2] for each in maps]

        assert chosen() == ["**a cat**"]  # the least grounded
        page.locator(".ugc-answer").get_by_text("dog").click()
        assert chosen() == ["dog"]
        page.keyboard.press("ArrowUp")
        assert chosen() == ["一只狗"]
        shown = page.locator(".ugc-chosen:visible img")
        light = np.array(Image.open(io.BytesIO(shown.screenshot())).convert("L").resize((2, 2)))
        assert light.argmax() == 2  # the third phrase's own map

        page.set_viewport_size({"width": 375, "height": 700})
        parts = (page.locator(".ugc-answer"), shown, page.locator(".ugc-cards"))
        answer, map_, cards = (part.bounding_box() for part in parts)
        assert answer["y"] + answer["height"] < map_["y"] < cards["y"]
        assert page.evaluate("document.documentElement.scrollWidth") == 375

        page.goto("about:blank")
        page.set_content(result()._repr_html_() + result()._repr_html_())
        page.locator(".ugc-card").nth(2).click()
        assert chosen() == ["red cat", "dog"]
        assert (page.errors, page.outside_requests) == ([], [])
