"""The results of the slow stages, kept so that a killed job resumes."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import xxhash

from unghost._utils.cache import Store, default_folder
from unghost._utils.errors import UnghostError
from unghost._utils.storage import Storage, is_url, make_folder

FILE = "work-v1.sqlite"
_COLUMNS = ("key", "facts", "data")


def key(*causes: object) -> bytes:
    """A result is filed under all that decides it, so changed settings never find a stale one."""
    return xxhash.xxh3_128_digest(json.dumps(causes).encode())


class Work:
    """Later stages read what earlier ones stored, so trouble with the disk is an error."""

    def __init__(self, store: Store) -> None:
        self._store = store
        store.put([])  # to fail before the work, not after its first batch

    def __contains__(self, key: bytes) -> bool:
        return bool(self._store.get([key]))

    def __getitem__(self, key: bytes) -> tuple[Any, bytes]:
        facts, data = self._store.get([key])[key]
        return json.loads(facts), data

    def put(self, results: Iterable[tuple[bytes, object, bytes]]) -> None:
        """All of them or none."""
        self._store.put([(key, json.dumps(facts), data) for key, facts, data in results])


def work_folder_for(out: Storage) -> Path:
    """SQLite needs a local disk, so a job that writes to a URL resumes from the user's cache."""
    return out.folder or default_folder() / "concepts" / key(str(out).rstrip("/")).hex()


def require_local(folder: str | os.PathLike[str] | None) -> None:
    if folder is not None and is_url(folder):
        raise UnghostError("work holds an SQLite file, which cannot be at a URL: give a folder.")


@contextmanager
def open_work(folder: str | os.PathLike[str] | None) -> Iterator[Work]:
    """Without a folder, the results last only as long as the block."""
    require_local(folder)
    with (
        tempfile.TemporaryDirectory() if folder is None else nullcontext(folder) as storage,
        closing(Store(make_folder(storage) / FILE, "results", _COLUMNS, wait=60)) as store,
    ):
        yield Work(store)
