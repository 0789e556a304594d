"""The encoded bytes of image files and of the members of tars. Nothing is extracted."""

import bz2
import gzip
import lzma
import os
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import IO, Any, NoReturn, Self

from unghost._utils.errors import UnghostError
from unghost._utils.storage import is_url
from unghost.data.datasets.base import Skipped
from unghost.data.files import describe, on_disk, open_file, unreadable
from unghost.data.sources.base import Item, escaped, tidy

MAX_IMAGE_BYTES = 512 * 2**20

Reader = Callable[[], bytes]
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_DAMAGE = (tarfile.TarError, OSError, EOFError, ValueError, zlib.error, lzma.LZMAError)
_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ\0": lzma}


def readers(root: str, items: Iterable[Item]) -> Iterator[Reader]:
    """Yield, for each item, a function that returns its bytes or raises `UnghostError`.

    One thread iterates; any thread may call the functions, at any later time. They do the reading,
    except from a compressed tar, which the iteration reads: keep its items in the listed order.
    """
    for (file, is_file), group in groupby(items, lambda item: (item.file, item.span is None)):
        if is_file:
            yield from (partial(_read_file, root, file) for _ in group)
        else:
            yield from _member_readers(os.path.join(root, file), group)


def _read_file(root: str, file: str) -> bytes:
    path = file if is_url(file) else on_disk(root, file)
    try:
        with open_file(path, regular=True) as stream:
            _check_size(os.fstat(stream.fileno()).st_size, path)
            return stream.read()
    except OSError as error:
        raise unreadable(error, path) from error


def _member_readers(path: str, items: Iterable[Item]) -> Iterator[Reader]:
    if is_compressed(path):
        with _open_tar(path) as (stream, _):
            yield from _in_one_pass(stream, items)
    else:
        yield from (partial(_read_plain_member, path, item) for item in items)


def is_compressed(tar: str) -> bool:
    try:
        with _open_tar(tar) as (_, compressed):
            return compressed
    except (UnghostError, *_DAMAGE):
        return False  # each reader meets the error again, and reports it


def _in_one_pass(stream: IO[bytes], items: Iterable[Item]) -> Iterator[Reader]:
    damage = None
    for item in items:
        # Nothing after damage can be decompressed.
        if damage is None:
            try:
                yield partial(bytes, _read_member(stream, item))
                continue
            except UnghostError as error:
                yield partial(_fail, str(error))
                continue
            except _DAMAGE as error:
                damage = str(error)
        yield partial(_fail, _damaged(item, damage))


def _read_plain_member(path: str, item: Item) -> bytes:
    with open_file(path, regular=True) as stream:
        try:
            return _read_member(stream, item)
        except (OSError, EOFError) as error:
            raise UnghostError(_damaged(item, str(error))) from error


def _read_member(stream: IO[bytes], item: Item) -> bytes:
    assert item.span is not None
    offset, size = item.span
    _check_size(size, item.id)
    stream.seek(offset)
    data = stream.read(size)
    if len(data) != size:
        raise EOFError("it ends too soon")
    return data


def _check_size(size: int, name: str) -> None:
    if size > MAX_IMAGE_BYTES:
        raise UnghostError(
            f"{describe(name)} is over the limit of {MAX_IMAGE_BYTES >> 20} MiB for an image file; "
            "downscale or compress it."
        )


def _damaged(item: Item, cause: str) -> str:
    return f"{describe(item.id)} is in a truncated or damaged tar ({cause}); copy the tar again."


def _fail(message: str) -> NoReturn:
    raise UnghostError(message)


def is_tar(name: str) -> bool:
    return name.lower().endswith(_TAR_SUFFIXES)


@contextmanager
def _open_tar(path: str) -> Iterator[tuple[IO[bytes], bool]]:
    """Yield a tar's plain bytes, and whether they are being decompressed."""
    with open_file(path, regular=True) as stream:
        start = stream.read(tarfile.BLOCKSIZE)
        stream.seek(0)
        # By content: shards that are gzipped are often still called .tar.
        module = next((m for mark, m in _COMPRESSIONS.items() if start.startswith(mark)), None)
        if module is None or start[257:262] == b"ustar":
            yield stream, False
        else:
            with module.open(stream) as plain:
                yield plain, True


def list_tar(
    root: str, file: str, is_image: Callable[[str], bool], skipped: list[Skipped]
) -> list[Item]:
    """The images in the order they are stored, up to any damage. `is_image` is given their ids."""
    items: dict[str, Item] = {}
    try:
        for member in _members(os.path.join(root, file)):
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


def _members(path: str) -> Iterator[tarfile.TarInfo]:
    with (
        _open_tar(path) as (stream, _),
        tarfile.TarFile(fileobj=stream, tarinfo=_StrictMember, encoding="utf-8") as archive,
    ):
        yield from archive
        # Reading to the end also makes gzip compare its checksum.
        while rest := stream.read(2**20):
            if rest.strip(b"\0"):
                raise tarfile.ReadError("more data follows its end")
