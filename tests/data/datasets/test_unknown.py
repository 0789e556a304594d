"""What a COCO or LVIS file says of each class, in an evaluation and in a run alike."""

import json
import pickle

import numpy as np
import pytest

from unghost import UnghostWarning
from unghost.data.datasets import open_dataset
from unghost.data.sources import open_labelled, open_source
from unghost.data.truth import Truth
from unghost.evaluation.protocols import Walk

URL = "http://images.invalid"


def column(x):
    return [[x, 0, x + 2, 0, x + 2, 8, x, 8]]


@pytest.fixture
def write(tmp_path, save):
    """Image n has a column of each category in shown[n]. A category's id is its place."""

    def document(categories, shown, records=None, file="labels.json"):
        if records is None:
            records = [{"file_name": f"{n}.png"} for n in range(len(shown))]
            for record in records:
                save(tmp_path / record["file_name"])
        pairs = (name.partition("<")[::2] for name in categories)
        content = {
            "categories": [
                {"id": i, "name": name, "supercategory": parent or "none"}
                for i, (name, parent) in enumerate(pairs)
            ],
            "images": [{"id": n, "width": 12, "height": 8, **r} for n, r in enumerate(records)],
            "annotations": [
                {"image_id": n, "category_id": category, "segmentation": column(2 * i)}
                for n, own in enumerate(shown)
                for i, category in enumerate(own)
            ],
        }
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(json.dumps(content))
        return tmp_path / file

    return document


def said(path, images=None):
    """The classes, and for each image a sign for each: present, absent or unknown."""
    walk, source = (
        Walk(open_dataset(path, images=images), "absent"),
        open_source(path, image_root=images),
    )
    classes, signs = walk.dataset.classes, []
    truth = Truth(source.classes, classes)
    assert (source.classes, [item.id for item in source.items]) == (classes, [*walk.dataset.ids])
    for item in source.items:
        sample = walk.dataset.load(item.id)
        known = dict.fromkeys(walk.absent(sample), "-") | dict.fromkeys(sample.present, "+")
        signs.append("".join(known.get(name, "?") for name in classes))
        assert signs[-1] == "".join("-+?"[s] for s in truth.of(item, np.arange(len(classes))))
    return " ".join(classes), signs


@pytest.mark.parametrize(
    ("categories", "shown", "classes", "signs"),
    [
        ("pets cat<pets dog<pets cow<pets", [[1], [2]], "cat dog cow", ["+--", "-+-"]),
        ("Pets cat<pets none<pets", [[1], [2]], "cat none", ["+-", "-+"]),
        ("pets\x00 cat<pets", [[1]], "cat", ["+"]),
        ("all pets<all cat<pets bus<all", [[2], [3]], "cat bus", ["+-", "-+"]),
        ("cat cat<cat dog<cat", [[1], [2], [0]], "cat dog", ["+-", "-+", "+-"]),
        ("cat cat<cat", [[1], []], "cat", ["+", "-"]),
        ("person<person dog<animal", [[1]], "person dog", ["-+"]),
        (
            "pets cat<pets dog<pets bus",
            [[1], [0], [3], [0, 1]],
            "pets cat dog bus",
            ["?+--", "+??-", "---+", "++?-"],
        ),
        ("a<b b<a c", [[0], [1], [2]], "a b c", ["+?-", "?+-", "--+"]),
        ("cat dog cat", [[0], [1], [2]], "cat dog", ["+-", "-+", "+-"]),
        ("cat dog", [[0, 9], [0], []], "cat dog", ["+?", "+-", "--"]),
        ("cat dog", [[], []], "cat dog", ["??", "??"]),
    ],
)
def test_parents_repeats_and_strays(write, categories, shown, classes, signs):
    assert said(write(categories.split(), shown)) == (classes, signs)


def test_a_parent_covers_its_children_and_is_not_their_other_object(write, box, check):
    dataset = open_dataset(write(["pets", "cat<pets", "bus"], [[0, 1, 2]]))
    masks = {"pets": box(0, 0, 4, 8), "cat": box(2, 0, 2, 8), "bus": box(4, 0, 2, 8)}
    ((sample, pairs),) = Walk(dataset, "other-object", negatives=9)
    check(sample, masks)
    found = sorted(f"{pair.positive} {pair.negative}" for pair in pairs)
    assert found == ["bus cat", "bus pets", "cat bus", "pets bus"]


@pytest.mark.parametrize("open_", [open_dataset, open_source])
def test_a_file_that_is_mostly_unannotated_warns(write, open_):
    with pytest.warns(UnghostWarning, match="2 of 3 images have no annotation"):
        open_(write(["cat"], [[0], [], []]))


@pytest.fixture
def lvis(write):
    def document(*names):
        records = [
            {"coco_url": f"{URL}/val2017/1.png", "neg_category_ids": [2, 0, 77]},
            {"coco_url": f"{URL}/train2017/2.png", "neg_category_ids": []},
            {"coco_url": f"{URL}/val2017/3.png", "neg_category_ids": [3]},
        ]
        records[1]["not_exhaustive_category_ids"] = [0]
        for record, name in zip(records, names, strict=False):
            record["file_name"] = name
        classes, file = ["cat", "dog", "bus", "cow"], "annotations/lvis_v1_val.json"
        return write(classes, [[0], [0, 0, 1], []], records, file)

    return document


@pytest.mark.parametrize(
    "names", [(), ("1.png", "COCO_train2014_2.png", "3.png")], ids=["1", "0.5"]
)
@pytest.mark.parametrize("folder", [None, "coco", "flat"])
def test_lvis_knows_only_what_it_checked(lvis, save, tmp_path, names, folder):
    for file in ("val2017/1.png", "train2017/2.png", "val2017/3.png"):
        save(tmp_path / (folder or "") / (file[-5:] if folder == "flat" else file))
    path, images = lvis(*names), folder and tmp_path / folder
    assert said(path, images) == ("cat dog bus cow", ["+?-?", "++??", "???-"])
    dataset = open_dataset(tmp_path, images=images, split="val")
    assert dataset.ids[1] == (names[1] if names else "train2017/2.png")
    assert [[*dataset.load(id).masks] for id in dataset.ids] == [["cat"], ["dog"], []]
    # The cats of the second image have no mask, and may well cover more than its dog.
    labelled = open_labelled(path, images=images)
    assert [labelled.load(id)[1] for id in labelled.ids] == ["cat", None, None]


def test_what_an_image_takes_does_not_grow_with_the_classes(write, save, tmp_path):
    save(tmp_path / "0.png")
    records = [{"file_name": f"{n}.png", "neg_category_ids": [1, 2]} for n in range(200)]
    path = write([f"class {n}" for n in range(1203)], [[0]] * 200, records)
    assert len(pickle.dumps(open_source(path).items)) < 200 * 100
