"""One writer at a time for a folder. A writer that was killed does not keep it."""

import json
import os
import socket
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import filelock

from unghost._utils.errors import UnghostError
from unghost._utils.storage import Storage, make_folder

LEASE_FILE = ".lease.json"
LEASE_SECONDS = 120
_SETTLE_SECONDS = 0.5


@contextmanager
def exclusive(storage: Storage) -> Iterator[Callable[[], None]]:
    """Yield a check, for before each write, that the folder is still this process's."""
    if storage.folder is None or (lock := _system_lock(storage.folder, storage)) is None:
        with _Lease(storage) as lease:
            yield lease.check
        return
    try:
        yield partial(_require_same_file, lock.lock_file, os.stat(lock.lock_file), storage)
    finally:
        lock.release()


def _system_lock(folder: Path, storage: Storage) -> filelock.BaseFileLock | None:
    lock = filelock.FileLock(make_folder(folder) / ".lock")
    try:
        if not _has_locks(folder):
            return None
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise _taken(storage) from None
    except OSError as error:
        raise UnghostError(
            f"Cannot write in {storage} ({error.strerror}): make room or choose another --out."
        ) from error
    return lock


def _has_locks(folder: Path) -> bool:
    """Some network file systems have none. filelock's stand-in would outlive a lost machine."""
    if sys.platform != "win32":
        import fcntl

        with tempfile.TemporaryFile(dir=folder) as probe:
            try:
                fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return False
    return True


def _require_same_file(path: str, locked: os.stat_result, storage: Storage) -> None:
    """A lock does not stop `rm -r`, after which another run can lock the same path."""
    if not (os.path.exists(path) and os.path.samestat(os.stat(path), locked)):
        raise UnghostError(
            f"{storage} was moved or deleted during the run: repeat the command, with --out where "
            "it is now."
        )


def _taken(storage: Storage, more: str = "") -> UnghostError:
    return UnghostError(
        f"Another process is writing to {storage}: wait for it, or choose another --out.{more}"
    )


class _Lease:
    """Object stores have no locks, so the writer keeps renewing a file that names it."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._token = storage, uuid.uuid4().hex
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> "_Lease":
        if (held := self._read()) and _is_live(held):
            hint = f" If it died on {held['host']}, try again in {LEASE_SECONDS} seconds."
            raise _taken(self._storage, hint)
        self._renew()
        time.sleep(_SETTLE_SECONDS)  # of two that start together, the later write wins
        self.check()
        self._renewer.start()
        return self

    def __exit__(self, *details: object) -> None:
        self._ended.set()
        self._renewer.join()
        with suppress(UnghostError):  # it is another's by now, or else it will expire
            self.check()
            self._storage.remove(LEASE_FILE)

    def check(self) -> None:
        if self._read().get("token") != self._token:
            raise _taken(self._storage)

    def _keep_renewing(self) -> None:
        while not self._ended.wait(LEASE_SECONDS / 4):
            with suppress(UnghostError):  # the writer meets the same error before its next write
                self.check()
                self._renew()

    def _renew(self) -> None:
        holder = {"token": self._token, "host": socket.gethostname(), "pid": os.getpid()}
        self._storage.write(LEASE_FILE, json.dumps(holder | {"time": time.time()}).encode())

    def _read(self) -> dict:
        return (
            json.loads(self._storage.read(LEASE_FILE)) if self._storage.exists(LEASE_FILE) else {}
        )


def _is_live(held: dict) -> bool:
    if time.time() - held["time"] > LEASE_SECONDS:
        return False
    if held["host"] == socket.gethostname() and os.name == "posix":
        try:
            os.kill(held["pid"], 0)
        except ProcessLookupError:
            return False
        except PermissionError:  # another user's
            pass
    return True
