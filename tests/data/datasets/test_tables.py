"""Labelled datasets in Parquet, in objects of the datasets library, and at a URL."""

import json
import pickle

import numpy as np
import pytest

from support.tables import as_object, only, png, rows_of, saved, upload, write_parquet
from support.tiny_datasets import CLASSES, write_coco
from unghost import UnghostError
from unghost.data.datasets import open_dataset
from unghost.data.images import digest
from unghost.evaluation import evaluate
from unghost.report.photos import Photos

NAMES = ["background", *CLASSES]


@pytest.fixture
def coco(tmp_path):
    return write_coco(tmp_path / "coco", images=5)


def samples(dataset):
    return {
        id: (
            sample.image.tobytes(),
            sample.present,
            {n: m.tolist() for n, m in sample.masks.items()},
        )
        for id in reversed(dataset.ids)
        for sample in [dataset.load(id)]
    }


def test_every_form_gives_the_samples_and_photos_of_the_files(coco, tmp_path):
    rows, hub, plain = rows_of(coco), tmp_path / "hub", tmp_path / "plain"
    masked, outlined = only(rows, "image", "mask"), only(rows, "image", "objects")
    write_parquet(hub / "data/train-00000-of-00001.parquet", masked[:1])
    write_parquet(hub / "data/validation-00000-of-00002.parquet", masked[:3])
    write_parquet(hub / "data/validation-00001-of-00002.parquet", masked[3:])
    (hub / "id2label.json").write_text(json.dumps(dict(enumerate(NAMES))))
    for row in rows:
        for folder, column in (("images", "image"), ("masks", "mask")):
            (plain / folder).mkdir(parents=True, exist_ok=True)
            (plain / folder / row["image"]["path"]).write_bytes(row[column]["bytes"])
    (plain / "classes.txt").write_text("\n".join(NAMES))
    decoded = as_object(masked).to_iterable_dataset().filter(lambda row: row["mask"].width > 0)
    expected = samples(open_dataset(coco))
    assert list(samples(open_dataset(decoded, classes=NAMES)).values()) == list(expected.values())
    for dataset in (
        open_dataset(hub, split="validation"),
        open_dataset(upload(hub), split="validation"),
        open_dataset(write_parquet(tmp_path / "objects.parquet", outlined)),
        open_dataset(saved(as_object(masked), tmp_path / "saved").shuffle(0), classes=NAMES),
        open_dataset(as_object(outlined).to_iterable_dataset()),
        open_dataset(upload(coco)),
        open_dataset(upload(plain)),
    ):
        assert dataset.classes == tuple(CLASSES)
        assert samples(dataset) == samples(pickle.loads(pickle.dumps(dataset))) == expected
        digests = {id: digest(dataset.load(id).image) for id in dataset.ids}
        photos = Photos(json.loads(json.dumps(dataset.origin)), None, digests)
        assert {id: photos.load(id).tobytes() for id in digests} == {
            id: each[0] for id, each in expected.items()
        }
    with pytest.raises(UnghostError, match="splits 'train', 'validation'"):
        open_dataset(hub)


def test_an_evaluation_of_an_object_equals_that_of_the_files(coco, tiny):
    explainer = tiny("transformers-siglip").explainer
    data = as_object(only(rows_of(coco), "image", "objects"))
    options = {"protocols": "absent", "osp": False, "tiles": 1}
    ours, theirs = (evaluate(explainer, each, **options) for each in (data, coco))
    assert list(ours.rows()) == list(theirs.rows()) != []


def test_a_binary_mask_has_the_class_of_its_row(tmp_path):
    shape = np.arange(12).reshape(3, 4) > 4
    row = {"image": png(np.zeros((3, 4, 3), np.uint8)), "mask": png(shape), "label": 2}
    dataset = open_dataset(write_parquet(tmp_path / "t.parquet", [row, row | {"label": -1}]))
    ((name, mask),) = dataset.load("t.parquet/0").masks.items()
    assert (name, mask.tolist()) == (CLASSES[2], shape.tolist())
    assert [(s.item, s.reason) for s in dataset.skipped] == [("t.parquet/1", "it is not labelled")]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["image", "labels"], "no column of masks"),
        (["image", "mask"], "which classes the values of 'mask' stand for"),
        (["image", "mask", "labels"], "one mask, and not one label"),
        (["image", "mask", "objects"], "masks in both 'mask' and 'objects'"),
    ],
)
def test_masks_that_do_not_say_enough(columns, message, coco, tmp_path):
    with pytest.raises(UnghostError, match=message):
        open_dataset(write_parquet(tmp_path / "t.parquet", only(rows_of(coco), *columns)))
