import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from support import SHARED_DATA
from support.tiny_datasets import CLASSES, write_coco
from unghost import UnghostError
from unghost.data.datasets.shapes import decode_mask

REAL = SHARED_DATA / "coco-dev"
POLYGON = [[1, 2, 6, 2, 6, 5, 1, 5]]
IMAGE = {"id": 1, "file_name": "a.png", "width": 12, "height": 8}
CATEGORIES = [{"id": i, "name": n} for i, n in enumerate(["_background_", "cat", "dog", "bus"])]


@pytest.fixture
def write(tmp_path, save):
    save(tmp_path / "images/a.png")

    def document(*shapes, images=(IMAGE,), extra=(), file="instances.json"):
        annotations = [
            {"id": number, "image_id": 1, "category_id": category, "segmentation": shape}
            for number, (category, shape) in enumerate(shapes, 1)
        ]
        content = {
            "images": images,
            "annotations": [*annotations, *extra],
            "categories": CATEGORIES,
        }
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(json.dumps(content))
        return tmp_path

    return document


def compressed(mask):
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def test_polygons_and_both_kinds_of_runs(write, opened, box, check):
    runs = {"size": [8, 12], "counts": [9, 2, 6, 2, 77]}
    crowd = {"image_id": "1", "category_id": 1.0, "iscrowd": 1, "segmentation": runs}
    shapes = (1, POLYGON), (2, compressed(box(7, 0, 4, 3))), (0, POLYGON)
    dataset = opened(write(*shapes, extra=[crowd]))
    sample = dataset.load("a.png")
    assert (dataset.classes, dataset.ids, len(dataset)) == (("cat", "dog", "bus"), ("a.png",), 1)
    check(sample, {"cat": box(1, 2, 5, 3) | box(1, 1, 2, 2), "dog": box(7, 0, 4, 3)})
    assert sample.present == {"cat", "dog"}
    assert sample.skipped == dataset.skipped == ()


@pytest.mark.parametrize("density", [0, 0.0005, 0.5, 0.9995, 1])
def test_compressed_runs_agree_with_pycocotools(density):
    mask = np.random.default_rng(0).random((190, 310)) < density
    np.testing.assert_array_equal(decode_mask(compressed(mask), 190, 310), mask)


@pytest.mark.parametrize(
    "shape",
    [
        *(None, [], [[]], "x", POLYGON[0], [[1, 2, 3, 4]], [[1, 2, 3, 4, 5, 6, 7]]),
        *([[1, 2, 3, 4, 5, bad]] for bad in (float("nan"), 1e12, 10**400, "6", None)),
        [[-12, -12, 24, 24] * 30_000],
        {"size": [12, 8], "counts": [96]},
        *(
            {"size": [8, 12], "counts": bad}
            for bad in (None, [95], [50, 2**40], [-4, 100], [0.5, 95.5], "", "o" * 99, "é", "P")
        ),
    ],
    ids=lambda shape: ascii(shape)[:40],
)
def test_a_malformed_annotation_costs_only_its_class(write, opened, box, check, shape):
    sample = opened(write((1, POLYGON), (1, shape), (2, POLYGON))).load("a.png")
    check(sample, {"dog": box(1, 2, 5, 3)})
    assert sample.present == {"cat", "dog"}
    assert [s.item for s in sample.skipped] == ["instances.json, annotation 2 (a.png)"]


def test_stray_records_are_named(write, opened):
    clash = [{"id": 3, "file_name": name} for name in ("b.png", "c.png")]
    images = [IMAGE, {**IMAGE, "id": 2}, *clash, {"id": 4}]
    extra = [
        {"id": 7 + i, "image_id": i, "category_id": 2, "segmentation": POLYGON} for i in (2, 3)
    ]
    dataset = opened(write((99, POLYGON), images=images, extra=[*extra, None]))
    assert [s.item.removeprefix("instances.json, ") for s in dataset.skipped] == [
        *("image 2 (a.png)", "image 3 (b.png)", "image 3 (c.png)", "image 4"),
        *("annotation 10", "annotation at position 4"),
    ]
    sample = dataset.load(*dataset.ids)
    assert sample.present == {"dog"}
    assert "category_id" in sample.skipped[0].reason


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"file_name": "gone.png"}, "gone.png' does not exist"),
        ({"file_name": "../images/c.png"}, "c.png' is a path of another folder"),
        ({"width": 8, "height": 12}, "b.png' is 12 x 8, but .* 8 x 12"),
        ({"width": 10**9}, "b.png' is 12 x 8"),
        ({"width": -1}, "no whole width"),
    ],
)
def test_an_unusable_image_is_named(write, opened, save, tmp_path, change, message):
    save(tmp_path / "images/b.png")
    dataset = opened(write(images=[IMAGE, {**IMAGE, "id": 2, "file_name": "b.png", **change}]))
    with pytest.raises(UnghostError, match=message):
        dataset.load(dataset.ids[1])


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("upright", [False, True])
def test_masks_follow_a_turned_photo(
    write, opened, save, box, check, tmp_path, orientation, upright
):
    stored = box(1, 2, 5, 3)
    shown = {5: stored.T, 6: np.rot90(stored, -1), 7: stored[::-1, ::-1].T, 8: np.rot90(stored)}
    save(tmp_path / "images/a.png", stored, orientation)
    mask = shown[orientation] if upright else stored
    record = {**IMAGE, "height": mask.shape[0], "width": mask.shape[1]}
    sample = opened(write((1, compressed(mask)), images=[record])).load("a.png")
    check(sample, {"cat": shown[orientation]})
    check(sample, {"cat": np.asarray(sample.image)[..., 0] > 0})


@pytest.mark.parametrize(("orientation", "width"), [(2, 12), (3, 12), (6, 8)])
def test_a_turn_that_keeps_the_size_is_refused(write, opened, save, tmp_path, orientation, width):
    save(tmp_path / "images/a.png", np.zeros((8, width), np.uint8), orientation)
    with pytest.raises(UnghostError, match="either way up"):
        opened(write(images=[{**IMAGE, "width": width}])).load("a.png")


def test_official_layout(write, opened, save, tmp_path):
    write((1, POLYGON), file="annotations/instances_val2017.json")
    write((2, POLYGON), file="annotations/instances_train2017.json")
    write(file="annotations/captions_val2017.json")
    (tmp_path / "images").rename(tmp_path / "val2017")
    assert opened(tmp_path).load("a.png").present == {"cat"}
    assert opened(tmp_path / "annotations/instances_val2017.json").load("a.png").present == {"cat"}
    with pytest.raises(UnghostError, match="None of the images"):
        opened(tmp_path, split="train")
    elsewhere = opened(tmp_path, split="train2017", images=tmp_path / "val2017")
    assert elsewhere.load("a.png").present == {"dog"}
    with pytest.raises(UnghostError, match="train2017, val2017"):
        opened(tmp_path, split="test")


def test_a_file_beyond_the_text_limit(write, opened, monkeypatch):
    monkeypatch.setattr("unghost.data.text.MAX_TEXT_BYTES", 10)
    file = write((1, POLYGON)) / "instances.json"
    file.write_text(file.read_text(), "utf-8-sig")
    assert opened(file).load("a.png").present == {"cat"}
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UnghostError, match="not valid JSON"):
        opened(file)


def test_the_tiny_set(tmp_path, opened):
    dataset = opened(write_coco(tmp_path, images=30))
    assert dataset.classes == CLASSES
    assert [len(dataset.load(id).masks) for id in dataset.ids] == [2] * 30


@pytest.mark.skipif(not REAL.is_dir(), reason="needs real COCO files")
@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
def test_real_files_agree_with_pycocotools(opened, check):
    dataset, reference = opened(REAL), COCO(REAL / "instances.json")
    assert len(dataset) == len(reference.imgs)
    for key, record in reference.imgs.items():
        expected = {}
        for annotation in reference.imgToAnns[key]:
            name = reference.cats[annotation["category_id"]]["name"]
            expected[name] = expected.get(name, False) | (reference.annToMask(annotation) > 0)
        check(dataset.load(record["file_name"]), expected)
