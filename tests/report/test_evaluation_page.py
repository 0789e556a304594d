import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from unghost import UnghostError
from unghost.report.page import write_report
from unghost.report.readers import Overlay


@pytest.fixture
def folder(evaluated, tmp_path):
    return shutil.copytree(evaluated.folder, tmp_path / "out")


def change(folder, edit):
    content = json.loads((folder / "evaluation.json").read_text())
    edit(content)
    (folder / "evaluation.json").write_text(json.dumps(content))


def test_the_metrics_stand_plain_beside_osp(evaluated, folder, visit):
    page = visit(write_report(folder))
    row = page.locator(".metrics").first.locator("tr", has_text="Paired AUROC")
    plain, osp = evaluated.result.to_dict()["results"][:2]
    figures = (plain["metrics"], osp["metrics"], osp["change"])
    for cell, figure in zip(row.locator("td").all_text_contents(), figures, strict=True):
        shown = cell.replace("[", ",").strip("]").split(",")
        assert list(map(float, shown)) == pytest.approx([*figure["auroc"].values()], abs=0.051)
    widths = page.locator(".plot").evaluate_all(
        "plots => Promise.all(plots.map(plot => plot.decode().then(() => plot.naturalWidth)))"
    )
    assert [width > 100 for width in widths] == [True] * 6


def test_overlays_switch_between_the_arms(folder, visit):
    maps = pd.read_parquet(folder / "maps.parquet")
    lit = np.where(maps.arm == "plain", 1, 0)
    maps["grid"] = [
        np.full(n, v, "<f2").tobytes() for n, v in zip(maps.height * maps.width, lit, strict=True)
    ]
    maps.assign(area=lit.astype("f4"), presence=np.float32(0.1), rival="fox").to_parquet(
        folder / "maps.parquet"
    )
    page = visit(write_report(folder), "examples")
    card = page.locator("#ghosts article").first
    card.scroll_into_view_if_needed()
    red = "canvas => canvas.getContext('2d').getImageData(5, 5, 1, 1).data[0]"
    assert card.locator("canvas.drawn").evaluate(red) > 240
    expect(card).to_contain_text("area 100.0%")
    expect(card).to_contain_text("not seen; the model prefers fox")
    page.get_by_role("radio", name="OSP").check()
    card.scroll_into_view_if_needed()
    assert card.locator("canvas.drawn").evaluate(red) == 0
    expect(card).to_contain_text("area 0.0%")
    card.locator("button").click()
    expect(page.locator("#large figcaption")).to_contain_text(["Photo", "plain", "OSP"])
    assert page.locator("#large img").count() == 3


def test_an_evaluation_saved_without_maps_lists_its_worst_pairs(evaluated, folder, visit):
    (folder / "maps.parquet").unlink()
    change(folder, lambda content: content.pop("source"))
    page = visit(write_report(folder))
    expect(page.locator("#notes")).to_contain_text("no overlays")
    worst = min(evaluated.result.rows(), key=lambda row: row["auroc"])
    cells = page.locator(".text tbody tr").first.locator("th, td").all_inner_texts()
    assert cells[:3] == [worst["image"], worst["positive"], worst["negative"]]
    assert page.locator(".metrics").count() == 4


def test_photos_that_moved(evaluated, folder, visit):
    change(folder, lambda content: content["source"].update(images=str(folder / "gone")))
    page = visit(write_report(folder), "examples")
    expect(page.locator(".picture").first).to_have_text("Photo not found")
    page = visit(write_report(folder, images=evaluated.coco / "images"), "examples")
    assert page.locator(".picture img").count() == page.locator(".picture").count() > 0


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda content: content.update(format_version=9), "format version 9: upgrade"),
        (lambda content: content.update(format="other"), "is not an evaluation"),
        (lambda content: content.pop("arms"), "is incomplete"),
    ],
)
def test_unknown_content_is_refused(folder, edit, message):
    change(folder, edit)
    with pytest.raises(UnghostError, match=message):
        write_report(folder)


def test_damaged_maps_are_named(folder):
    (folder / "maps.parquet").write_bytes(b"not Parquet at all")
    with pytest.raises(UnghostError, match=r"maps\.parquet is damaged"):
        write_report(folder)


def test_maps_as_bytes():
    grid = np.array([[0.2, -1], [np.nan, 0]])
    assert Overlay(grid, 0.2, 0, "calibrated").cells == bytes([51])
    assert Overlay(grid, 0.2, 0, "raw").cells == bytes([255])
    large = Overlay(np.tile([0, 0.4], (10, 48)), 0.4, 0.5, "minmax")
    assert (large.height, large.width, set(large.cells)) == (10, 48, {51})


def sizes_and_notes(path):
    content = json.loads(re.search(r'"application/json">(.*?)</script>', path.read_text())[1])
    return {name: width for name, width, *_ in content["photos"]}, content["notes"][-1]


@pytest.mark.parametrize("given", ["", "images"])
def test_a_dataset_that_moved_whole_and_a_photo_that_changed(evaluated, folder, given):
    moved = shutil.copytree(evaluated.coco, folder / "moved")
    change(folder, lambda content: content["source"].update(path=str(folder / "gone")))
    shutil.copy(moved / "images/0000.png", moved / "images/0001.png")
    widths, note = sizes_and_notes(write_report(folder, images=moved / given))
    assert widths == {"0000.png": 48, "0001.png": 0, "0002.png": 48, "0003.png": 48}
    assert "'0001.png' has changed since the evaluation" in note


def test_unknown_classes_are_counted(folder, visit):
    change(folder, lambda content: content["labels"].update(unknown=1234))
    expect(visit(write_report(folder)).locator("#notes")).to_contain_text("1,234 times")
