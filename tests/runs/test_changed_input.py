"""After a run, its folder describes the input as it is now. `again` compares with a fresh run."""

import json
import os
import shutil
import tarfile
import time
import uuid
from itertools import count

import duckdb
import pandas as pd
import pytest

import unghost
from support.runs import assert_rows_have_their_own_maps, killed_after, outcome, snapshot
from support.tiny_models import photo
from unghost import UnghostError
from unghost._utils import lock
from unghost._utils.storage import Storage
from unghost.data.sources import items
from unghost.report.page import write_report
from unghost.runs import shards, stamps


@pytest.fixture
def photos(tmp_path):
    """BMP files of one size, in class folders."""
    for number in range(7):
        (folder := tmp_path / "photos" / ("cat", "bus")[number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        photo(number).resize((24, 24)).save(folder / f"{number}.bmp")
    return tmp_path / "photos"


@pytest.fixture
def refused(again, tmp_path):
    def refused(message, **options):
        before = snapshot(tmp_path / "out")
        with pytest.raises(UnghostError, match=f"{message}.*--prune"):
            again(**options)
        assert snapshot(tmp_path / "out") == before

    return refused


def settle():
    time.sleep(1.2 * stamps._TICK_NS / 1e9)


def swap(first, second):
    first.rename(aside := first.with_name("aside"))
    second.rename(first)
    aside.rename(second)


def test_a_photo_replaced_with_its_size_and_time_is_measured_again(again, photos):
    settle()
    again(compare=False)
    file = photos / "cat/2.bmp"
    before = file.stat()
    photo(99).resize((24, 24)).save(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    settle()
    assert (file.stat().st_size, file.stat().st_ino) == (before.st_size, before.st_ino)
    assert again() == 1


def test_a_file_changed_within_the_clocks_tick_has_no_stamp(photos, monkeypatch):
    item, changed = items.Item("a", "cat/0.bmp"), (photos / "cat/0.bmp").stat().st_ctime_ns
    monkeypatch.setattr(time, "time_ns", lambda: changed + 10**7)
    assert stamps.of_images(str(photos), [item]) == [None]
    monkeypatch.setattr(time, "time_ns", lambda: changed + 3 * 10**9)
    assert stamps.of_images(str(photos), [item]) != [None]


def test_photos_are_read_once_after_a_touch_or_a_move(start, photos, tmp_path, monkeypatch):
    read, opened, read_file, open_stored = [], [], items._read_file, Storage.open
    monkeypatch.setattr(items, "_read_file", lambda *a: read.append(a) or read_file(*a))
    monkeypatch.setattr(Storage, "open", lambda *a: opened.append(a[1]) or open_stored(*a))

    def reads(images=photos):
        settle()
        read.clear()
        opened.clear()
        start(images=images)
        return len(read), sum(name.endswith(".npy") for name in opened)

    assert [reads(), reads(), reads()] == [(7, 0), (0, 3), (0, 0)]
    for file in photos.glob("cat/*"):
        file.touch()
    assert [reads(), reads()] == [(4, 0), (0, 0)]
    moved = shutil.copytree(photos, tmp_path / "moved")
    assert [reads(moved), reads(moved)] == [(7, 0), (0, 0)]
    (tmp_path / "out" / stamps.FILE).write_bytes(bytes(45))
    assert [reads(moved), reads(moved)] == [(7, 3), (0, 0)]


def test_renamed_photos_keep_their_work_under_their_new_ids_and_labels(again, photos, tmp_path):
    again(compare=False, folder_labels=True)
    (photos / "cat/0.bmp").rename(photos / "bus/0.bmp")
    swap(photos / "bus/1.bmp", photos / "cat/6.bmp")
    assert again(folder_labels=True) == 0
    query = f"SELECT image FROM '{tmp_path}/out/*.parquet' WHERE labelled AND prompt = 'cat'"
    assert sorted(duckdb.sql(query).fetchall()) == [(f"cat/{n}.bmp",) for n in (2, 4, 6)]
    (photos / "bus").rename(photos / "sheep")
    assert again(folder_labels=True) == 0
    assert again(images=sorted(photos.rglob("*.bmp"))) == 0
    assert len(pd.read_parquet(tmp_path / "out")) == 7 * 3


def test_a_new_class_changes_what_finished_rows_know(again, photos, tmp_path):
    def sheep():
        return pd.read_parquet(tmp_path / "out").query("prompt == 'sheep'")["labelled"].tolist()

    again(compare=False, folder_labels=True)
    assert sheep() == [None] * 7
    (photos / "sheep").mkdir()
    photo(9).save(photos / "sheep/9.png")
    assert again(folder_labels=True) == 1
    assert sheep() == [False] * 7 + [True]


def test_another_list_is_refused_until_it_is_pruned(again, refused, photos):
    (train := photos / "train.csv").write_text("image\ncat/0.bmp\nbus/1.bmp\ncat/2.bmp\n")
    (val := photos / "val.csv").write_text("image\nbus/1.bmp\nbus/3.bmp\n")
    again(compare=False, images=train)
    refused("3 finished images.* 2 of them .no longer listed: 2, first 'cat/0.bmp'", images=val)
    assert again(images=val, prune=True) == 1


def test_the_command_prunes(run_cli, model_folder, photos):
    command = ["run", photos, "-p", "cat", "--model", model_folder, "--json"]
    run_cli(*command)
    (photos / "cat/0.bmp").unlink()
    done = run_cli(*command, "--model", "./absent")
    assert (done.status, done.out, done.err.count("\n"), "--prune" in done.err) == (2, "", 1, True)
    assert json.loads(run_cli(*command, "--prune").out)["images"] == 6


def test_a_report_of_rows_that_are_gone_goes_too_unless_it_was_edited(tiny, photos, tmp_path):
    def run():
        explainer = tiny("transformers-siglip").explainer
        unghost.run(explainer, photos, "cat", out=tmp_path / "reported", prune=True, tiles=1)

    run()
    report = write_report(tmp_path / "reported", top=1)
    edited = report.read_bytes() + b"<p>Notes</p>"
    run()
    assert report.exists()
    (photos / "cat/0.bmp").unlink()
    run()
    assert not report.exists()
    report.write_bytes(edited)
    (photos / "cat/2.bmp").unlink()
    run()
    assert report.read_bytes() == edited


def test_another_dataset_with_the_same_names_is_refused(again, refused, photos, tmp_path):
    again(compare=False)
    other = shutil.copytree(photos, tmp_path / "other")
    for number, file in enumerate(sorted(other.rglob("*.bmp"))[1:]):
        photo(50 + number).save(file)
    refused("another photo in another place: 6", images=other)
    assert again(images=other, prune=True) == 6


def test_copies_of_one_photo_each_count(again, refused, photos):
    for name in ("a", "b"):
        shutil.copy(photos / "cat/0.bmp", photos / f"{name}.bmp")
    again(compare=False)
    photo(77).save(photos / "a.bmp")
    (photos / "b.bmp").rename(photos / "c.bmp")
    assert again() == 1
    (photos / "c.bmp").unlink()
    refused("no longer listed: 1, first 'c.bmp'")


def test_a_disk_that_is_not_there_costs_no_rows(again, refused, photos):
    (manifest := photos / "list.csv").write_text("image\ncat/0.bmp\nbus/1.bmp\ncat/2.bmp\n")
    again(compare=False, images=manifest)
    (photos / "bus").rename(photos / "unmounted")
    (photos / "cat/2.bmp").write_text("not an image")
    refused("no longer readable: 2", images=manifest)
    assert again(images=manifest, prune=True) == 0


def test_skipped_images_follow_the_input_too(again, photos):
    for name in "abcd":
        (photos / f"{name}.png").write_text("not an image")
    again(compare=False)
    (photos / "a.png").unlink()
    (photos / "b.png").write_bytes((photos / "cat/0.bmp").read_bytes()[:100])
    photo(31).save(photos / "c.png")
    (photos / "d.png").rename(photos / "e.png")
    assert again() == 1
    (photos / "c.png").unlink()
    assert again(prune=True) == 0


def test_other_own_prompts_are_refused_or_measured_again(again, refused, photos):
    (manifest := photos / "list.csv").write_text("image,prompt\ncat/0.bmp,cat\nbus/1.bmp,dog\n")
    options = {"images": manifest, "prompts": None}
    again(compare=False, **options)
    manifest.write_text(manifest.read_text() + "cat/0.bmp,dog\n")
    refused("other prompts: 1, first 'cat/0.bmp'", **options)
    assert again(prune=True, **options) == 1


def test_a_repacked_tar_keeps_its_work(again, photos, tmp_path):
    def pack(name, mode, order):
        with tarfile.open(tmp_path / name, mode) as archive:
            for file in sorted(photos.rglob("*.bmp"))[::order]:
                archive.add(file, file.name)
        settle()
        return tmp_path / name

    again(compare=False, images=pack("a.tar", "w", 1))
    photo(42).resize((24, 24)).save(photos / "bus/3.bmp")
    assert again(images=pack("a.tar", "w", -1)) == 1
    assert again(images=pack("b.tar.gz", "w:gz", 1)) == 0


def test_a_photo_replaced_during_the_run_is_noticed(again, photos, monkeypatch):
    commit = shards.commit
    with monkeypatch.context() as patch:
        patch.setattr(
            shards, "commit", lambda *a: (commit(*a), photo(8).save(photos / "bus/1.bmp"))
        )
        with pytest.raises(UnghostError, match=r"during the run \(1, first 'bus/1\.bmp'"):
            again()
    assert again() == 1


def test_a_run_that_is_open_never_shows_anothers_map(again, photos, tmp_path):
    again(compare=False)
    run = unghost.load_run(tmp_path / "out")
    run.map("bus/1.bmp", "cat"), run.map("cat/0.bmp", "cat")
    swap(photos / "bus/1.bmp", photos / "bus/3.bmp")
    (photos / "cat/2.bmp").unlink()
    again(compare=False, prune=True)
    for image in ("bus/1.bmp", "cat/0.bmp"):
        with pytest.raises(UnghostError, match="changed since the run was opened"):
            run.map(image, "cat")


@pytest.mark.parametrize("remote", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_kill_at_any_write_costs_only_what_was_not_stored(
    again, photos, tmp_path, monkeypatch, remote
):
    monkeypatch.setattr(lock, "_SETTLE_SECONDS", 0)
    options = {"folder_labels": True, "prune": True, "keep_maps": 2, "compare": False}
    out = f"memory://{uuid.uuid4().hex}" if remote else "out"
    place = Storage(out if remote else tmp_path / out)
    again(out, **options)
    before = snapshot(place.location)
    swap(photos / "bus/1.bmp", photos / "cat/6.bmp")
    (photos / "cat/2.bmp").unlink()
    photo(60).save(photos / "cat/0.bmp")
    again("fresh", **options)
    expected = outcome(tmp_path / "fresh")
    for changes in count():
        for path in snapshot(place.location):
            place.filesystem.rm_file(path)
        place.filesystem.pipe(before)
        with killed_after(changes) as left:
            again(out, **options)
        assert_rows_have_their_own_maps(place.location)
        assert again(out, **options) <= 1
        assert outcome(place.location) == expected
        if left[0] >= 0:
            break
    assert changes > 12
