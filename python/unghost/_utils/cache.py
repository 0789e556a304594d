"""Results kept on disk by key, in SQLite files."""

import hashlib
import os
import sqlite3
import threading
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from unghost._utils.errors import UnghostError, UnghostWarning

_LOCK_SECONDS = 20.0
# SQLITE_ERROR, on statements that are fixed, means that the file has another schema.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)

# A child that inherits an open connection inherits SQLite's record of locks that it does not
# hold. So a cache's connection lasts one call, and a fork waits for that call to end.
_CONNECTED = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_CONNECTED.acquire,
        after_in_parent=_CONNECTED.release,
        after_in_child=_CONNECTED.release,
    )


def default_folder() -> Path:
    """Return $UNGHOST_CACHE_DIR, or else the platform's cache folder for this user."""
    chosen = os.environ.get("UNGHOST_CACHE_DIR")
    return Path(os.path.expanduser(chosen or platformdirs.user_cache_dir("unghost", False)))


def digest(text: str) -> str:
    """A file name that stands for any text, and does not reveal it."""
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:32]


class StoreError(UnghostError):
    def __init__(self, path: Path, cause: Exception) -> None:
        code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
        # SQLite's message quotes a damaged schema, which Python may then fail to decode.
        self.damaged = code in _DAMAGE or isinstance(cause, UnicodeDecodeError)
        self.locked = code == sqlite3.SQLITE_BUSY
        super().__init__(
            f"{path} is damaged ({cause}): delete it and run again."
            if self.damaged
            else f"Cannot use {path} ({cause}): make room or check its permissions, then run again."
        )


class Store:
    """An open table, whose first column is the key. Trouble with the disk raises `StoreError`."""

    def __init__(self, path: Path, table: str, columns: tuple[str, ...], wait: float) -> None:
        """`wait` is how many seconds another process may hold the lock."""
        key, values = columns[0], ", ".join(columns[1:])
        self._create = f"CREATE TABLE IF NOT EXISTS {table} ({key} BLOB PRIMARY KEY, {values})"
        self._select = f"SELECT {values} FROM {table} WHERE {key} = ?"
        self._insert = f"INSERT OR REPLACE INTO {table} VALUES ({', '.join('?' * len(columns))})"
        self._path = path
        with self._explained():
            path.parent.mkdir(parents=True, exist_ok=True)
            # The default rollback journal, since WAL needs shared memory that NFS cannot give.
            self._db = sqlite3.connect(path, wait, isolation_level=None)
        self._db.text_factory = bytes

    def close(self) -> None:
        self._db.close()

    def get(self, keys: Iterable[bytes]) -> dict[bytes, tuple[Any, ...]]:
        """The other columns of those keys that are stored. Text comes back as bytes."""
        with self._explained(), self._db as db:
            db.execute("BEGIN")  # one lock for all the queries
            if not db.execute("SELECT 1 FROM sqlite_master").fetchall():
                return {}  # the first writer has not committed yet
            return {key: row for key in keys for row in db.execute(self._select, (key,))}

    def put(self, rows: Iterable[tuple[Any, ...]]) -> None:
        """All of them or none, even if the process is killed."""
        with self._explained(), self._db as db:
            db.execute("PRAGMA page_size = 16384")  # 4 KiB pages hold one vector each
            db.execute("BEGIN IMMEDIATE")
            db.execute(self._create)
            db.executemany(self._insert, rows)
            db.execute("COMMIT")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
            raise StoreError(self._path, error) from error


class Cache:
    """What one model made and can make again, for threads and processes to share.

    Trouble with the disk never raises: it warns once, and the keys count as not cached.
    """

    def __init__(self, kind: str, model: str, columns: tuple[str, str] = ("key", "value")) -> None:
        self.path = default_folder().absolute() / f"{kind}-v1" / f"{digest(model)}.sqlite"
        self._kind, self._columns = kind, (*columns, "checksum")
        self._wait, self._warned = _LOCK_SECONDS, False

    def get(self, keys: Iterable[str]) -> dict[str, bytes]:
        """The values of those keys that are cached, in the order asked."""
        if not os.path.exists(self.path):
            return {}
        try:
            with self._open() as store:
                rows = store.get(key.encode() for key in keys)
        except StoreError:
            return {}
        found = {}
        for key, (value, checksum) in rows.items():
            if isinstance(value, bytes) and checksum == self._checksum(key, value):
                found[key.decode()] = value
            else:
                self._warn(f"The cache {self.path} is damaged, so some of it will be made again.")
        return found

    def put(self, values: Mapping[str, bytes]) -> None:
        rows = [(k.encode(), v, self._checksum(k.encode(), v)) for k, v in values.items()]
        try:
            with self._open() as store:
                store.put(rows)
        except StoreError as error:
            if error.damaged:  # and now gone
                with suppress(StoreError), self._open() as store:
                    store.put(rows)

    @contextmanager
    def _open(self) -> Iterator[Store]:
        with _CONNECTED:
            try:
                with closing(Store(self.path, self._kind, self._columns, self._wait)) as store:
                    yield store
            except StoreError as error:
                self._report(error)
                raise

    def _checksum(self, key: bytes, value: bytes) -> int:
        """Tie a value to its key and model: SQLite itself does not notice changed bytes."""
        return zlib.crc32(self.path.stem.encode() + key + value)

    def _report(self, error: StoreError) -> None:
        """Warn, and clear the way for later calls."""
        if error.locked:
            self._wait = 0  # a stuck lock should cost one wait, not one per call
        if error.damaged:
            with suppress(OSError):
                self.path.unlink(missing_ok=True)
                self._warn(f"The cache {self.path} was damaged and will be rebuilt.")
        self._warn(
            f"{self._kind.capitalize()} cannot be cached in {self.path} ({error.__cause__}): set "
            "UNGHOST_CACHE_DIR to a writable folder on a local disk."
        )

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(message, UnghostWarning, stacklevel=2)
