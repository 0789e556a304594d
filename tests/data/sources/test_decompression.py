"""A compressed tar is decompressed a few times, however many images and shards it makes."""

import bz2
import gzip
import io
import lzma
import random
import shutil
import tarfile
from functools import partial
from types import SimpleNamespace

import pytest
from PIL import Image

import unghost
from support.pickling_pool import NoCluster
from support.scripted_lvlm import NAMES, PAIRS, ScriptedLVLM, scene
from unghost import concepts
from unghost.cli.image_job import ImageJob
from unghost.data.sources import open_images
from unghost.runs import driver

IMAGES = 16


def png(image):
    image.save(saved := io.BytesIO(), "PNG", compress_level=0)
    return saved.getvalue()


@pytest.fixture
def pack(tmp_path, monkeypatch):
    """Makes the tar, and a function that counts the passes over it since its last call."""
    produced = []

    def pack(compression="gz", images=None):
        rng, path = random.Random(0), tmp_path / f"all.tar.{compression}"
        noise = (Image.frombytes("RGB", (48, 48), rng.randbytes(6912)) for _ in range(IMAGES))
        contents = [*map(png, images or noise), b"not an image"]
        with tarfile.open(path, f"w:{compression}") as archive:
            for number, content in enumerate(contents):
                (member := tarfile.TarInfo(f"{number}.png")).size = len(content)
                archive.addfile(member, io.BytesIO(content))
        with {"gz": gzip, "bz2": bz2, "xz": lzma}[compression].open(path) as stream:
            size, reader = len(stream.read()), type(stream._buffer.raw)
        read = reader.read

        def counted(self, *most):
            produced.append(len(data := read(self, *most)))
            return data

        def passes():
            total = sum(produced)
            produced.clear()
            return total / size

        monkeypatch.setattr(reader, "read", counted)
        return path, passes

    return pack


@pytest.mark.parametrize(
    ("compression", "ray"), [("gz", False), ("gz", True), ("bz2", True), ("xz", True)]
)
def test_a_run_and_its_resumption(pack, tiny, tmp_path, monkeypatch, compression, ray):
    tar, passes = pack(compression)
    explainer, address = tiny("transformers-siglip").explainer, NoCluster(monkeypatch).address
    options = {"out": tmp_path / "out", "shard_size": 2, "tiles": 1, "ray": ray and address}
    start = partial(unghost.run, explainer, prompts="cat", **options)
    assert start(tar).summary["images"] == IMAGES
    assert 1.5 < passes() <= 3  # listing, measuring, and a check if it was new at the start
    for number in range(0, 8, 2):
        (tmp_path / f"out/part-{number:06}.parquet").unlink()
    with pytest.warns(unghost.UnghostWarning, match="Missing"):
        run = start(tar.rename(tmp_path / "renamed.tar"))
    assert passes() <= 5
    for number in reversed(range(IMAGES)):  # as a report does
        assert run.image(f"renamed.tar/{number}.png").size == (48, 48)
    assert passes() <= 2


def test_large_members_go_to_ray_a_few_at_a_time(pack, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "_MOST_BYTES_A_PARCEL", 40_000)  # 16 of 7 kB
    options = {"out": tmp_path / "out", "tiles": 1, "ray": NoCluster(monkeypatch).address}
    summary = unghost.run(
        tiny("transformers-siglip").explainer, pack()[0], "cat", **options
    ).summary
    assert (summary["images"], summary["skipped"], summary["shards"]) == (IMAGES, 1, 3)


def test_the_loop_of_explain_segment_and_compare(pack):
    tar, passes = pack()
    assert len(list(ImageJob.open([str(tar)], None, False).read(["cat"], print))) == IMAGES
    assert 1.5 < passes() <= 2


@pytest.mark.filterwarnings("ignore:Skipped")
def test_the_concept_commands(pack):
    tar, passes = pack(images=[scene(i, *pair) for i, pair in enumerate(PAIRS * 2)])
    found = concepts.discover(tar, ScriptedLVLM(), concepts=NAMES)
    assert 1.5 < passes() <= 3
    assert len(list(found.explain_many(tar))) == 2 * len(PAIRS)
    assert 1.5 < passes() <= 2


def test_without_room_for_a_copy_any_order_still_reads(pack, monkeypatch):
    tar, _ = pack()
    expected = [each.load().tobytes() for each in list(open_images(tar))[:IMAGES]]
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    monkeypatch.setattr("tempfile.TemporaryFile", None)
    images = open_images(tar)
    assert [images[i].load().tobytes() for i in (5, 2, 9)] == [expected[i] for i in (5, 2, 9)]
