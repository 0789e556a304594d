import numpy as np
import pytest

from unghost import UnghostError

PALETTE = [value for index in range(256) for value in (255 - index, index, 7)]


@pytest.fixture
def root(tmp_path, save, box):
    root = tmp_path / "VOCdevkit/VOC2012"
    values = 11 * box(1, 2, 5, 3) + 20 * box(8, 0, 2, 7) + 255 * box(0, 7, 12, 1)
    for id in ("2007_000033", "2007_000042"):
        save(root / f"JPEGImages/{id}.jpg")
        save(root / f"SegmentationClass/{id}.png", values.astype(np.uint8), palette=PALETTE)
    (lists := root / "ImageSets/Segmentation").mkdir(parents=True)
    (lists / "val.txt").write_bytes(b"\xef\xbb\xbf2007_000033 \r\n\r\n2007_000033\r\n")
    (lists / "train.txt").write_text("2007_000042\ngone\n../JPEGImages/2007_000042\n")
    return root


@pytest.mark.parametrize("place", [".", "..", "../.."])
def test_masks_and_the_ignored_border(root, opened, box, check, place):
    dataset = opened(root / place)
    sample = dataset.load(*dataset.ids)
    check(sample, {"dining table": box(1, 2, 5, 3), "tv monitor": box(8, 0, 2, 7)})
    np.testing.assert_array_equal(sample.ignore, box(0, 7, 12, 1))
    assert (len(dataset.classes), dataset.classes[15]) == (20, "potted plant")
    assert [s.item for s in dataset.skipped] == ["2007_000033"]


def test_splits(root, opened, tmp_path):
    dataset = opened(root, split="train", images=(root / "JPEGImages").rename(tmp_path / "x"))
    assert dataset.load(dataset.ids[0]).id == "2007_000042"
    for id, message in zip(dataset.ids[1:], ["gone.jpg' does not", "points outside"], strict=True):
        with pytest.raises(UnghostError, match=message):
            dataset.load(id)
    with pytest.raises(UnghostError, match="choose a split from train, val"):
        opened(root, split="test")


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (np.zeros((12, 8), np.uint8), "000033.png' is for 8 x 12"),
        (np.full((8, 12), 21, np.uint8), "000033.png' holds the value 21"),
        (np.full((8, 12, 3), (128, 0, 0), np.uint8), "000033.png' has colours"),
    ],
)
def test_a_wrong_mask_is_named(root, opened, save, pixels, message):
    save(root / "SegmentationClass/2007_000033.png", pixels)
    with pytest.raises(UnghostError, match=message):
        opened(root).load("2007_000033")


def test_a_difficult_object_is_void_but_not_absent(root, opened):
    (listed := root / "Annotations/2007_000033.xml").parent.mkdir()
    objects = "<object><name>pottedplant</name><difficult>1</difficult></object>"
    listed.write_text(f"<annotation><owner><name>cat</name></owner>{objects}</annotation>")
    sample = opened(root).load("2007_000033")
    assert (sample.present - sample.masks.keys(), sample.checked) == ({"potted plant"}, None)
    listed.write_text(f"<annotation>{objects}")
    sample = opened(root).load("2007_000033")
    assert (len(sample.masks), sample.checked, sample.skipped[0].item) == (2, set(), listed.name)
