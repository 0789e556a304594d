"""Listing the images in a tar shard, and opening one for reading. Nothing is extracted."""

import bz2
import gzip
import lzma
import os
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, Self

from unghost._utils.errors import UnghostError
from unghost.data.datasets.base import Skipped
from unghost.data.files import open_file
from unghost.data.sources.base import Item, escaped, tidy

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
DAMAGE = (tarfile.TarError, OSError, EOFError, ValueError, zlib.error, lzma.LZMAError)
_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ\0": lzma}


def is_tar(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


@contextmanager
def open_tar(path: str) -> Iterator[tuple[IO[bytes], bool]]:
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
    except DAMAGE as error:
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
        open_tar(path) as (stream, _),
        tarfile.TarFile(fileobj=stream, tarinfo=_StrictMember, encoding="utf-8") as archive,
    ):
        yield from archive
        # Reading to the end also makes gzip compare its checksum.
        while rest := stream.read(2**20):
            if rest.strip(b"\0"):
                raise tarfile.ReadError("more data follows its end")
