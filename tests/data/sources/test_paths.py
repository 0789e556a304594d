import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from unghost import UnghostError
from unghost.data.sources import decode, items, open_source

TREE = ["d/a/1.jpg", "d/a/deep/2.PNG", "d/b/1.jpg", "d/z.jpg"]


def test_a_folder_keeps_its_ids_when_moved(files, contents):
    files(*TREE, "d/notes.txt", "d/README", "d/._z.jpg", "d/x.heic", "d/bare")
    os.symlink("..", "d/a/up")
    os.symlink("self.txt", "d/self.txt")
    os.rename("d", "moved")
    source = open_source("moved/")
    assert list(contents(source).items()) == [(name[2:], name) for name in TREE]
    assert [skipped.item for skipped in source.skipped] == ["bare", "x.heic"]
    assert (source.root, source.classes) == (os.path.abspath("moved"), ())


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("d/*.jpg", ["z.jpg"]),
        ("d/**/*.jpg", ["a/1.jpg", "b/1.jpg", "z.jpg"]),
        ("d/**/deep/*", ["a/deep/2.PNG"]),
        ("d/*/", ["a/1.jpg", "a/deep/2.PNG", "b/1.jpg"]),
        ("d/[b-c]/?.jpg", ["b/1.jpg"]),
        ("d/{b,a}/*.jpg", ["b/1.jpg", "a/1.jpg"]),
        ("d/{a..b}/{1.{png,jpg},2}*", ["a/1.jpg", "b/1.jpg"]),
        ("**/2.*", ["d/a/deep/2.PNG"]),
        ("trip [1]", ["x [2].jpg"]),
        ("trip [1]/*", ["x [2].jpg"]),
        ("trip [1]/x [2].jpg", ["x [2].jpg"]),
        (["d/b"], ["1.jpg"]),
        (["d/z.jpg"], ["d/z.jpg"]),
        (["./d/z.jpg", Path("d/b"), "d/b/1.jpg"], ["d/z.jpg", "d/b/1.jpg"]),
        (["d/z.jpg", "d/a/**/*.PNG"], ["d/z.jpg", "d/a/deep/2.PNG"]),
    ],
)
def test_globs_and_lists(files, contents, given, expected):
    files(*TREE, "trip [1]/x [2].jpg")
    found = contents(open_source(given))
    assert list(found) == expected
    assert all(content.endswith(id) and "error" not in content for id, content in found.items())


def test_bad_files_fail_only_when_read(files, contents, monkeypatch):
    files("a.jpg", "far too long.jpg", "folder.jpg/x", "list.csv")
    os.mkfifo("pipe.jpg")
    monkeypatch.setattr(items, "MAX_IMAGE_BYTES", 10)
    expected = {
        "gone.jpg": "does not exist",
        "pipe.jpg": "is a pipe",
        "folder.jpg": "is a folder",
        "far too long.jpg": "over the limit",
        "s3://bucket/a.jpg": "is a URL",
        "nul\0.jpg": "cannot be opened",
    }
    source = open_source(iter([*expected, "a.jpg", "list.csv", "gone.tar", "*.gif"]))
    found = contents(source)
    assert found.pop("a.jpg") == "a.jpg"
    assert [id for id, message in expected.items() if message not in found[id]] == []
    assert [skipped.item for skipped in source.skipped] == ["list.csv", "gone.tar", "*.gif"]


def test_an_unreadable_folder_is_reported(files, monkeypatch):
    files(*TREE)
    scandir = os.scandir

    def refusing(path):
        if path.endswith("deep"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refusing)
        source = open_source("d")
    assert (len(source.items), [skipped.item for skipped in source.skipped]) == (3, ["a/deep"])


@pytest.mark.skipif(sys.platform != "linux", reason="others refuse such names")
def test_undecodable_names(files, contents):
    files(os.fsdecode(b"\xe9.jpg"), r"\xe9.jpg", "é.jpg")
    expected = {r"\xe9.jpg": "?.jpg", r"\x5cxe9.jpg": r"\xe9.jpg", "é.jpg": "é.jpg"}
    assert contents(open_source(".")) == expected


@pytest.mark.parametrize("given", ["d", "d/**"])
def test_folder_labels(files, given):
    files(*TREE)
    source = open_source(given, folder_labels=True)
    assert [item.labels for item in source.items] == [("a",), ("a",), ("b",), None]
    assert source.classes == ("a", "b")


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([], {}, "No images"),
        ("", {}, "is empty"),
        ([Image.new("L", (1, 1))], {}, "not a path"),
        ("gone", {}, "does not exist"),
        ("gone/*.jpg", {}, "does not exist"),
        ("https://example.invalid/images", {}, "is a URL"),
        ("d/*.gif", {}, "gives no images"),
        ("phone", {}, "x.heic: Pillow does not read"),
        ("{0..9999999999}.tar", {}, "check its braces"),
        ("d", {"image_root": "d"}, "--images"),
        ("d/b", {"folder_labels": True}, "no images in folders"),
        (["d/a", "d/b"], {"folder_labels": True}, "no top folders"),
    ],
)
def test_mistakes(files, given, options, message):
    files(*TREE, "phone/x.heic")
    with pytest.raises(UnghostError, match=message):
        open_source(given, **options)


def test_decode():
    Image.new("L", (3, 2), 7).save(stream := io.BytesIO(), "PNG")
    assert decode(stream.getvalue(), "a.png").getpixel((2, 1)) == (7, 7, 7)
    with pytest.raises(UnghostError, match=r"'s\.tar/a\.png' is not an image"):
        decode(b"text", "s.tar/a.png")


def test_torch_is_not_imported():
    code = "import sys, unghost.data.sources; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
