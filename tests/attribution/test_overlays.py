import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from support.made_results import explanation
from unghost import Comparison, Segmentation, UnghostError, UnghostWarning
from unghost.attribution import figure, lettering
from unghost.attribution.captions import ABSENT, PLATE
from unghost.attribution.lettering import Lettering

TOP_LEFT, DARK = np.pad([[1.0]], ((0, 2), (0, 3))), np.zeros((3, 4))


def grey(*size):
    return Image.new("RGB", size, (120,) * 3)


def pets(*size, **settings):
    return explanation(
        {"cat": TOP_LEFT, "sheep": DARK}, [0.9, 0.499], grey(*size), "dog", **settings
    )


def where(picture, colour):
    return (np.asarray(picture) == colour).all(-1)


@pytest.fixture
def written(monkeypatch):
    """Each line that is drawn."""
    lines, draw = [], Lettering.draw
    monkeypatch.setattr(Lettering, "draw", lambda self, *a: (lines.append(self), draw(self, *a)))
    return lines


@pytest.fixture
def no_figure(monkeypatch):
    monkeypatch.setattr("unghost.attribution.explanation_files.draw_png", lambda columns: b"")


def test_the_table_gives_the_blend_itself():
    random = np.random.default_rng(0)
    photo = Image.fromarray(random.integers(0, 256, (30, 40, 3), np.uint8))
    heat = random.random((30, 40), np.float32)
    drawn = np.asarray(figure.overlaid(photo, torch.from_numpy(heat)))
    np.testing.assert_allclose(drawn, 255 * figure.overlay(photo, heat), atol=4)


def test_the_label_keeps_off_the_peak_and_changes_nothing_else():
    result = pets(640, 480)
    bare, labelled = np.asarray(result.overlay("cat", label=False)), np.asarray(result.overlay(0))
    brightness = bare.astype(int).sum(-1)
    assert brightness[0, 0] > 3 * brightness[0, -1] == 3 * brightness[-1, 0]
    changed = (bare != labelled).any(-1)
    assert 0.02 < changed.mean() < 0.1
    assert not changed[:160, :160].any()


@pytest.mark.parametrize("size", [(64, 48), (160, 120), (640, 480), (300, 1500), (2400, 1800)])
def test_an_absent_prompt_is_said_to_be_so_at_any_size(written, size):
    picture = pets(*size).overlay("sheep")
    assert (picture.size, picture.mode) == (size, "RGB")
    assert written[0].text == "sheep"
    assert written[1].text.startswith("not seen")
    assert written[1].size >= max(8, min(size) / 40)
    assert max(line.width for line in written) <= size[0]
    if size[0] >= 640:
        assert written[1].text == "not seen; the model prefers dog (presence 0.49)"
    assert not where(pets(*size).overlay("cat"), ABSENT).any()


@pytest.mark.parametrize("size", [(1, 1), (12, 12), (900, 3), (3, 900)])
def test_where_no_type_fits_a_frame_still_says_absent(written, size):
    assert where(pets(*size).overlay("sheep"), ABSENT)[0].all()
    assert (pets(*size).overlay("cat").size, written) == (size, [])


def test_a_raw_map_is_stretched_and_its_range_is_written(written):
    result = explanation({"cat": TOP_LEFT * 3e-5}, image=grey(640, 480), scale="raw")
    assert result.overlay(label=False) == pets(640, 480).overlay("cat", label=False)
    replace(result, scores=None).overlay()  # as DAAM's
    assert [line.text for line in written] == ["cat", "0 to 3e-05, Plain DenseCAM, raw"]


@pytest.mark.parametrize("prompt", [None, "dog", 2, -3, 0.0, ["cat"]])
def test_another_prompt_is_refused_with_the_choices(prompt):
    with pytest.raises(UnghostError, match="give one of 'cat', 'sheep'"):
        pets(8, 6).overlay(prompt)


def test_a_long_prompt_is_cut_and_stays_on_one_line(written):
    explanation({"a\n\x1b$x$ " * 9000: DARK}, image=grey(320, 240)).overlay()
    assert written[0].text.startswith("a $x$ a")
    assert written[0].text.endswith("…")
    assert 250 < written[0].width < 320


def ink(draw):
    draw(ImageDraw.Draw(picture := Image.new("L", (200, 60))))
    return np.asarray(picture.crop(picture.getbbox()))


def test_letters_come_from_whichever_font_has_them(monkeypatch, tmp_path):
    """Both fonts come with matplotlib, and only STIX has this hiragana."""
    stix, broken = str(font_manager.findfont("STIXGeneral")), tmp_path / "broken.ttf"
    broken.write_text("no font")
    monkeypatch.setattr(lettering, "_installed", lambda: [str(broken), stix])
    monkeypatch.setattr(lettering, "_file_with", lettering._file_with.__wrapped__)
    expected = ink(lambda draw: draw.text((5, 5), "の", 255, ImageFont.truetype(stix, 30)))
    assert np.array_equal(ink(lambda draw: Lettering("の", 30).draw(draw, 5, 30, 255)), expected)
    # STIX has no Hebrew, which is read from the right: so the hiragana comes out on the left.
    mixed = ink(lambda draw: Lettering("כלב の", 30).draw(draw, 5, 30, 255))
    assert mixed[:, : expected.shape[1]].sum() == expected.sum() < mixed.sum()
    with pytest.warns(UnghostWarning, match="No font on this machine has '犬'"):
        ink(lambda draw: Lettering("dog 犬", 30).draw(draw, 5, 30, 255))


def test_boxes_are_the_masks_regions_and_are_drawn_there():
    grid = np.zeros((60, 100))
    grid[5:15, 70:95], grid[30:50, 10:40], grid[58, :5] = 0.5, 1, 1  # the last is a speck
    result = explanation({"dog": np.zeros_like(grid), "cat": grid}, [0.1, 0.8])
    assert [(b.prompt, b.box, b.area, round(b.score, 6)) for b in result.boxes] == [
        ("cat", (10, 30, 40, 50), 600, 0.8),
        ("cat", (70, 5, 95, 15), 250, 0.4),
    ]
    edges = grid > 0
    edges[6:14, 71:94] = edges[31:49, 11:39] = edges[58] = False
    assert np.array_equal(where(result.overlay("cat", label=False, boxes=True), 255), edges)


def test_a_segmentation_names_what_has_no_pixels(written):
    prompts, leads = ["cat", "pet", "sheep", "bus", "cat"], -torch.ones(5, 3, 4)
    leads[0, 0, 0], presence = 1, torch.tensor([1, 0.9, 0.2, 0.1, 1])
    rivals = [None] * 5
    result = Segmentation(grey(640, 480), prompts, prompts, leads, presence, rivals, None, "m", {})
    assert not where(result.overlay(label=False), ABSENT).any()
    assert where(result.overlay(), ABSENT).any()
    expected = ["cat", "seen, with no pixels: pet", "not seen: sheep, bus"]
    assert [line.text for line in written] == expected


def test_a_comparison_says_whose_colour_is_whose_and_what_is_absent(written):
    grid, presence, pair = torch.zeros(3, 4), torch.tensor([0.9, 0.1]), ["cat", "dog"]
    result = Comparison(grey(640, 480), *pair, pair, grid, 0.02, 1, presence, "m", "cam", {})
    picture = result.overlay()
    expected = ["cat", "dog: not seen", "the model prefers cat, by 0.0200 in cosine"]
    assert [line.text for line in written] == expected
    red, blue = (where(picture, c).nonzero()[0] for c in ((255, 0, 0), (0, 0, 255)))
    assert red.max() < blue.min()
    assert not where(result.overlay(label=False), PLATE).any()


@pytest.mark.usefixtures("no_figure")
def test_save_gives_each_prompt_its_own_files_and_replaces_nothing(tmp_path):
    prompts = ["../a b", "a/b", "?", "é" * 300]
    grids = {prompt: np.roll(TOP_LEFT, i) for i, prompt in enumerate(prompts)}
    result, out = explanation(grids, image=grey(80, 60)), tmp_path / "out"
    out.mkdir()
    (mine := out / "p.2-a-b.mask.png").write_text("mine")
    summary = result.save(out, name=Path("../p.jpg"), masks=True, boxes=True)
    files = summary["files"]
    assert {*map(Path, files.values()), mine, out} == set(tmp_path.rglob("*"))
    assert (Path(files["mask-2"]).name, mine.read_text()) == ("p-2.2-a-b.mask.png", "mine")
    assert json.loads(Path(files["json"]).read_text("utf-8")) == summary
    assert sorted(box["index"] for box in summary["boxes"]) == [0, 1, 2, 3]
    for i in range(4):
        assert np.array_equal(Image.open(files[f"mask-{i + 1}"]), 255 * result.masks[i].numpy())
        assert np.array_equal(Image.open(files[f"overlay-{i + 1}"]), result.overlay(i, boxes=True))
    assert "overlay-4" in result.save(out, name="n" * 300)["files"]
    assert set(result.save(out, overlays=False)["files"]) == {"figure", "arrays", "json"}
    with pytest.raises(UnghostError, match="takes a folder"):
        result.save(tmp_path / "cat.png")
