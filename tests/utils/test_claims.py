import errno
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from unghost import UnghostError
from unghost._utils import lock
from unghost._utils.claims import claim_file, claim_folder, write_numbered
from unghost._utils.storage import Storage

NAMES = ("result.json", "table.md", "a.png", "b.png")


@pytest.fixture(params=["folder", "no links", "url"])
def place(request, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(lock, "_SETTLE_SECONDS", 0)
    if request.param == "no links":
        monkeypatch.setattr(os, "link", refuse)
    return Storage(f"{'memory://' * (request.param == 'url')}{tmp_path}/new/out")


def save(place, text, plot="a.png", replace="ours", meanwhile=lambda: None):
    with claim_folder(place.location, NAMES, replace) as scratch:
        meanwhile()
        for name in (*NAMES[:2], plot):
            (scratch / name).write_text(text)


def shown(place, within=""):
    names = (name for name in place.names(within) if not name.startswith((".", "unghost-kept")))
    return {name: place.read(f"{within}/{name}".lstrip("/")).decode() for name in names}


def whole(text, plot="a.png"):
    return dict.fromkeys((*NAMES[:2], plot), text)


def test_a_second_writer_is_refused_during_the_work_and_after_it(place):
    def second():
        with pytest.raises(UnghostError, match="Another process"):
            save(place, "second")

    save(place, "first", meanwhile=second)
    with pytest.raises(UnghostError, match=r"result\.json already exists"):
        save(place, "third", replace="nothing", meanwhile=pytest.fail)
    assert shown(place) == whole("first")


def test_saving_again_leaves_no_stale_file_and_all_of_the_users(place):
    save(place, "old")
    place.write("notes.md", b"mine")
    save(place, "new", plot="b.png")
    assert shown(place) == whole("new", "b.png") | {"notes.md": "mine"}


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_file_that_only_has_one_of_our_names_is_kept(place, name, earlier):
    if earlier:
        save(place, "old")
    place.write(name, b"mine")
    with pytest.raises(UnghostError, match=f"{name} already exists, and unghost did not write"):
        save(place, "new", meanwhile=pytest.fail)
    assert shown(place) == (whole("old") if earlier else {}) | {name: "mine"}


@pytest.mark.parametrize("last_moment", [False, True])
def test_a_file_that_appears_during_the_work_costs_neither(place, monkeypatch, last_moment):
    def appear():
        place.write("table.md", b"mine")

    add = Storage.add
    if last_moment:
        monkeypatch.setattr(Storage, "add", lambda *given: appear() or add(*given))
    with pytest.raises(UnghostError, match="The finished result is in") as caught:
        save(place, "work", meanwhile=(lambda: None) if last_moment else appear)
    kept = str(caught.value).rpartition("/")[2].rstrip(".")
    assert (shown(place), shown(place, kept)) == ({"table.md": "mine"}, whole("work"))


def test_a_failure_leaves_nothing(place, tmp_path):
    with pytest.raises(ZeroDivisionError):
        save(place, "", meanwhile=lambda: 1 / 0)
    assert (place.names(), os.listdir(tmp_path)) == ([], [])


def test_a_store_that_goes_down_leaves_the_work_here_and_blocks_nothing(tmp_path, monkeypatch):
    place = Storage(f"memory://{tmp_path}")
    monkeypatch.setattr(lock, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    move = place.filesystem.mv

    def fail(source, path):
        if path.endswith("result.json"):
            raise ConnectionResetError
        move(source, path)

    with monkeypatch.context() as patch:
        patch.setattr(place.filesystem, "mv", fail)
        with pytest.raises(UnghostError, match=f"finished result is in {tmp_path}"):
            save(place, "work")
    (kept,) = tmp_path.iterdir()
    assert shown(Storage(kept)) == whole("work")
    save(place, "again", plot="b.png", replace="nothing")
    assert shown(place) == whole("again", "b.png")


@pytest.mark.parametrize("links", [0, 2])
def test_a_killed_writer_blocks_nothing(tmp_path, links):
    script = f"""
import os
from unghost._utils.claims import claim_folder
link, left = os.link, iter(range({links}))
os.link = lambda *paths: os._exit(9) if next(left, None) is None else link(*paths)
with claim_folder({str(tmp_path)!r}, {NAMES}) as scratch:
    for name in {NAMES}:
        (scratch / name).write_text("killed")
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    place = Storage(tmp_path)
    assert len(shown(place)) == links
    save(place, "new", replace="nothing")
    assert shown(place) == whole("new")
    assert len(place.names()) == 3 + 1  # and their record


def test_a_record_cannot_give_away_other_files(tmp_path):
    save(place := Storage(tmp_path / "out"), "old")
    (tmp_path / "mine").write_text("old")
    (record,) = place.folder.glob(".*")
    files = json.loads(record.read_text())["files"]
    record.write_text(json.dumps({"finished": False, "files": files | {"../mine": files["a.png"]}}))
    save(place, "new")
    assert (tmp_path / "mine").read_text() == "old"
    record.write_text("[]")
    with pytest.raises(UnghostError, match="did not write"):
        save(place, "newer")


@pytest.mark.parametrize("target", ["mine", "nowhere"])
def test_a_link_is_the_users(tmp_path, target):
    (tmp_path / "mine").write_text("mine")
    (link := tmp_path / "result.json").symlink_to(target)
    with pytest.raises(UnghostError, match="did not write"), claim_file(link, lambda _: True):
        pytest.fail("the work began")
    with pytest.raises(UnghostError, match="did not write"):
        save(Storage(tmp_path), "new")
    assert link.readlink() == Path(target)


def test_one_file_is_claimed_and_not_its_folder(tmp_path):
    with claim_file(tmp_path / "a") as first, claim_file(tmp_path / "b") as second:
        first.write_text("a")
        second.write_text("b")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "a", "b": "b"}


def test_numbered_files_written_at_once_are_all_kept(tmp_path):
    def write(number):
        files = {kind: (f".{kind}", lambda s: s.write(b"%d" % number)) for kind in ("png", "npz")}
        return write_numbered(tmp_path, "photo", files, {"number": number})

    with ThreadPoolExecutor(8) as pool:
        summaries = list(pool.map(write, range(24)))
    assert len(os.listdir(tmp_path)) == 3 * 24
    for number, summary in enumerate(summaries):
        png, npz, stored = (Path(path).read_text() for path in summary["files"].values())
        assert (int(png), int(npz), json.loads(stored)) == (number, number, summary)


def test_a_name_taken_at_the_last_moment_moves_all_the_files_on(tmp_path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: (tmp_path / "a.json").touch() or link(*paths))
    write_numbered(tmp_path, "a", {"figure": (".png", lambda stream: stream.write(b"1"))}, {})
    assert sorted(os.listdir(tmp_path)) == ["a-2.json", "a-2.png", "a.json"]
    assert (tmp_path / "a.json").read_text() == ""


def test_a_figure_that_fails_leaves_no_arrays(tmp_path):
    files = {"arrays": (".npz", lambda s: s.write(b"1")), "figure": (".png", lambda _: 1 / 0)}
    with pytest.raises(ZeroDivisionError):
        write_numbered(tmp_path, "a", files, {})
    assert os.listdir(tmp_path) == []
