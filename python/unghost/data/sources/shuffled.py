"""Reading images in any order. What cannot be entered midway is copied out on first use.

That is a compressed tar, and a row group of a Parquet file.
"""

import os
import shutil
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import IO

from unghost._utils.errors import UnghostError
from unghost.data.files import joined
from unghost.data.sources.items import Item, is_compressed, readers
from unghost.data.sources.parquet import group_starts, is_parquet, open_parquet

_SHARE_OF_FREE_SPACE = 0.5
_Span = tuple[int, int]
_Part = tuple[str, _Span | None]  # a file, and in Parquet a row group and a column
_Copies = dict[_Span | None, _Span | UnghostError]


class Shuffled:
    def __init__(
        self, root: str, members: Callable[[str], Sequence[Item]], *, at_once: bool = True
    ) -> None:
        """`members` gives those of a tar that may be asked for.

        Unless `at_once`, a part is copied out for its second image: the first may be the only one.
        """
        self._root, self._members, self._at_once = root, members, at_once
        self._lock = threading.Lock()
        self._entered: set[_Part] = set()
        self._copies: dict[_Part, _Copies] = {}
        self._groups: dict[str, tuple[list[int], list[int]]] = {}  # their first rows, and sizes

    def read(self, item: Item) -> bytes:
        """In any thread."""
        if item.span and (is_parquet(item.file) or is_compressed(joined(self._root, item.file))):
            with self._lock:
                part = self._part(item.file, item.span)
                if (self._at_once or part in self._entered) and part not in self._copies:
                    self._copies[part] = self._copy_out(part)
                self._entered.add(part)
                copy = self._copies.get(part, {}).get(item.span)
                if isinstance(copy, UnghostError):
                    raise copy
                if copy is not None:
                    self._scratch.seek(copy[0])
                    return self._scratch.read(copy[1])
        return next(readers(self._root, [item]))()

    def _part(self, file: str, span: _Span) -> _Part:
        if not is_parquet(file):
            return file, None
        if file not in self._groups:
            with open_parquet(joined(self._root, file)) as opened:
                groups = map(opened.metadata.row_group, range(opened.num_row_groups))
                self._groups[file] = group_starts(opened), [g.total_byte_size for g in groups]
        return file, (bisect_right(self._groups[file][0], span[0]) - 1, span[1])

    def _contents(self, part: _Part) -> tuple[list[Item], int]:
        """Its items in their order, and the most bytes that they take."""
        file, cells = part
        if cells is None:
            members = {each.span: each for each in self._members(file) if each.span}
            return [members[span] for span in sorted(members)], sum(size for _, size in members)
        (group, column), (starts, sizes) = cells, self._groups[file]
        if group == len(sizes):  # the file has lost rows, as reading one will say
            return [], 0
        rows = range(starts[group], starts[group + 1])
        return [Item(file, file, (row, column)) for row in rows], sizes[group]

    def _copy_out(self, part: _Part) -> _Copies:
        """Each item's place in the scratch file. Without room, none: reading is only slower."""
        items, size = self._contents(part)
        if size > shutil.disk_usage(tempfile.gettempdir()).free * _SHARE_OF_FREE_SPACE:
            return {}
        copies: _Copies = {}
        for item, read in zip(items, readers(self._root, items), strict=True):
            try:
                copies[item.span] = self._scratch.seek(0, os.SEEK_END), self._scratch.write(read())
            except UnghostError as error:
                copies[item.span] = error
        return copies

    @cached_property
    def _scratch(self) -> IO[bytes]:
        scratch = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as self
        weakref.finalize(self, scratch.close)
        return scratch
