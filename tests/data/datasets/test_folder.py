import numpy as np
import pytest

from unghost import UnghostError


@pytest.mark.parametrize("layout", ["masks/{stem}/{name}.png", "masks/{name}/{stem}.png"])
def test_binary_masks_in_nested_folders(tmp_path, save, opened, box, check, layout):
    expected = {
        "a.1.JPG": {"cat": box(1, 2, 5, 3), "hot dog": box(0, 0, 2, 7)},
        "x/a.1.png": {"cat": box(3, 1, 2, 2)},
        "é/a.1.png": {"hot dog": box(0, 0, 0, 0)},
    }
    for id, masks in expected.items():
        save(tmp_path / "images" / id.replace("é", "e\u0301"))
        for name, mask in {**masks, "background": box(0, 0, 1, 1)}.items():
            save(tmp_path / layout.format(stem=id[:-4], name=name), mask)
    (tmp_path / "images/x/loop").symlink_to(tmp_path / "images")
    dataset = opened(tmp_path)
    assert (set(dataset.ids), dataset.classes) == (set(expected), ("cat", "hot dog"))
    assert dataset.skipped == ()
    for id, masks in expected.items():
        check(dataset.load(id), masks)
        assert dataset.load(id).present == masks.keys()


@pytest.mark.parametrize(
    ("off", "on", "palette"),
    [
        (0, 1, None),
        (0, 255, None),
        (0, 256, None),
        ((0, 0, 0), (0, 0, 1), None),
        ((0, 0, 0, 255), (255, 255, 255, 255), None),
        ((255, 255, 255, 0), (0, 0, 0, 255), None),
        (1, 0, [255, 255, 255, 0, 0, 0]),
    ],
)
def test_ways_to_save_a_binary_mask(tmp_path, save, opened, box, check, off, on, palette):
    mask = box(1, 2, 5, 3)
    pixels = np.array([off, on], np.uint16 if on == 256 else np.uint8)[mask.astype(int)]
    save(tmp_path / "images/a.jpg")
    save(tmp_path / "masks/a/cat.png", pixels, palette=palette)
    check(opened(tmp_path).load("a.jpg"), {"cat": mask})


def test_nothing_vanishes(tmp_path, save, opened, box, check):
    mask = box(1, 2, 5, 3)
    for name in ("a.jpg", "bare.jpg", "small.jpg", "twin.jpg", "twin.png"):
        save(tmp_path / "images" / name)
    for name in ("a/cat.png", "a/bus.jpg", "a/cut.png", "gone/cat.png", "twin/cat.png"):
        save(tmp_path / "masks" / name, mask)
    save(tmp_path / "masks/a/dog.png", np.arange(96, dtype=np.uint8).reshape(8, 12))
    save(tmp_path / "masks/small/cat.png", mask[:4])
    (cut := tmp_path / "masks/a/cut.png").write_bytes(cut.read_bytes()[:40])
    (tmp_path / "images/a.pdf").touch()  # Pillow knows the suffix, but it is no twin of a.jpg
    (tmp_path / "images/.DS_Store").touch()
    dataset = opened(tmp_path)
    items = [s.item for s in dataset.skipped]
    assert items == ["a.pdf", "masks/gone/cat.png", "bare.jpg", "twin.jpg", "twin.png"]
    sample = dataset.load("a.jpg")
    check(sample, {"cat": mask})
    assert (sample.present, len(sample.skipped)) == ({"bus", "cat", "cut", "dog"}, 3)
    with pytest.raises(UnghostError, match=r"cat\.png' is for 12 x 4"):
        dataset.load("small.jpg")


@pytest.mark.parametrize(
    ("masks", "classes", "message"),
    [
        (["a/b.png"], None, "fit both"),
        (["c/d.png"], None, "No mask .* is named after an image"),
        (["a/cat.png", "b/Cat.png"], None, "'Cat' and 'cat'"),
        (["a/cat.png"], "cats\ndog", "lacks 'cat'"),
        (["a.png"], None, "classes.txt' does not exist"),
        (["a.png"], "cat\ndog", "line 1: cannot tell which value is 'cat'"),
        (["a.png"], "1 cat\n1 dog", "line 2: 1 is both"),
        (["a.png"], "1. background\n2. cat", "from 0"),
        (["a.png"], "# none", "names no classes"),
    ],
)
def test_ambiguity_is_refused(tmp_path, save, opened, masks, classes, message):
    for name in ("images/a.jpg", "images/b.jpg", *(f"masks/{mask}" for mask in masks)):
        save(tmp_path / name)
    if classes:
        (tmp_path / "classes.txt").write_text(classes)
    with pytest.raises(UnghostError, match=message):
        opened(tmp_path)


def test_a_list_adds_classes_without_masks(tmp_path, save, opened):
    save(tmp_path / "photos/a.jpg")
    save(tmp_path / "masks/cat/a.png")
    (tmp_path / "classes.txt").write_text("dog\ncat\n")
    assert opened(tmp_path, images=tmp_path / "photos").classes == ("dog", "cat")


@pytest.mark.parametrize(
    "classes",
    [
        "\ufeff__background__\r\ncat\r\n\r\ncat\r\nhot dog\r\n",
        "# values\n1 cat\n2\tcat  # kittens\n3: 'hot dog'",
        "0,background\n1,cat\n2;cat\n3,hot dog,",
    ],
)
def test_indexed_masks(tmp_path, save, opened, box, check, classes):
    cat, kitten, food, edge = box(1, 2, 5, 3), box(0, 0, 1, 1), box(8, 0, 2, 7), box(0, 7, 9, 1)
    save(tmp_path / "images/x/a.jpg", orientation=6)
    save(tmp_path / "masks/x/a.png", (cat + 2 * kitten + 3 * food + 255 * edge).astype(np.uint8))
    (tmp_path / "classes.txt").write_bytes(classes.encode())
    dataset = opened(tmp_path)
    sample = dataset.load("x/a.jpg")
    assert dataset.classes == ("cat", "hot dog")
    check(sample, {"cat": np.rot90(cat | kitten, -1), "hot dog": np.rot90(food, -1)})
    np.testing.assert_array_equal(sample.ignore, np.rot90(edge, -1))


@pytest.mark.parametrize("stray", ["A.png", "a_mask.png", "a.jpg.png", "a.npy"])
def test_a_mask_that_could_not_be_used_leaves_its_class_unknown(tmp_path, save, opened, stray):
    for name in ("images/a.jpg", "images/ab.jpg", "masks/cat/a.png", "masks/dog/ab.png"):
        save(tmp_path / name)
    (tmp_path / "masks/dog" / stray).touch()
    (tmp_path / "masks/cat/abc.png").touch()
    dataset = opened(tmp_path)
    assert [dataset.load(id).unknown for id in dataset.ids] == [{"dog"}, set()]


def test_void_is_no_class(tmp_path, save, opened, box):
    save(tmp_path / "images/a.jpg")
    save(tmp_path / "masks/a.png", (box(1, 2, 5, 3) + 255 * box(0, 7, 9, 1)).astype(np.uint8))
    (tmp_path / "classes.txt").write_text("1 cat\n255 void")
    dataset = opened(tmp_path)
    assert dataset.classes == ("cat",)
    np.testing.assert_array_equal(dataset.load("a.jpg").ignore, box(0, 7, 9, 1))
