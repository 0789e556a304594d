import gzip
import os
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from unghost import UnghostError
from unghost.data.sources import open_images


@pytest.fixture(autouse=True)
def greys(tmp_path, monkeypatch):
    """d/N.png is grey N, and so is N.png in each tar."""
    monkeypatch.chdir(tmp_path)
    os.mkdir("d")
    for value in range(4):
        Image.new("L", (3, 2), value).save(f"d/{value}.png")
    for name, mode in (("s.tar", "w"), ("s.tgz", "w:gz")):
        with tarfile.open(name, mode) as archive:
            archive.add("d", "")
    Path("m.csv").write_text("image,prompt\n" + "".join(f"d/{n}.png,cat\n" for n in range(4)))


def grey(image):
    return image.load().getpixel((0, 0))[0]


@pytest.mark.parametrize(
    ("given", "prefix"),
    [
        ("d", ""),
        (["d"], ""),
        ("d/*.png", ""),
        ("m.csv", "d/"),
        (["m.csv"], "d/"),
        ("s.tar", "s.tar/"),
        (Path("s.tgz"), "s.tgz/"),
        (["d/0.png", "d/[1-3].png"], "d/"),
    ],
)
def test_every_source(given, prefix):
    images = open_images(given)
    expected = [(f"{prefix}{n}.png", n) for n in range(4)]
    assert [(image.name, grey(image)) for image in images] == expected
    assert [(images[n].name, grey(images[n])) for n in (3, 2, 1, 0)] == expected[::-1]
    assert (len(images), images.skipped) == (4, [])


def test_a_list_keeps_its_order_and_repeats():
    array = np.full((2, 2), 9, np.uint8)
    images = open_images(iter(["d/1.png", array, "d/1.png", "gone.png", "s.tgz", "m.csv"]))
    assert [image.name for image in images][:4] == ["d/1.png", "image 2", "d/1.png", "gone.png"]
    assert [grey(image) for image in images if image.name != "gone.png"] == [1, 9, 1, 0, 1, 2, 3]
    assert [images[n].path for n in (0, 1, 4)] == ["d/1.png", None, None]
    assert [each.item for each in images.skipped] == ["m.csv"]
    with pytest.raises(UnghostError, match="does not exist"):
        images[3].load()


def test_a_compressed_tar_is_read_once_in_any_order(monkeypatch):
    images, seek, targets = open_images("s.tgz"), gzip.GzipFile.seek, []
    monkeypatch.setattr(gzip.GzipFile, "seek", lambda s, to: targets.append(to) or seek(s, to))
    order = [3, 0, 2, 0, 1, 3]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(grey, [images[n] for n in order])) == order
    assert targets == sorted(set(targets))
    assert len(targets) == 4


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([], {}, "no images"),
        (np.zeros((4, 4, 3)), {}, "list of images"),
        (Image.new("L", (1, 1)), {}, "list of images"),
        (["*.gif", "*.bmp"], {}, "give no images"),
        (["d/0.png"], {"image_root": "d"}, "--images"),
    ],
)
def test_mistakes(given, options, message):
    with pytest.raises(UnghostError, match=message):
        open_images(given, **options)
