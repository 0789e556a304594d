import pytest

from support.tiny_datasets import write_coco
from unghost import UnghostError


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("gone", {}, "does not exist"),
        ("set/images", {}, "no known layout.*imagenet-seg.*partimagenet.*voc.*folder.*coco"),
        (
            "set",
            {"format": "yolo"},
            "choose from coco, folder, imagenet-seg, parquet, partimagenet, voc",
        ),
        ("set", {"format": "voc"}, "not in the voc layout"),
        ("set", {"images": "gone"}, "'gone' does not exist"),
        ("set", {"images": "set/instances.json"}, "is a file"),
        ("set/instances.json", {"split": "val"}, "one split already"),
        ("set/instances.json", {"format": "imagenet-seg", "split": "val"}, "no use for split"),
        ("set/instances.json", {"format": "imagenet-seg", "images": "set"}, "no use for images"),
        ("results.json", {}, "no list of images"),
        ("empty", {}, "no labelled images"),
    ],
)
def test_mistakes_are_explained(tmp_path, monkeypatch, opened, path, options, message):
    monkeypatch.chdir(tmp_path)
    write_coco("set", 1)
    write_coco("empty", 0)
    (tmp_path / "results.json").write_text("[]")
    with pytest.raises(UnghostError, match=message):
        opened(path, **options)


def test_ids_and_loading_do_not_depend_on_the_place(tmp_path, monkeypatch, opened):
    monkeypatch.chdir(tmp_path)
    first, second = opened(write_coco("a")), opened(write_coco("b/c"))
    monkeypatch.chdir("b")
    assert first.ids == second.ids
    assert first.load(first.ids[0]).id == first.ids[0]
    with pytest.raises(UnghostError, match="has no image 'x'"):
        first.load("x")
