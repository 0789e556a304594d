import json
import tarfile

import pytest
from PIL import Image

from support.tiny_datasets import HEIGHT, WIDTH, write_coco
from unghost import UnghostError
from unghost.data.sources import open_labelled


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 3), "red").save(folder / name, format="PNG")
    return folder


@pytest.mark.parametrize(
    ("prefix", "beside", "split"),
    [
        ("", [], None),
        ("images/", ["labels/train1.txt", "imdb/imdb.mat"], None),
        ("val/", ["train/other/1.png", "test/other/1.png", "devkit/x.txt"], None),
        ("train/", [], None),
        ("train/", ["val/other/1.png"], "train"),
        ("images/fold2/", ["images/fold1/other/1.png"], "fold2"),
    ],
)
def test_class_folders(tmp_path, prefix, beside, split):
    ids = ("masks/1.png", "n01440764/1.JPEG", "n01440764/more/2.png", "train/1.png")
    write(tmp_path, *beside, *(prefix + name for name in (*ids, "loose.png", "train/x.heic")))
    (tmp_path / "class_index.json").write_text('{"0": ["n01440764", "tench"]}')
    data = open_labelled(tmp_path, split=split)
    assert data.classes == ("masks", "n01440764", "train")
    assert tuple(data.ids) == ids
    assert [data.load(id)[1] for id in ids] == ["masks", "n01440764", "n01440764", "train"]
    assert data.load(ids[0])[0].getpixel((0, 0)) == (255, 0, 0)
    assert [skipped.item for skipped in data.skipped] == ["loose.png", "train/x.heic"]


def test_mistakes_with_class_folders(tmp_path):
    write(tmp_path, "train/cat/1.png", "val/cat/1.png")
    (tmp_path / "val/cat/1.png").write_text("not an image")
    for options, message in [
        ({"split": "test"}, "choose from train, val"),
        ({"images": tmp_path}, "no use for images"),
        ({"least_share": 5}, "least_share"),
    ]:
        with pytest.raises(UnghostError, match=message):
            open_labelled(tmp_path, **options)
    with pytest.raises(UnghostError, match="no labelled images"):
        open_labelled(tmp_path / "train/cat")
    with pytest.raises(UnghostError, match=r"1\.png"):
        open_labelled(tmp_path).load("cat/1.png")
    with pytest.raises(UnghostError, match="has no image"):
        open_labelled(tmp_path).load("dog/1.png")


@pytest.mark.parametrize("file", ["instances.json", "export.json"])
def test_the_label_is_the_largest_mask(tmp_path, file):
    document = json.loads((write_coco(tmp_path) / "instances.json").read_text())
    (tmp_path / "instances.json").rename(tmp_path / file)
    expected = []
    for image in document["images"]:
        own = [a for a in document["annotations"] if a["image_id"] == image["id"]]
        best = max(own, key=lambda annotation: annotation["area"])
        name = document["categories"][best["category_id"] - 1]["name"]
        expected.append(name if best["area"] >= 0.16 * WIDTH * HEIGHT else None)
    assert None in expected
    assert len(set(expected)) > 2
    for path in (tmp_path, tmp_path / file):
        data = open_labelled(path, least_share=0.16)
        assert [data.load(id)[1] for id in data.ids] == expected


def test_broken_annotations_are_not_taken_for_class_folders(tmp_path):
    write(tmp_path, "train2017/1.png", "val2017/1.png", "annotations/instances_val2017.json")
    with pytest.raises(UnghostError, match="instances_val2017"):
        open_labelled(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.csv", "image,label\n1.png,cat\n2.png,cat;dog\n3.png,\n"),
        (
            "annotations.json",
            '[{"image": "1.png", "label": "cat"}, {"image": "2.png", "label": ["cat", "dog"]}, '
            '{"image": "3.png"}]',
        ),
    ],
)
def test_a_manifest(tmp_path, name, content):
    write(tmp_path, "d/1.png", "d/2.png", "d/3.png")
    (tmp_path / name).write_text(content)
    data = open_labelled(tmp_path / name, images=tmp_path / "d")
    assert {id: data.load(id)[1] for id in data.ids} == {"1.png": "cat", "2.png": None}
    assert (data.classes, [each.item for each in data.skipped]) == (("cat", "dog"), ["3.png"])
    with pytest.raises(UnghostError, match="leave the split out"):
        open_labelled(tmp_path / name, split="val")


def test_a_manifest_without_labels(tmp_path):
    (tmp_path / "m.txt").write_text("1.png")
    with pytest.raises(UnghostError, match="has no labels"):
        open_labelled(tmp_path / "m.txt")


def test_globs_and_tars_in_class_folders(tmp_path):
    write(tmp_path, "cat/1.png", "dog/1.png", "dog/2.jpg")
    with tarfile.open(tmp_path / "cat/more.tgz", "w:gz") as archive:
        archive.add(tmp_path / "cat/1.png", "2.png")
    data = open_labelled(tmp_path / "*/*.{png,tgz}")
    expected = {"cat/1.png": "cat", "cat/more.tgz/2.png": "cat", "dog/1.png": "dog"}
    assert {id: data.load(id)[1] for id in data.ids} == expected
