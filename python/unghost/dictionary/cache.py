"""Text embeddings kept on disk: one SQLite file per model, shared between processes."""

import hashlib
import os
import sqlite3
import threading
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import platformdirs
import torch

from unghost._utils.errors import UnghostWarning

FORMAT_VERSION = 1

_LOCK_TIMEOUT_S = 20.0
_TEXTS_PER_QUERY = 500  # under every SQLite's limit on parameters
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS embeddings
    (text BLOB NOT NULL UNIQUE, vector BLOB NOT NULL, checksum INTEGER NOT NULL)
"""
# SQLITE_ERROR, on statements that are fixed, means that the file has another schema.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)

# A child that inherits an open connection inherits SQLite's record of locks that it does not
# hold. So a connection lasts one call, and a fork waits for that call to end.
_CONNECTED = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_CONNECTED.acquire,
        after_in_parent=_CONNECTED.release,
        after_in_child=_CONNECTED.release,
    )


class _DamagedError(Exception):
    """A row does not match its checksum."""


def default_folder() -> Path:
    """Return $UNGHOST_CACHE_DIR, or else the platform's cache folder for this user."""
    chosen = os.environ.get("UNGHOST_CACHE_DIR")
    return Path(os.path.expanduser(chosen or platformdirs.user_cache_dir("unghost", False)))


class EmbeddingCache:
    """The embeddings of texts under one model, which `fingerprint` identifies.

    Trouble with the disk never raises: it warns once, and the texts count as not cached.
    """

    def __init__(self, fingerprint: str, folder: Path | None = None) -> None:
        digest = hashlib.sha256(_encode(fingerprint)).hexdigest()[:32]
        root = default_folder() if folder is None else Path(folder)
        self.path = root.absolute() / f"embeddings-v{FORMAT_VERSION}" / f"{digest}.sqlite"
        self._seed = zlib.crc32(digest.encode())
        self._timeout = _LOCK_TIMEOUT_S
        self._warned = False

    def get(self, texts: Sequence[str]) -> dict[str, torch.Tensor]:
        """Return the float32 CPU vectors of those texts that are cached, in the order asked."""
        keys = {_encode(text): text for text in texts}
        blobs: dict[bytes, bytes] = {}
        if keys and os.path.exists(self.path):
            with self._surviving_failure(), self._connect() as connection:
                blobs = self._select(connection, list(keys))
        return {
            text: torch.from_numpy(np.frombuffer(blobs[key], "<f4").astype(np.float32))
            for key, text in keys.items()
            if key in blobs
        }

    def put(self, embeddings: Mapping[str, torch.Tensor]) -> None:
        """Store vectors, all or none. One with NaN or infinity is left out, so it cannot stick."""
        rows = []
        for text, vector in embeddings.items():
            if vector.ndim != 1:
                raise ValueError(f"Expected a vector for {text!r}, got shape {tuple(vector.shape)}")
            values = vector.detach().cpu().float().numpy().astype("<f4", copy=False)
            if np.isfinite(values).all():
                key, blob = _encode(text), values.tobytes()
                rows.append((key, blob, self._checksum(key, blob)))
        if not rows:
            return
        with self._surviving_failure():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._insert(rows)
            except (sqlite3.Error, UnicodeDecodeError) as error:
                if not _is_damage(error):
                    raise
                self._report(error)
                self._insert(rows)

    def _select(self, connection: sqlite3.Connection, keys: list[bytes]) -> dict[bytes, bytes]:
        connection.execute("BEGIN")  # one lock for all the queries
        if connection.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
            return {}  # the first writer has not committed yet
        blobs = {}
        for start in range(0, len(keys), _TEXTS_PER_QUERY):
            chunk = keys[start : start + _TEXTS_PER_QUERY]
            marks = ",".join("?" * len(chunk))
            query = f"SELECT text, vector, checksum FROM embeddings WHERE text IN ({marks})"
            for key, blob, checksum in connection.execute(query, chunk):
                intact = isinstance(key, bytes) and isinstance(blob, bytes)
                if not intact or checksum != self._checksum(key, blob):
                    raise _DamagedError("a vector fails its checksum")
                blobs[key] = blob
        return blobs

    def _insert(self, rows: list[tuple[bytes, bytes, int]]) -> None:
        with self._connect() as connection:
            connection.execute("PRAGMA page_size = 16384")  # 4 KiB pages hold one vector each
            connection.execute("BEGIN IMMEDIATE")
            connection.execute(_SCHEMA)
            connection.executemany("INSERT OR REPLACE INTO embeddings VALUES (?, ?, ?)", rows)
            connection.execute("COMMIT")

    def _checksum(self, key: bytes, blob: bytes) -> int:
        """Tie a vector to its text and model: SQLite itself does not notice changed bytes."""
        return zlib.crc32(blob, zlib.crc32(key, self._seed))

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        # The default rollback journal, since WAL needs shared memory that NFS cannot give.
        with (
            _CONNECTED,
            closing(sqlite3.connect(self.path, self._timeout, isolation_level=None)) as connection,
        ):
            connection.text_factory = bytes
            yield connection

    @contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeDecodeError, _DamagedError) as error:
            self._report(error)

    def _report(self, error: Exception) -> None:
        """Warn, and clear the way for later calls."""
        message = (
            f"The embedding cache {self.path} cannot be used ({error}), so texts are encoded "
            "afresh; set UNGHOST_CACHE_DIR to a writable folder on a local disk."
        )
        if _is_damage(error):
            with suppress(OSError), _CONNECTED:
                self.path.unlink(missing_ok=True)
                message = f"The embedding cache {self.path} was damaged and will be rebuilt."
        elif _code(error) == sqlite3.SQLITE_BUSY:
            self._timeout = 0.0  # a stuck lock should cost one wait, not one per call
        if not self._warned:
            self._warned = True
            warnings.warn(message, UnghostWarning, stacklevel=2)


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _code(error: Exception) -> int:
    """Return SQLite's primary result code, or 0 for an error that is not SQLite's."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_damage(error: Exception) -> bool:
    # SQLite's message quotes a damaged schema, which Python may then fail to decode.
    return isinstance(error, _DamagedError | UnicodeDecodeError) or _code(error) in _DAMAGE
