"""One writer at a time for a result. A writer that was killed does not keep it."""

import json
import os
import socket
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from unghost._utils.errors import UnghostError
from unghost._utils.storage import Storage, cannot_write_in, folder_on_trial, make_folder

LOCK_FILE, LEASE_FILE = ".lock", ".lease.json"
LEASE_SECONDS = 120
_SETTLE_SECONDS = 0.5
_READS = 4  # of a lease, `_SETTLE_SECONDS` apart, before it counts as gone
_HOLDER: dict[str, Any] = {"token": str, "host": str, "pid": int, "time": (int, float)}
_MARK = b"unghost holds this file while it writes here.\n"


@contextmanager
def exclusive(
    storage: Storage, lock_file: str = LOCK_FILE, lease_file: str = LEASE_FILE
) -> Iterator[Callable[[], None]]:
    """Yield a check, for before each write, that the place is still this process's."""
    folder = storage.folder
    with nullcontext() if folder is None else folder_on_trial(folder):
        if folder is None or not _has_locks(folder):
            with _Lease(storage, lease_file) as lease:
                yield lease.check
            return
        with _locked(path := folder / lock_file, storage) as held:
            try:
                yield partial(_require_same_file, path, held, storage)
            finally:
                with suppress(OSError):  # one that stays blocks nobody
                    if _is_at(path, held) and path.read_bytes() == _MARK:
                        path.unlink()


def _lock(file: Any) -> None:
    if sys.platform == "win32":
        raise OSError("Windows has no flock")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _has_locks(folder: Path) -> bool:
    """Some network file systems have none."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            _lock(probe)
    except OSError:
        return False
    return True


def _locked(path: Path, storage: Storage) -> BinaryIO:
    """A file of the user's that has this name serves as well, and is never written to."""
    while True:
        make_folder(path.parent)
        try:
            with suppress(FileExistsError), path.open("xb") as new:
                new.write(_MARK)
            held = path.open("rb+")
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not path.is_symlink():
                continue  # its holder has just ended
            raise UnghostError(
                f"Cannot lock {path} ({error.strerror}): move it away, or choose another place."
            ) from error
        try:
            _lock(held)
        except OSError as error:
            held.close()
            if isinstance(error, BlockingIOError):
                raise _taken(storage) from None
            raise cannot_write_in(storage, error) from error
        if _is_at(path, held):
            return held
        held.close()


def _is_at(path: Path, held: BinaryIO) -> bool:
    return path.exists() and os.path.samestat(path.stat(), os.fstat(held.fileno()))


def _require_same_file(path: Path, held: BinaryIO, storage: Storage) -> None:
    """A lock does not stop `rm -r`, after which another writer can lock the same path."""
    if not _is_at(path, held):
        raise UnghostError(
            f"{storage} was moved or deleted during the run: repeat the command, with --out where "
            "it is now."
        )


def _taken(storage: Storage, more: str = "") -> UnghostError:
    return UnghostError(
        f"Another process is writing to {storage}: wait for it, or choose another --out.{more}"
    )


class _Lease:
    """Object stores have no locks, so the writer keeps renewing a file that names it.

    While the file is being replaced it may be missing or cut short, so one bad read proves nothing.
    """

    def __init__(self, storage: Storage, name: str) -> None:
        self._storage, self._name, self._token = storage, name, uuid.uuid4().hex
        self._ended, self._in_use = threading.Event(), threading.RLock()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> "_Lease":
        held = self._read(reads=2) or (self._storage.exists(self._name) and self._read())
        if held and all(isinstance(held.get(key), kind) for key, kind in _HOLDER.items()):
            if _is_live(held):
                hint = f" If it died on {held['host']}, try again in {LEASE_SECONDS} seconds."
                raise _taken(self._storage, hint)
        elif self._storage.exists(self._name):
            raise UnghostError(
                f"{self._storage}/{self._name} is no lease that unghost can read: move it away, or "
                "choose another --out."
            )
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
            self._storage.remove(self._name)

    def check(self) -> None:
        with self._in_use:
            held = self._read()
        if not held:
            raise UnghostError(
                f"{self._storage}/{self._name} is gone or cannot be read, so another process may "
                "have written there: repeat the command."
            )
        if held.get("token") != self._token:
            raise _taken(self._storage)

    def _keep_renewing(self) -> None:
        while not self._ended.wait(LEASE_SECONDS / 4):
            # The writer meets the same error before its next write.
            with suppress(UnghostError), self._in_use:
                self.check()
                self._renew()

    def _renew(self) -> None:
        holder = {"token": self._token, "host": socket.gethostname(), "pid": os.getpid()}
        self._storage.write(self._name, json.dumps(holder | {"time": time.time()}).encode())

    def _read(self, reads: int = _READS) -> dict[str, Any]:
        for attempt in range(reads):
            time.sleep(_SETTLE_SECONDS if attempt else 0)
            with suppress(UnghostError, ValueError):
                if isinstance(held := json.loads(self._storage.read(self._name)), dict):
                    return held
        return {}


def _is_live(held: dict[str, Any]) -> bool:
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
