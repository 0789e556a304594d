"""Fetching the encoded bytes of listed images."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import IO, NoReturn

from unghost._utils.errors import UnghostError
from unghost._utils.storage import is_url
from unghost.data.files import describe, on_disk, open_file, unreadable
from unghost.data.sources.base import Item
from unghost.data.sources.tars import DAMAGE, open_tar

MAX_IMAGE_BYTES = 512 * 2**20

Reader = Callable[[], bytes]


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
        with open_tar(path) as (stream, _):
            yield from _in_one_pass(stream, items)
    else:
        yield from (partial(_read_plain_member, path, item) for item in items)


def is_compressed(tar: str) -> bool:
    try:
        with open_tar(tar) as (_, compressed):
            return compressed
    except (UnghostError, *DAMAGE):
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
            except DAMAGE as error:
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
