"""Input at a URL, with as much of a `Path` as the readers of datasets use."""

import io
import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any, BinaryIO

from unghost._utils.errors import UnghostError
from unghost._utils.storage import Storage, is_url

_PASSWORD = re.compile(r"(?<=://)[^/:@]*:(?!\d+(?:/|$))[^@]*@")
_PLACE_OPTIONS = ("endpoint_override", "region", "scheme")  # pyarrow's, which hold no secret
_PARTS = re.compile(r"(.*?://(?:[^/:@]*:(?!\d+(?:/|$))[^@]*@)?[^/?]*?)(/.*?)?(\?.*|::.*)?", re.S)
_WEB = re.compile(r"(\w+::)*https?:", re.IGNORECASE)
# A store sets these from the content or at each upload. Times are too coarse, or can be restored.
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id")
_BUFFER_BYTES = 2**20
_storage = lru_cache(16)(Storage)


class Virtual(os.PathLike[str], ABC):
    """A file that the system cannot open. As a path it is only a name for messages."""

    @abstractmethod
    def open(self) -> BinaryIO:
        """For reading, with seeks."""


def public(name: str) -> str:
    """A URL without its credentials, to be shown or stored. A path stays as it is."""
    if not is_url(name):
        return name
    place, _, query = _PASSWORD.sub("", name).partition("?")
    kept = [each for each in query.split("&") if each.partition("=")[0] in _PLACE_OPTIONS]
    return f"{place}?{'&'.join(kept)}" if kept else place


def is_store(name: str) -> bool:
    """Tell whether input is read at this URL. A web server has no folders to list."""
    return is_url(name) and not _WEB.match(name)


@dataclass(frozen=True, order=True, repr=False)
class Remote(Virtual):
    store: str  # the scheme, any credentials, and the bucket or host
    key: PurePosixPath  # absolute
    options: str = ""  # pyarrow's query, or the rest of fsspec's chain

    @classmethod
    def at(cls, url: str) -> "Remote":
        if not (parts := _PARTS.fullmatch(url)):
            raise UnghostError("A URL needs its two slashes: pass it as a string, not as a Path.")
        return cls(parts[1], PurePosixPath("/" + (parts[2] or "").lstrip("/")), parts[3] or "")

    @property
    def url(self) -> str:
        """With any credentials."""
        return self.store + str(self.key).rstrip("/") + self.options

    def __fspath__(self) -> str:
        return public(self.url)

    __str__ = __repr__ = __fspath__

    def as_posix(self) -> str:
        return public(self.store) + str(self.key).rstrip("/")

    def __truediv__(self, name: str) -> "Remote":
        return replace(self, key=PurePosixPath(posixpath.normpath(self.key / name)))

    @property
    def parent(self) -> "Remote":
        return replace(self, key=self.key.parent)

    @property
    def name(self) -> str:
        return self.key.name or public(self.store).rpartition("/")[2]

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    def exists(self) -> bool:
        return bool(self._facts())

    def is_file(self) -> bool:
        return self._facts().get("type") == "file"

    def is_dir(self) -> bool:
        return self._facts().get("type") == "directory"

    def size(self) -> int:
        if (facts := self._facts()).get("type") != "file":
            problem = "is a folder" if facts else "does not exist"
            raise UnghostError(f"'{self}' {problem}; check the URL.")
        return int(facts["size"])

    def version(self) -> str | None:
        """What differs after every change of the file, if the store has such a thing."""
        from fsspec.implementations.arrow import ArrowFSWrapper

        with self._asking() as (filesystem, path):
            if isinstance(filesystem, ArrowFSWrapper):
                with filesystem.fs.open_input_file(path) as stream:
                    facts = stream.metadata()
            else:
                facts = filesystem.info(path)
        return next((repr(facts[key]) for key in _VERSION_KEYS if facts.get(key)), None)

    def iterdir(self) -> list["Remote"]:
        with self._asking() as (filesystem, path):
            listed = filesystem.ls(path, detail=False) if self.is_dir() else []
        # A store may list a folder's own marker.
        names = {each.strip("/") for each in listed} - {path.strip("/")}
        return sorted(self / posixpath.basename(name) for name in names)

    def glob(self, pattern: str) -> list["Remote"]:
        found = [self]
        for part in filter(None, pattern.split("/")):
            if "*" in part:
                found = [p for each in found for p in each.iterdir() if fnmatchcase(p.name, part)]
            else:
                found = [each / part for each in found if (each / part).exists()]
        return found

    def files(self) -> list[str]:
        """Those at any depth, from one listing, in the order of a folder's and none hidden."""
        with self._asking() as (filesystem, path):
            found = filesystem.find(path)
        start = len(path.strip("/"))
        names = (each.lstrip("/")[start:].lstrip("/").split("/") for each in found)
        return ["/".join(n) for n in sorted(names) if all(p and p[0] != "." for p in n)]

    def read(self, start: int, end: int) -> bytes:
        from fsspec.implementations.arrow import ArrowFSWrapper

        if start >= end:
            return b""
        with self._asking() as (filesystem, path):
            if isinstance(filesystem, ArrowFSWrapper):  # whose cat_file cannot start at 0
                with filesystem.fs.open_input_file(path) as stream:
                    return bytes(stream.read_at(end - start, start))
            return bytes(filesystem.cat_file(path, start=start, end=end))

    def open(self) -> BinaryIO:
        return io.BufferedReader(_Ranges(self), _BUFFER_BYTES)

    def _facts(self) -> dict[str, Any]:
        with self._asking() as (filesystem, path):
            try:
                return dict(filesystem.info(path))
            except (FileNotFoundError, NotADirectoryError):
                return {}

    @contextmanager
    def _asking(self) -> Iterator[tuple[Any, str]]:
        storage = _storage(self.store + self.options)
        try:
            yield storage.filesystem, storage.path(str(self.key)[1:]).rstrip("/") or "/"
        except (OSError, NotImplementedError) as error:
            reason = " ".join(_PASSWORD.sub("", str(error) or type(error).__name__).split())
            raise UnghostError(
                f"'{self}' cannot be read ({reason}); check the URL and your access to it."
            ) from error


class _Ranges(io.RawIOBase):
    """A position of its own: some drivers give every reader of a file the same stream."""

    def __init__(self, file: Remote) -> None:
        self._file, self._size, self._position = file, file.size(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, count: int) -> bytes:
        data = self._file.read(self._position, min(self._size, self._position + count))
        self._position += len(data)
        return data
