"""The results of the slow stages, kept so that a killed job resumes."""

import json
import os
import tempfile
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import xxhash

from unghost._utils.cache import Store, default_folder
from unghost._utils.errors import UnghostError, UnghostWarning
from unghost._utils.storage import Storage, is_url, make_folder
from unghost.models.identity import Identity

FILE = "work-v1.sqlite"
_COLUMNS = ("key", "facts", "data")
_CHECKSUM = b"+crc"  # after a result's key


def key(*causes: object) -> bytes:
    """A result is filed under all that decides it, so changed settings never find a stale one."""
    return xxhash.xxh3_128_digest(json.dumps(causes).encode())


class Work:
    """Later stages read what earlier ones stored, so trouble with the disk is an error."""

    def __init__(self, store: Store) -> None:
        self._store = store
        store.put([])  # to fail before the work, not after its first batch

    def __contains__(self, key: bytes) -> bool:
        """A damaged result is not here, so that it is made again."""
        try:
            self[key]
        except KeyError:
            return False
        except _DamagedError as error:
            warnings.warn(f"{error.what}, so some is made again.", UnghostWarning, stacklevel=2)
            return False
        return True

    def __getitem__(self, key: bytes) -> tuple[Any, bytes]:
        rows = self._store.get([key, key + _CHECKSUM])
        facts, data = rows[key]
        try:
            stored = rows.get(key + _CHECKSUM)  # 0.1.0 stored none
            if stored is None or stored[0] == _checksum(key, facts, data).encode():
                return json.loads(facts), data
        except (TypeError, ValueError) as error:
            raise _DamagedError from error
        raise _DamagedError

    def put(self, results: Iterable[tuple[bytes, object, bytes]]) -> None:
        """All of them or none. SQLite does not notice changed bytes, so each has a checksum."""
        rows: list[tuple[bytes, object, bytes]] = []
        for key, facts, data in results:
            text = json.dumps(facts)
            rows += [(key, text, data), (key + _CHECKSUM, _checksum(key, text.encode(), data), b"")]
        self._store.put(rows)


def author(work: Work, identity: Identity) -> str:
    """What a model's answers are filed under: its identity as this work first saw it.

    A probe's last digits differ between machines, so an identity cannot be a key itself.
    """
    listing, fingerprint = key("models", identity.fingerprint), identity.fingerprint
    known = work[listing][0] if listing in work else []
    same = (each for each in known if not Identity.read(fingerprint, each).difference(identity))
    if (record := next(same, None)) is None:
        record = identity.record()
        work.put([(listing, [*known, record], b"")])
    return key(fingerprint, record).hex()


class _DamagedError(UnghostError):
    what = f"The finished work in {FILE} is damaged"

    def __init__(self, *_: object) -> None:
        super().__init__(f"{self.what}: run again, and that part is made again.")


def _checksum(key: bytes, facts: bytes, data: bytes) -> str:
    return str(zlib.crc32(key + facts + data))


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
