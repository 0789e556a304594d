"""What a source lists, and the bytes of each item, from a file, a tar or a table."""

import bz2
import gzip
import io
import lzma
import os
import re
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import PurePosixPath
from typing import IO, Any, NoReturn, Self

from unghost._utils.errors import UnghostError
from unghost._utils.storage import is_url
from unghost.data.datasets.base import Skipped
from unghost.data.files import Place, describe, joined, on_disk, open_file, reading
from unghost.data.remote import Remote
from unghost.data.sources.parquet import Cursor, is_parquet, open_parquet

MAX_IMAGE_BYTES = 512 * 2**20

Reader = Callable[[], bytes]
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_DAMAGE = (tarfile.TarError, OSError, EOFError, ValueError, zlib.error, lzma.LZMAError)
_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ\0": lzma}
# A backslash that would read as an escape is escaped too, so that two names never share an id.
_UNWRITABLE = re.compile(r"[\ud800-\udfff]|\\(?=[xu])")


@dataclass(frozen=True, slots=True)
class Item:
    """One image, not yet read."""

    id: str
    """Unique, valid UTF-8, and the same when images are added or the dataset is moved."""
    file: str
    """Relative to `Source.root`, or absolute. As `os.fsdecode` gives it, so not always UTF-8."""
    span: tuple[int, int] | None = None
    """The offset and size of its bytes in a tar, after decompression, or in an Arrow file.

    In a Parquet file, its row and the number of its column.
    """
    prompts: tuple[str, ...] = ()
    """This image's own, from a manifest."""
    labels: tuple[str, ...] | None = None
    """What is known to be in it. None if it is unlabelled."""
    checked: tuple[str, ...] | None = None
    """The only classes that are known to be absent. None if every class was looked for."""
    unknown: tuple[str, ...] = ()
    """Classes that may be in it, though they are not among its labels."""
    statements: tuple[tuple[str | None, str | None], ...] = ()
    """Its own questions and answers, if `TextColumns` name any. None stands for no column."""


@dataclass(frozen=True)
class Source:
    root: str
    """An absolute folder, or a URL with any credentials."""
    items: list[Item]
    """In a stable order."""
    classes: tuple[str, ...]
    """COCO's categories, or the distinct labels."""
    skipped: list[Skipped]
    """Problems found while listing."""
    in_rows: bool = False
    """Whether the images are a table's rows, whose ids may say no more than their order."""


@dataclass(frozen=True)
class Held:
    """A reader that has its bytes already, and so works on any machine."""

    content: bytes

    def __call__(self) -> bytes:
        return self.content


def escaped(name: str) -> str:
    r"""Return a name as valid UTF-8, with ``\xNN`` for each byte that is not."""
    return name if name.isascii() and "\\" not in name else _UNWRITABLE.sub(_escape, name)


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code & 0xFF:02x}" if code < 0x80 or 0xDC80 <= code <= 0xDCFF else f"\\u{code:x}"


def tidy(path: str) -> str:
    """Drop ``./`` and doubled slashes. ``..`` stays: after a link, it does not cancel a folder."""
    is_tidy = "./" not in path and "//" not in path and not path.endswith(("/", "/."))
    return path if is_tidy else str(PurePosixPath(path))  # which is slow for a million paths


def distinct_labels(items: list[Item]) -> tuple[str, ...]:
    return tuple(sorted({label for item in items for label in item.labels or ()}))


def readers(root: str, items: Iterable[Item]) -> Iterator[Reader]:
    """Yield, for each item, a function that returns its bytes or raises `UnghostError`.

    One thread iterates; any thread may call the functions, at any later time. They do the reading,
    except from Parquet and from a tar that is compressed or at a URL, which the iteration reads:
    keep their items in the listed order.
    """
    for (file, is_file), group in groupby(items, lambda item: (item.file, item.span is None)):
        if is_file:
            yield from (partial(_read_file, root, file) for _ in group)
        elif is_parquet(file):
            yield from _from_parquet(joined(root, file), group)
        elif isinstance(path := joined(root, file), Remote) or is_compressed(path):
            yield from _in_one_pass(path, group)
        else:
            yield from (partial(_read_plain_member, path, item) for item in group)


def _read_file(root: str, file: str) -> bytes:
    if isinstance(path := on_disk(root, file), Remote):
        _check_size(size := path.size(), path)
        return path.read(0, size)
    if is_url(path):
        raise UnghostError(
            f"{describe(path)} is a URL outside the input's own store; pass its bucket as "
            "image_root (--images), or download it."
        )
    with reading(path), open_file(path, regular=True) as stream:
        _check_size(os.fstat(stream.fileno()).st_size, path)
        return stream.read()


def held(read: Reader) -> Reader:
    """Read now. A failure is kept for whoever calls."""
    try:
        return Held(read())
    except UnghostError as error:
        return partial(_fail, str(error))


def _from_parquet(path: Place, items: Iterable[Item]) -> Iterator[Reader]:
    with ExitStack() as stack:
        try:
            cursor = Cursor(stack.enter_context(open_parquet(path)), path)
        except UnghostError as error:
            failure = partial(_fail, str(error))
            yield from (failure for _ in items)
            return
        yield from (held(partial(cursor.read, *item.span)) for item in items if item.span)


def is_compressed(tar: Place) -> bool:
    try:
        with _open_tar(tar) as stream:
            return not isinstance(stream, io.BufferedReader)
    except (UnghostError, *_DAMAGE):
        return False  # each reader meets the error again, and reports it


def _in_one_pass(path: Place, items: Iterable[Item]) -> Iterator[Reader]:
    with ExitStack() as stack:
        try:
            stream = stack.enter_context(_open_tar(path))
        except UnghostError as error:
            failure = partial(_fail, str(error))
            yield from (failure for _ in items)
            return
        for item in items:
            try:
                yield Held(_read_member(stream, item))
            except UnghostError as error:
                yield partial(_fail, str(error))
                if error.__cause__:  # nothing after damage can be decompressed
                    stream.close()


def _read_plain_member(path: Place, item: Item) -> bytes:
    with open_file(path, regular=True) as stream:
        return _read_member(stream, item)


def _read_member(stream: IO[bytes], item: Item) -> bytes:
    assert item.span is not None
    offset, size = item.span
    _check_size(size, item.id)
    try:
        if stream.closed:
            raise EOFError("the damage comes before it")
        stream.seek(offset)
        if len(data := stream.read(size)) != size:
            raise EOFError("it ends too soon")
    except _DAMAGE as error:
        raise UnghostError(
            f"{describe(item.id)} is in a truncated or damaged tar ({error}); copy the tar again."
        ) from error
    return data


def _check_size(size: int, name: Place) -> None:
    if size > MAX_IMAGE_BYTES:
        raise UnghostError(
            f"{describe(name)} is over the limit of {MAX_IMAGE_BYTES >> 20} MiB for an image file; "
            "downscale or compress it."
        )


def _fail(message: str) -> NoReturn:
    raise UnghostError(message)


def is_tar(name: str) -> bool:
    return name.lower().endswith(_TAR_SUFFIXES)


@contextmanager
def _open_tar(path: Place) -> Iterator[IO[bytes]]:
    """Yield a tar's plain bytes."""
    with open_file(path, regular=True) as stream:
        start = stream.read(tarfile.BLOCKSIZE)
        stream.seek(0)
        # By content: shards that are gzipped are often still called .tar.
        module = next((m for mark, m in _COMPRESSIONS.items() if start.startswith(mark)), None)
        if module is None or start[257:262] == b"ustar":
            yield stream
        else:
            with module.open(stream) as plain:
                yield plain


def list_tar(
    root: str, file: str, is_image: Callable[[str], bool], skipped: list[Skipped]
) -> list[Item]:
    """The images in the order they are stored, up to any damage. `is_image` is given their ids."""
    items: dict[str, Item] = {}
    try:
        for member in _members(joined(root, file)):
            name = tidy(member.name).lstrip("/")
            hidden = any(part.startswith(".") and part != ".." for part in name.split("/"))
            if member.isdir() or hidden or not is_image(f"{file}/{name}"):
                continue
            id = escaped(f"{file}/{name}")
            if not member.isreg() or member.issparse():
                reason = "it is a link or a special file; pack the image itself"
                skipped.append(Skipped(id, reason))
                continue
            if items.pop(id, None):
                skipped.append(Skipped(id, "a later member of the same name replaces it"))
            items[id] = Item(id, file, (member.offset_data, member.size))
    except UnghostError as error:
        skipped.append(Skipped(escaped(file), str(error)))
    except _DAMAGE as error:
        reason = f"it is truncated, damaged or no tar file ({error}); copy it again"
        skipped.append(Skipped(escaped(file), f"{reason} (images listed: {len(items)})"))
    return list(items.values())


class _StrictMember(tarfile.TarInfo):
    """tarfile takes a missing or broken header for the end of the archive, and says nothing."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from None


def _members(path: Place) -> Iterator[tarfile.TarInfo]:
    with (
        _open_tar(path) as stream,
        tarfile.TarFile(fileobj=stream, tarinfo=_StrictMember, encoding="utf-8") as archive,
    ):
        yield from archive
        # Reading to the end also makes gzip compare its checksum.
        while rest := stream.read(2**20):
            if rest.strip(b"\0"):
                raise tarfile.ReadError("more data follows its end")
