"""Folders of results, here or at a URL. A crash or a full disk never leaves half a file."""

import csv
import io
import json
import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import xxhash

from unghost._utils.errors import UnghostError

Location = str | os.PathLike[str]


def local_path(path: Location) -> Path:
    if is_url(path):  # or `s3://bucket` would become a folder called `s3:`
        raise UnghostError("This is written on this machine only: give a path, not a URL.")
    return Path(os.path.expanduser(path))


def make_folder(folder: Location) -> Path:
    path = local_path(folder)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UnghostError(
            f"Cannot make the folder {path} ({error.strerror}): choose another."
        ) from error
    return path


@contextmanager
def folder_on_trial(folder: Path) -> Iterator[None]:
    """Make a folder and try writing in it. If the block fails, what was made and is empty goes."""
    made = [each for each in (folder, *folder.parents) if not os.path.lexists(each)]
    try:
        try:
            with tempfile.TemporaryFile(dir=make_folder(folder), buffering=0) as probe:
                probe.write(b"\0")  # a full disk still takes an empty file
        except OSError as error:
            raise cannot_write_in(folder, error) from error
        yield
    except BaseException:
        with suppress(OSError):
            for each in made:
                each.rmdir()
        raise


def cannot_write_in(folder: object, error: OSError) -> UnghostError:
    return UnghostError(
        f"Cannot write in {folder} ({error.strerror}): make room or choose another place."
    )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnghostError(
            f"Cannot write {path} ({error.strerror}): make room or choose another place."
        ) from error


def link_new(source: Path, path: Path) -> bool:
    """Give a file a second name, unless that is taken. Of two who try at once, one succeeds."""
    try:
        try:
            os.link(source, path)
        except OSError:  # FAT and many mounted stores have no links
            path.touch(exist_ok=False)
            try:
                shutil.copyfile(source, path)
            except BaseException:
                path.unlink()
                raise
    except FileExistsError:
        return False
    return True


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path, which takes `path`'s place once the block has succeeded."""
    path = local_path(path)
    partial = make_folder(path.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        with writing(path):
            yield partial
            # Or a power cut could leave the new name on an empty file.
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            partial.replace(path)
    finally:
        if partial.exists():
            partial.unlink()


def write_json(path: str | os.PathLike[str], content: object) -> None:
    write_atomically(path, json_bytes(content))


def json_bytes(content: object, ascii_only: bool = False) -> bytes:
    text = json.dumps(content, indent=2, ensure_ascii=ascii_only, allow_nan=False) + "\n"
    # File names that are not UTF-8 reach us as lone surrogates, which JSON can only escape.
    return text.encode(errors="backslashreplace")


def write_csv(
    path: str | os.PathLike[str],
    rows: Iterable[Mapping[str, object]],
    *,
    header: Iterable[str] = (),
    for_excel: bool = False,
) -> None:
    """Stream rows that share their keys. Text that a spreadsheet would run gets a leading '.

    A `header` is written even if there are no rows. Excel takes UTF-8 only after a byte order mark.
    """
    encoding = "utf-8-sig" if for_excel else "utf-8"
    with (
        replacing(path) as partial,
        partial.open("w", newline="", encoding=encoding, errors="backslashreplace") as stream,
    ):
        if header:
            csv.writer(stream).writerow(header)
        _write_rows(stream, rows, with_header=not header)


def csv_bytes(rows: Iterable[Mapping[str, object]]) -> bytes:
    _write_rows(stream := io.StringIO(), rows)
    return stream.getvalue().encode(errors="backslashreplace")


def _write_rows(
    stream: TextIO, rows: Iterable[Mapping[str, object]], with_header: bool = True
) -> None:
    writer = csv.writer(stream)
    for number, row in enumerate(rows):
        if number == 0 and with_header:
            writer.writerow(row)
        writer.writerow(map(_inert, row.values()))


def _inert(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell


# With fsspec's chains ("zip::s3://"), and with one slash, since pathlib collapses the two.
_URL = re.compile(r"(\w+::)*[a-z][a-z0-9+]+://|(https?|ftp|s3|gs):/", re.IGNORECASE)
_PYARROW_SCHEMES = ("s3:", "gs:", "gcs:", "abfs:", "abfss:", "hdfs:")
_SECRETS = re.compile(r"(?<=://).*@|\?.*")


def is_url(location: Location) -> bool:
    return _URL.match(os.fspath(location)) is not None


class Storage:
    """Files are named by relative paths with `/`. `str(storage)` holds no credentials."""

    def __init__(self, location: Location) -> None:
        from fsspec.implementations.local import LocalFileSystem

        self.location = os.fspath(location)
        self._shown = _SECRETS.sub("", self.location) if is_url(location) else self.location
        self.filesystem, root = (
            self._connect()
            if is_url(location)
            else (LocalFileSystem(), os.path.abspath(os.path.expanduser(location)))
        )
        self.root = root.rstrip("/") or "/"
        self.folder = Path(self.root) if isinstance(self.filesystem, LocalFileSystem) else None

    def __str__(self) -> str:
        return self._shown

    def path(self, name: str) -> str:
        return posixpath.join(self.root, name)

    def exists(self, name: str) -> bool:
        with self._explained("read", name):
            if self.folder is not None:
                return os.path.lexists(self.folder / name)
            return bool(self.filesystem.exists(self.path(name)))

    def is_file(self, name: str) -> bool:
        """A link is none."""
        with self._explained("read", name):
            is_link = self.folder is not None and (self.folder / name).is_symlink()
            return not is_link and bool(self.filesystem.isfile(self.path(name)))

    def names(self, within: str = "") -> list[str]:
        """What is directly in the folder, or in one of its subfolders."""
        with self._explained("read", within):
            try:
                listed = self.filesystem.ls(self.path(within).rstrip("/") or "/", detail=False)
            except FileNotFoundError:
                return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in listed)

    @contextmanager
    def open(self, name: str) -> Iterator[Any]:
        """For reading, with seeks."""
        with self._explained("read", name), self.filesystem.open(self.path(name), "rb") as stream:
            yield stream

    def read(self, name: str) -> bytes:
        with self.open(name) as stream:
            return bytes(stream.read())

    def checksum(self, name: str) -> str:
        digest = xxhash.xxh3_64()
        with self.open(name) as stream:
            while block := stream.read(2**22):
                digest.update(block)
        return digest.hexdigest()

    def read_record(self, name: str, format: str, version: int, what: str) -> dict[str, Any]:
        """A JSON file of ours, in this format and at most this version. `what` names it."""
        return self.read_any_record(name, {format: version}, what)

    def read_any_record(self, name: str, versions: dict[str, int], what: str) -> dict[str, Any]:
        """In any of several formats. `versions` has the latest of each."""
        try:
            content = json.loads(self.read(name))
        except (json.JSONDecodeError, UnicodeDecodeError):
            content = None
        if not isinstance(content, dict) or content.get("format") not in list(versions):
            raise UnghostError(f"{self}/{name} is not {what}: restore it from a copy.")
        if (found := content.get("format_version")) not in range(
            1, versions[content["format"]] + 1
        ):
            raise UnghostError(f"{self} has format version {found}: upgrade unghost to read it.")
        return content

    def write(self, name: str, content: bytes) -> None:
        """The file appears whole or not at all."""
        if self.folder is not None:
            write_atomically(self.folder / name, content)
        else:
            self._upload(name, io.BytesIO(content))

    def add(self, name: str, file: Path) -> bool:
        """Copy a local file in, unless the name is taken."""
        if self.folder is not None:
            make_folder((path := self.folder / name).parent)
            with writing(path):
                return link_new(file, path)
        if self.exists(name):
            return False
        with file.open("rb") as content:
            self._upload(name, content)
        return True

    def _upload(self, name: str, content: BinaryIO) -> None:
        parent = posixpath.dirname(self.path(name))
        partial = posixpath.join(parent, f".{uuid.uuid4().hex}.partial")
        with self._explained("write", name):
            try:
                self.filesystem.makedirs(parent, exist_ok=True)
                with self.filesystem.open(partial, "wb") as stream:
                    shutil.copyfileobj(content, stream, 2**22)
                self.filesystem.mv(partial, self.path(name))
            except BaseException:
                with suppress(OSError):
                    self.filesystem.rm_file(partial)
                raise

    def remove(self, name: str) -> None:
        with self._explained("delete", name), suppress(FileNotFoundError):
            self.filesystem.rm_file(self.path(name))

    def _connect(self) -> tuple[Any, str]:
        """fsspec if it has a driver installed for the URL, and otherwise pyarrow's own."""
        import fsspec
        import pyarrow.fs
        from fsspec.implementations.arrow import ArrowFSWrapper

        if "://" not in self.location:
            raise UnghostError("A URL needs its two slashes: pass it as a string, not as a Path.")
        try:
            if "?" not in self.location:  # options in a query are pyarrow's notation
                try:
                    # No cache: another process may add files at any time.
                    return fsspec.core.url_to_fs(self.location, use_listings_cache=False)
                except (ImportError, ValueError):
                    if not self.location.startswith(_PYARROW_SCHEMES):
                        raise
            filesystem, root = pyarrow.fs.FileSystem.from_uri(self.location)
        except (ImportError, OSError, ValueError) as error:
            raise UnghostError(
                f"Cannot open {self} ({self._reason(error)}): check the URL, and that fsspec's "
                "driver for it is installed."
            ) from None
        return ArrowFSWrapper(filesystem, skip_instance_cache=True), root

    @contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, NotImplementedError) as error:
            raise UnghostError(
                f"Cannot {verb} {posixpath.join(str(self), name)} ({self._reason(error)}): check "
                "the place, its free space and your access to it."
            ) from error

    def _reason(self, error: Exception) -> str:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        return " ".join(reason.replace(self.location, str(self)).split())
