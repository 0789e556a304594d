import json
import os
import threading

import pytest

from unghost import UnghostError
from unghost._utils import lock
from unghost._utils.storage import Storage


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_SETTLE_SECONDS", 0)
    return Storage(f"memory://{tmp_path}")


@pytest.mark.parametrize("midway", [None, b"", b'{"tok'])
def test_a_lease_read_while_it_is_renewed_is_still_ours(store, monkeypatch, midway):
    files, renewing, checked = store.filesystem, threading.Event(), threading.Event()

    def copy_and_delete(source, path):
        if threading.current_thread() is not threading.main_thread() and not renewing.is_set():
            files.rm_file(path) if midway is None else files.pipe_file(path, midway)
            renewing.set()
            checked.wait(0.1)  # a check that does not wait for the renewal ends this at once
        files.pipe_file(path, files.cat_file(source))
        files.rm_file(source)

    monkeypatch.setattr(files, "mv", copy_and_delete)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.04)
    with lock.exclusive(store) as check:
        assert renewing.wait(60)
        check()
        checked.set()
    assert store.names() == []


@pytest.mark.parametrize("glitch", [None, b'{"tok'])
def test_one_bad_read_neither_loses_a_lease_nor_frees_it(store, monkeypatch, glitch):
    read, glitches = Storage.read, []

    def flaky(self, name):
        if not glitches:
            return read(self, name)
        return glitches.pop() or read(self, "missing")

    monkeypatch.setattr(Storage, "read", flaky)
    with lock.exclusive(store) as check:
        glitches += [glitch] * 2
        check()
        glitches += [glitch]
        with pytest.raises(UnghostError, match="Another process"), lock.exclusive(store):
            pytest.fail("two writers")
        check()


def test_a_takeover_is_noticed_even_after_the_other_has_ended(store):
    with lock.exclusive(store) as check:
        theirs = json.loads(store.read(lock.LEASE_FILE)) | {"token": "theirs"}
        store.write(lock.LEASE_FILE, json.dumps(theirs).encode())
        with pytest.raises(UnghostError, match="Another process"):
            check()
        store.remove(lock.LEASE_FILE)
        with pytest.raises(UnghostError, match="is gone"):
            check()


@pytest.mark.parametrize("content", [b"mine", b"[]", b'{"time": 0, "flat": "4b"}'])
def test_a_users_file_is_no_lease(store, content):
    store.write(lock.LEASE_FILE, content)
    with pytest.raises(UnghostError, match="is no lease"), lock.exclusive(store):
        pytest.fail("the work began")
    assert store.read(lock.LEASE_FILE) == content


@pytest.mark.parametrize("mine", [None, "", "mine"])
def test_only_our_own_lock_file_goes(tmp_path, mine):
    if mine is not None:
        (tmp_path / ".lock").write_text(mine)
    with lock.exclusive(place := Storage(tmp_path)) as check:
        with pytest.raises(UnghostError, match="Another process"), lock.exclusive(place):
            pytest.fail("two writers")
        check()
    left = [(tmp_path / name).read_text() for name in os.listdir(tmp_path)]
    assert left == ([] if mine is None else [mine])
