"""Nothing is lost, and nothing is done twice."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import unghost
from support.runs import results, snapshot, stamps
from unghost import OSP, UnghostError
from unghost._utils import lock
from unghost._utils.storage import Storage
from unghost.attribution.methods import DEFINITIONS
from unghost.runs import files, shards

# For each line of input, a fork runs the command, and stops for good just before the file of that
# name would take its place. Forking saves importing the libraries again.
STALLING_COMMAND = """
import os, pathlib, sys, time
from transformers import SiglipModel, SiglipProcessor
import unghost.runs.job
from unghost.cli import main
replace = pathlib.Path.replace
def stall(partial, target):
    if target.name == line.strip():
        print(os.getpid(), flush=True)
        time.sleep(600)
    return replace(partial, target)
pathlib.Path.replace = stall
for line in sys.stdin:
    if not os.fork():
        os._exit(main(sys.argv[1:]))
    print(os.waitstatus_to_exitcode(os.wait()[1]), "is its status", flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_run_killed_twice_equals_an_unbroken_one(run_cli, model_folder, photos, encoded):
    (photos / "0004.png").write_text("not an image")
    command = ["run", photos, "-p", "cat", "-p", "bus", "--model", model_folder, "--shard-size", 3]
    assert run_cli(*command, "--out", "unbroken").status == 0
    finished, pipes = {}, {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    arguments = map(str, [sys.executable, "-c", STALLING_COMMAND, *command, "--out", "out"])
    with subprocess.Popen(list(arguments), **pipes) as parent:
        for stall_at, rows in (("part-000001.parquet", 6), ("part-000003.npy", 16)):
            print(stall_at, file=parent.stdin, flush=True)
            stalled = int(parent.stdout.readline())
            try:
                second = run_cli(*command, "--out", "out")
            finally:
                os.kill(stalled, signal.SIGKILL)
            assert parent.stdout.readline() == "-9 is its status\n"
            assert second.status == 2
            assert "Another process is writing" in second.err
            assert len(pd.read_parquet("out")) == unghost.load_run("out").table.num_rows == rows
            finished = stamps("out") | finished
    assert unghost.load_run("out").summary["remaining"] == 2
    encoded.clear()
    assert run_cli(*command, "--out", "out").status == 0
    assert sum(encoded) == 2
    assert results("out") == results("unbroken")
    assert finished.items() <= stamps("out").items()
    assert not list(Path("out").rglob("*.partial"))


@pytest.fixture
def interruptible():
    """A shell's background job starts with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_says_how_to_go_on(run_cli, model_folder, photos, monkeypatch):
    command = ["run", photos, "-p", "cat", "--model", model_folder, "--shard-size", 4]
    commit = shards.commit
    with monkeypatch.context() as patch:
        patch.setattr(shards, "commit", lambda *a: (commit(*a), signal.raise_signal(signal.SIGINT)))
        stopped = run_cli(*command, "--out", "out")
    assert stopped.status == 130
    assert "the same command resumes" in stopped.err
    assert "4 done earlier" in run_cli(*command, "--out", "out").err
    run_cli(*command, "--out", "unbroken")
    assert results("out") == results("unbroken")


@pytest.mark.parametrize("writes", [0, 3, 4])
def test_a_full_disk_loses_at_most_one_shard(start, tmp_path, monkeypatch, encoded, writes):
    room, write = iter(range(writes)), Path.write_bytes

    def write_until_full(path, content):
        if next(room, None) is None:
            write(path, content[: len(content) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_full)
        with pytest.raises(UnghostError, match="No space left"):
            start()
    start()
    assert sum(encoded) <= 11 + 3
    start("unbroken")
    assert results(tmp_path / "out") == results(tmp_path / "unbroken")


def test_a_run_whose_folder_is_deleted_keeps_out_of_the_next_one(start, tmp_path, monkeypatch):
    pack = shards.pack

    def pack_while_another_run_takes_the_path(number, *contents):
        if number == 2:
            monkeypatch.undo()
            shutil.rmtree(tmp_path / "out")
            start(prompts=["dog"], shard_size=11)
        return pack(number, *contents)

    monkeypatch.setattr(shards, "pack", pack_while_another_run_takes_the_path)
    with pytest.raises(UnghostError, match="moved or deleted"):
        start()
    assert unghost.load_run(tmp_path / "out").table["prompt"].to_pylist() == ["dog"] * 11


def test_the_users_own_files_are_not_swept_away(start, tmp_path):
    start()
    own = [tmp_path / "out" / name for name in (".video.partial", "_maps/part-000000.npy.bak")]
    for file in own:
        file.write_text("mine")
    start()
    assert [file.read_text() for file in own] == ["mine"] * 2


def test_gaps_between_finished_shards_are_filled(start, tmp_path):
    start()
    expected = results(tmp_path / "out")
    for number in (0, 2):
        (tmp_path / "out" / shards.rows_name(number)).unlink()
    start()
    assert results(tmp_path / "out") == expected


def test_added_and_mended_images_are_picked_up(start, photos, tmp_path, encoded):
    good = (photos / "0004.png").read_bytes()
    (photos / "0004.png").write_text("not an image")
    start()
    before = stamps(tmp_path / "out")
    assert start().summary["shards"] == 4
    (photos / "0004.png").write_bytes(good)
    (photos / "0000 first.png").write_bytes(good)
    run = start(shard_size=50)
    assert sum(encoded) == 10 + 2
    assert run.summary == {"images": 12, "rows": 36, "skipped": 0, "shards": 5, "remaining": 0}
    assert before.items() <= stamps(tmp_path / "out").items()
    assert not (tmp_path / "out/_skipped.csv").exists()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"method": "legrad"}, "method was 'densecam', and is now 'legrad'"),
        ({"osp": False}, "osp was True"),
        ({"osp": OSP(max_atoms=2)}, "max_atoms was 8"),
        ({"template": "{}"}, "template"),
        ({"threshold": 0.9}, "threshold"),
        ({"keep_maps": 1}, "keep_maps"),
        ({"prompts": ["cat", "sheep", "bus", "dog"]}, "'dog' is new"),
        ({"prompts": ["bus", "sheep", "cat"]}, "another order"),
    ],
)
def test_other_settings_are_refused(start, tmp_path, change, named):
    manifest, before = start().manifest, stamps(tmp_path / "out")
    with pytest.raises(UnghostError, match=named):
        start(**change)
    assert (start(tiles=2).manifest, stamps(tmp_path / "out")) == (manifest, before)


def test_another_presence_is_refused(start, tmp_path):
    manifest = start().manifest
    manifest["settings"]["presence"] = "guess-v0"
    (tmp_path / "out/_manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(UnghostError, match=r"presence was 'guess-v0'.*read but not resumed"):
        start()


@pytest.mark.parametrize("method", ["densecam", "legrad"])
def test_another_definition_of_the_method_is_refused(start, tmp_path, monkeypatch, method):
    recorded = start(method=method).manifest["definition"]
    monkeypatch.setitem(DEFINITIONS, "cam", "cam-v9")
    start(method=method)
    monkeypatch.setitem(DEFINITIONS, method, "next")
    before = snapshot(tmp_path / "out")
    with pytest.raises(UnghostError, match=rf"method was '{recorded}'.*read but not resumed"):
        start(method=method)
    assert snapshot(tmp_path / "out") == before
    assert unghost.load_run(tmp_path / "out").table.num_rows == 33


@pytest.mark.parametrize(
    ("name", "started"),
    [
        *(
            (name, False)
            for name in ("_manifest.json", "_stamps.bin", "_maps", "_maps/part-000000.npy")
        ),
        *product(("_skipped.csv", "part-000007.parquet"), (False, True)),
    ],
)
def test_the_users_file_under_one_of_our_names_is_left_alone(start, tmp_path, name, started):
    if started:
        start()
    (file := tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(b"image,reason\r\nmine.png,too dark\r\n")
    before = snapshot(tmp_path / "out")
    with pytest.raises(UnghostError, match=f"{name.split('/')[0]}.*(another --out|move it away)"):
        start()
    assert snapshot(tmp_path / "out") == before


def test_other_distractors_and_other_weights_are_refused(start, photos, tmp_path):
    from support.tiny_models import BUILDERS

    start(osp=OSP(["dog"]), prompts="cat")
    with pytest.raises(UnghostError, match="distractors differ"):
        start(osp=OSP(["sofa"]), prompts="cat")
    model, processor = BUILDERS["transformers-siglip"](tmp_path)
    model.vision_model.post_layernorm.bias.data += 0.01
    other = unghost.Explainer.from_model(model, processor)
    with pytest.raises(UnghostError, match="has other weights"):
        unghost.run(other, photos, "cat", out=tmp_path / "out", osp=OSP(["dog"]))


def test_foreign_and_newer_folders_are_named(start, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/part-000000.parquet").write_text("theirs")
    with pytest.raises(UnghostError, match="holds other data"):
        start("theirs")
    with pytest.raises(UnghostError, match=r"has no _manifest\.json"):
        unghost.load_run(tmp_path / "nowhere")
    manifest, out = start().manifest, tmp_path / "out"
    (out / "_manifest.json").write_text(json.dumps(manifest | {"format_version": 3}))
    with pytest.raises(UnghostError, match="format version 3: upgrade"):
        start()


def test_a_url_holds_the_same_run_and_resumes(start):
    url, local = f"memory://{uuid.uuid4().hex}/run", start()
    start(url)
    Storage(url).remove(shards.rows_name(1))
    start(url)
    remote = unghost.load_run(url)
    assert remote.table == local.table
    np.testing.assert_array_equal(remote.map("0005.png", "bus"), local.map("0005.png", "bus"))
    assert [name for name in Storage(url).names() if name.startswith(".")] == []


def test_a_lease_keeps_a_second_writer_out_until_its_holder_is_gone(monkeypatch):
    monkeypatch.setattr(lock, "_SETTLE_SECONDS", 0)
    place = Storage(f"memory://{uuid.uuid4().hex}")

    def can_take(held):
        place.write(lock.LEASE_FILE, json.dumps(held).encode())
        try:
            with lock.exclusive(place):
                return True
        except UnghostError:
            return False

    with lock.exclusive(place) as check:
        held = json.loads(place.read(lock.LEASE_FILE))
        assert not can_take(held)
        check()
        assert not can_take(held | {"token": "theirs", "host": "elsewhere"})
        with pytest.raises(UnghostError, match="Another process"):
            check()
    assert can_take(held | {"host": "elsewhere", "time": time.time() - lock.LEASE_SECONDS - 1})
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        ended.wait()
    assert can_take(held | {"pid": ended.pid})


@pytest.mark.skipif(sys.platform == "win32", reason="Windows always has locks")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_disk_without_locks_gets_a_lease(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", refuse)
    monkeypatch.setattr(lock, "_SETTLE_SECONDS", 0)
    with lock.exclusive(Storage(tmp_path)):
        assert [path.name for path in tmp_path.iterdir()] == [lock.LEASE_FILE]


def test_a_lease_lost_during_an_upload_commits_no_rows_without_maps(start, monkeypatch):
    place, write = Storage(f"memory://{uuid.uuid4().hex}"), Storage.write

    def write_and_be_taken_over(self, name, content):
        write(self, name, content)
        if name == shards.array_name(shards.MAPS_FOLDER, 1):
            write(self, lock.LEASE_FILE, b'{"token": "theirs"}')
            files.sweep(self)

    monkeypatch.setattr(lock, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(Storage, "write", write_and_be_taken_over)
    with pytest.raises(UnghostError, match="Another process"):
        start(place.location)
    assert shards.finished(place) == [0]
