"""The results of the slow stages, kept so that a killed job resumes."""

import json
import os
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import xxhash

from unghost._utils.errors import UnghostError
from unghost._utils.storage import Storage, is_url, make_folder
from unghost.dictionary.cache import default_folder

FILE = "work-v1.sqlite"


def key(*causes: object) -> bytes:
    """A result is filed under all that decides it, so changed settings never find a stale one."""
    return xxhash.xxh3_128_digest(json.dumps(causes).encode())


class Work:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        connection.execute(
            "CREATE TABLE IF NOT EXISTS results (key BLOB PRIMARY KEY, facts TEXT, data BLOB)"
        )

    def __contains__(self, key: bytes) -> bool:
        query = "SELECT 1 FROM results WHERE key = ?"
        return self._connection.execute(query, (key,)).fetchone() is not None

    def __getitem__(self, key: bytes) -> tuple[Any, bytes]:
        query = "SELECT facts, data FROM results WHERE key = ?"
        facts, data = self._connection.execute(query, (key,)).fetchone()
        return json.loads(facts), data

    def put(self, results: Iterable[tuple[bytes, object, bytes]]) -> None:
        """All of them or none."""
        rows = [(key, json.dumps(facts), data) for key, facts, data in results]
        with self._connection:
            self._connection.executemany("INSERT OR REPLACE INTO results VALUES (?, ?, ?)", rows)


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
    with ExitStack() as stack:
        if folder is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
        path = make_folder(folder) / FILE
        try:
            yield Work(stack.enter_context(closing(sqlite3.connect(path, timeout=60))))
        except sqlite3.OperationalError as error:
            raise UnghostError(
                f"Cannot use {path} ({error}): make room or check its permissions, then run again."
            ) from error
        except sqlite3.DatabaseError as error:
            raise UnghostError(f"{path} is damaged ({error}): delete it and run again.") from error
