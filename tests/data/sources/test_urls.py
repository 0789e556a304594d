"""Input at a URL is listed and read as the same files are here."""

import tarfile

import fsspec
import pyarrow.fs
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper

from support.tables import upload, write_parquet
from unghost import UnghostError
from unghost._utils.storage import Storage
from unghost.data import remote
from unghost.data.remote import Remote, public
from unghost.data.sources import open_source, readers


def read(source):
    reads = readers(source.root, source.items)
    return [(item, each()) for item, each in zip(source.items, reads, strict=True)]


@pytest.mark.parametrize(
    "name", ["", "/", "/a", "/*/*.jpg", "/**/{1,3}.*", "/a/1.jpg", "/m.csv", "/s.tar", "/t.parquet"]
)
def test_every_kind_of_source(name, files, tmp_path):
    files("d/a/1.jpg", "d/a/b/3.png", "d/a.b/2 %20#.jpg", "d/a/.hidden/4.jpg", "d/5.heic")
    (tmp_path / "d/m.csv").write_text("image,label\na/1.jpg,cat\n./a/b/../b/3.png,dog\n")
    write_parquet("d/t.parquet", [{"image": b"%d" % n} for n in range(3)])
    for tar, mode in (("d/s.tar", "w"), ("d/z.tgz", "w:gz")):
        with tarfile.open(tar, mode) as archive:
            archive.add("d/a")
    here = open_source("d" + name)
    for url in (upload("d"), (tmp_path / "d").as_uri()):
        there = open_source(url + name)
        assert (read(there), there.skipped) == (read(here), here.skipped)


def test_through_pyarrows_own_drivers(files, tmp_path, monkeypatch):
    files("d/a/1.jpg")
    write_parquet("d/t.parquet", [{"image": b"%d" % n} for n in range(3)])
    storage = Storage(tmp_path)
    storage.filesystem = ArrowFSWrapper(pyarrow.fs.LocalFileSystem())
    monkeypatch.setattr(remote, "_storage", lambda url: storage)
    assert read(open_source("x1://bucket/d?region=r")) == read(open_source("d"))


def test_a_list_of_urls_and_what_is_missing(files):
    files("d/1.jpg", "d/e/2.jpg")
    url = upload("d")
    found = read(open_source([f"{url}/1.jpg", f"{url}/e"]))
    assert [(item.id, content) for item, content in found] == [
        ("d/1.jpg", b"d/1.jpg"),
        ("d/e/2.jpg", b"d/e/2.jpg"),
    ]
    with pytest.raises(UnghostError, match="does not exist"):
        open_source(f"{url}/other")
    with pytest.raises(UnghostError, match="several stores"):
        open_source([url, upload("d")])


def test_a_manifest_reaches_only_the_store_that_the_user_named(files, tmp_path):
    files("d/1.jpg")
    url, other = upload("d"), upload("d")
    (tmp_path / "m.txt").write_text(text := f"{url}/1.jpg\n{other}/1.jpg")
    fsspec.filesystem("memory").pipe(f"{url}/m.txt", text.encode())
    for source in (open_source(f"{url}/m.txt"), open_source("m.txt", image_root=url)):
        near, far = readers(source.root, source.items)
        assert near() == b"d/1.jpg"
        with pytest.raises(UnghostError, match="outside the input's own store"):
            far()


@pytest.mark.parametrize(
    ("url", "shown", "key"),
    [
        ("x1://id:se/cret@b/a@2x.png?region=r&token=t", "x1://b/a@2x.png?region=r", "/a@2x.png"),
        ("x1://box@account.invalid/a", "x1://box@account.invalid/a", "/a"),
        ("x1://host:8020/a@main/b", "x1://host:8020/a@main/b", "/a@main/b"),
        ("zip://a/b::x1://id:secret@b/c.zip", "zip://a/b::x1://b/c.zip", "/b"),
    ],
)
def test_credentials_are_never_shown(url, shown, key):
    place = Remote.at(url)
    assert (public(url), str(place), str(place.key), place.url) == (shown, shown, key, url)
