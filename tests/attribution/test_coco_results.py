import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from support.made_results import explanation
from unghost import CocoResults, Segmentation, UnghostError, UnghostWarning
from unghost.data.images import load_image

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
CATEGORIES = [{"id": 17, "name": "cat"}, {"id": 58, "name": "Hot_Dog"}, {"id": 3, "name": "bus"}]


def box(x, y, width, height, value=1.0):
    grid = np.zeros((40, 60))
    grid[y : y + height, x : x + width] = value
    return grid


def truth(image, category, x, y, w, h):
    polygon = [x, y, x + w, y, x + w, y + h, x, y + h]
    shape = {"segmentation": [polygon], "bbox": [x, y, w, h], "area": w * h, "iscrowd": 0}
    return {"image_id": image, "category_id": category, **shape}


@pytest.fixture
def write(tmp_path):
    def write(images, annotations=(), categories=CATEGORIES, size=(60, 40), encoding="utf-8"):
        sides = {"width": size[0], "height": size[1]}
        document = {
            "info": {},
            "images": [{"id": id, "file_name": name, **sides} for id, name in images.items()],
            "annotations": [each | {"id": n} for n, each in enumerate(annotations, 1)],
            "categories": categories,
        }
        (path := tmp_path / "instances.json").write_text(json.dumps(document), encoding)
        return path

    return write


def average_precision(annotations, results, kind, images=None):
    known = COCO(annotations)
    scoring = COCOeval(known, known.loadRes(results), kind)
    scoring.params.imgIds = images or scoring.params.imgIds
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    return scoring.stats[0]


@pytest.mark.parametrize("kind", ["segm", "bbox"])
@pytest.mark.parametrize("ids", [(907, 12, 5), ("b", "a", "c")])
def test_right_masks_score_full_marks_under_the_files_own_ids(write, tmp_path, kind, ids):
    first, second, third = ids
    shapes = [(first, 17, 2, 3, 10, 20), (first, 17, 30, 5, 9, 9), (second, 58, 40, 20, 20, 20)]
    shapes.append((third, 17, 0, 0, 5, 5))
    path = write(
        dict(zip(ids, ["a.jpg", "val/b.jpg", "c.jpg"], strict=True)), [truth(*s) for s in shapes]
    )
    coco, nothing = CocoResults(path), box(0, 0, 0, 0)
    coco.add(explanation({"hot dog": box(40, 20, 20, 20), "cat": nothing}), Path("/x/val/b.jpg"))
    cats = box(2, 3, 10, 20) + box(30, 5, 9, 9, 0.5)
    coco.add(explanation({"bus": nothing, "cat": cats}, [0.1, 0.8]), "photos/a.jpg")
    assert [(r["image_id"], r["category_id"], *r["bbox"]) for r in coco.results] == [
        shapes[i] for i in (2, 0, 1)
    ]
    assert [r["score"] for r in coco.results] == pytest.approx([1, 0.8, 0.4])
    assert [r["area"] for r in coco.results] == [400, 200, 81]
    assert (coco.image_ids, coco.category_ids) == ([second, first], [58, 17, 3])
    assert average_precision(path, coco.results, kind, coco.image_ids) == pytest.approx(1)
    saved = coco.save(tmp_path)["results"]  # after pycocotools has had the records
    assert average_precision(path, saved, kind, coco.image_ids) == pytest.approx(1)
    assert average_precision(path, saved, kind) < 0.9  # the third image's cat was never looked for


def test_every_pixel_is_kept_and_the_dataset_opens_without_a_coco_file(tmp_path):
    grids = np.random.default_rng(0).random((2, 9, 13)) ** 3
    prompts, photo = ["chien, é", "猫"], Image.new("RGB", (201, 133))
    explained = explanation(dict(zip(prompts, grids, strict=True)), image=photo)
    leads, ones = explained.grids.flip(0) - 0.4, torch.ones(2)
    segmented = Segmentation(photo, prompts[::-1], prompts, leads, ones, [None] * 2, None, "m", {})
    coco = CocoResults()
    coco.add(explained, "a.jpg")
    coco.add(segmented, "b.jpg")
    assert len(coco.results) > len(explained.boxes) + len(segmented.boxes)  # specks too
    (tmp_path / "coco.results.json").write_text("mine")
    files = coco.save(tmp_path)
    assert (tmp_path / "coco.results.json").read_text() == "mine"
    assert Path(files["json"]).read_bytes().isascii()
    dataset = COCO(files["json"])
    assert [each["name"] for each in dataset.loadCats([1, 2])] == prompts
    for loaded in (dataset, dataset.loadRes(files["results"])):
        for image, masks in ((1, explained.masks), (2, segmented.masks.flip(0))):
            for category, mask in enumerate(masks, 1):
                own = loaded.loadAnns(loaded.getAnnIds(image, category))
                assert np.array_equal(sum(map(loaded.annToMask, own)), mask)


def tagged(path, orientation):
    """A photo that is white where `box(2, 3, 10, 20)` is, as it is stored."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.uint8(255 * box(2, 3, 10, 20))).save(path, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(path))) / 255
    return explanation({"cat": upright}, image=load_image(path)), upright


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_a_photo_on_its_side_gets_masks_the_way_it_was_labelled(write, tmp_path, orientation):
    result, upright = tagged(tmp_path / "a.png", orientation)
    for expected in (box(2, 3, 10, 20), upright):
        path = write({1: "a.png"}, size=expected.shape[::-1])
        (coco := CocoResults(path)).add(result, "a.png")
        (record,), (rows, columns) = coco.results, expected.nonzero()
        assert np.array_equal(COCO(path).annToMask(record), expected)
        assert record["bbox"] == [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]


@pytest.mark.parametrize("orientation", [2, 3, 4])
def test_a_turn_that_keeps_the_size_is_not_guessed(write, tmp_path, orientation):
    result, _ = tagged(tmp_path / "a.png", orientation)
    with pytest.raises(UnghostError, match="either way up"):
        CocoResults(write({1: "a.png"})).add(result, "a.png")


@pytest.mark.parametrize(
    ("prompt", "name", "message"),
    [
        ("cats", "b.jpg", "'cats' is no category of .*such as 'cat'"),
        ("cat", "z.jpg", "z.jpg.* is not among the images"),
        ("cat", "test/c.jpg", "is not among the images"),
        ("cat", "c.jpg", "fits the images 'train/c.jpg' .3. and 'val/c.jpg' .4."),
        ("cat", "twice.jpg", "list it only once"),
        ("cat", "a.jpg", "added already"),
        ("cat", "other/a.jpg", "are both 'a.jpg'"),
        ("cat", Image.new("L", (1, 1)), "path or file name"),
    ],
)
def test_what_does_not_fit_is_refused_and_adds_nothing(write, prompt, name, message):
    names = ["a.jpg", "b.jpg", "train/c.jpg", "val\\c.jpg", "twice.jpg", "twice.jpg"]
    coco = CocoResults(write(dict(enumerate(names, 1)), encoding="utf-16"))
    coco.add(explanation({"cat": box(0, 0, 9, 9)}), "a.jpg")
    with pytest.raises(UnghostError, match=message):
        coco.add(explanation({"bus": box(0, 0, 9, 9), prompt: box(0, 0, 9, 9)}), name)
    assert (len(coco.results), coco.image_ids, coco.category_ids) == (1, [1], [17])


def test_a_resized_photo_is_refused(write):
    with pytest.raises(UnghostError, match=r"is 60 x 40, but .* is for 120 x 80"):
        CocoResults(write({1: "a.jpg"}, size=(120, 80))).add(
            explanation({"cat": box(0, 0, 9, 9)}), "a.jpg"
        )


def test_categories_by_another_name_as_parts_and_under_a_parent(write):
    names = ["cat", "cat", "couch", "head", "cat head", "leg", "leg"]
    categories = [{"id": id, "name": name} for id, name in enumerate(names)]
    path = write({1: "a.jpg", 2: "b.jpg"}, [truth(1, 1, 0, 0, 5, 5)], categories)
    coco, lit = CocoResults(path, categories={"sofa": "couch"}), box(0, 0, 9, 9)
    result = explanation({"cat": lit, "sofa": lit, "again": lit})
    coco.add(replace(result, prompts=["cat", "sofa", "cat"]), "a.jpg")
    leads, one = result.grids[:1] - 0.5, torch.ones(1)
    coco.add(
        Segmentation(result.image, ["head"], [""], leads, one, [None], "cat", "m", {}), "b.jpg"
    )
    assert [record["category_id"] for record in coco.results] == [1, 2, 4]
    with pytest.raises(UnghostError, match=r"fits the categories 'leg' \(5\) and 'leg' \(6\)"):
        coco.check_prompts(["leg"])


def test_no_mask_at_all_is_said(tmp_path):
    (coco := CocoResults()).add(explanation({"cat": box(0, 0, 0, 0)}), "a.jpg")
    with pytest.warns(UnghostWarning, match="No prompt has a mask"):
        assert COCO(coco.save(tmp_path)["json"]).getImgIds() == [1]
