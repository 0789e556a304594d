import gzip
import io
import os
import random
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from unghost.data.sources import open_source

pytestmark = pytest.mark.usefixtures("files")


def pack(path, members, compression=""):
    with tarfile.open(path, f"w:{compression}") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if content is None:
                info.type, info.linkname = tarfile.SYMTYPE, "a.jpg"
            info.size = len(content or "")
            archive.addfile(info, io.BytesIO((content or "").encode()))


@pytest.mark.parametrize(
    ("name", "compression"),
    [("s.tar", ""), ("s.tgz", "gz"), ("s.tar", "gz"), ("s.tar.bz2", "bz2"), ("s.tar.xz", "xz")],
)
def test_members(contents, name, compression):
    long = "é" * 90 + ".png"
    members = [("b.jpg", "old"), ("./z.jpg", "Z"), ("z.cls", "3"), ("._z.jpg", "x"), (long, "L")]
    pack(name, [*members, ("../up.jpg", "U"), ("l.jpg", None), ("b.jpg", "B")], compression)
    source = open_source(name)
    expected = {"z.jpg": "Z", long: "L", "../up.jpg": "U", "b.jpg": "B"}
    assert list(contents(source).items()) == [(f"{name}/{k}", v) for k, v in expected.items()]
    assert [skipped.item for skipped in source.skipped] == [f"{name}/l.jpg", f"{name}/b.jpg"]
    assert list(contents(replace(source, items=source.items[::-2])).values()) == ["B", "L"]
    assert os.listdir() == [name]


@pytest.mark.parametrize(
    ("given", "missing"), [("d", []), ("d/*.tar", []), ("d/s-{08..10}.tar", ["s-08.tar"])]
)
def test_several_shards(contents, given, missing):
    os.mkdir("d")
    pack("d/s-09.tar", [("k.jpg", "nine")])
    pack("d/s-10.tar", [("k.jpg", "ten")], "gz")
    source = open_source(given)
    assert contents(source) == {"s-09.tar/k.jpg": "nine", "s-10.tar/k.jpg": "ten"}
    assert [skipped.item for skipped in source.skipped] == missing


# The members' headers start at 0, 1024 and 2048.
@pytest.mark.parametrize(("size", "listed"), [(1024, 1), (1100, 1), (1540, 2)])
def test_a_cut_tar_is_reported(contents, size, listed):
    pack("s.tar", [(f"{i}.jpg", "0123456789") for i in range(3)])
    os.truncate("s.tar", size)
    source = open_source("s.tar")
    first, *rest = contents(source).values()
    assert (first, len(source.items)) == ("0123456789", listed)
    assert all("truncated" in message for message in rest)
    assert ["truncated" in skipped.reason for skipped in source.skipped] == [True]


def test_joined_tars_are_reported():
    pack("s.tar", [("a.jpg", "A")])
    Path("s.tar").write_bytes(Path("s.tar").read_bytes() * 2)
    assert "more data follows" in open_source("s.tar").skipped[0].reason


def test_shards_damaged_after_listing(contents):
    noise = random.Random(0).randbytes(100_000).hex()
    pack("a.tgz", [("1.jpg", "one"), ("2.jpg", noise), ("3.jpg", "three")], "gz")
    pack("b.tar", [("1.jpg", "gone")])
    pack("c.tar", [("1.jpg", "fine")])
    source = open_source(".")
    os.truncate("a.tgz", 50_000)
    os.remove("b.tar")
    found = list(contents(source).values())
    assert (found[0], found[4]) == ("one", "fine")
    assert all("damaged tar" in message for message in found[1:3])
    assert "does not exist" in found[3]
    assert [skipped.item for skipped in open_source(".").skipped] == ["a.tgz"]


def test_a_compressed_shard_is_read_in_one_pass(contents, monkeypatch):
    pack("s.tgz", [(f"{i}.jpg", str(i)) for i in range(5)], "gz")
    source, seek, positions = open_source("s.tgz"), gzip.GzipFile.seek, []
    monkeypatch.setattr(
        gzip.GzipFile, "seek", lambda s, to: positions.append(seek(s, 0, 1)) or seek(s, to)
    )
    assert list(contents(source).values()) == list("01234")
    assert positions == [0, 513, 1537, 2561, 3585]
