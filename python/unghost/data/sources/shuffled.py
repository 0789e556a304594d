"""Reading images in any order. A compressed tar cannot be entered midway, so it is copied out."""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import IO

from unghost._utils.errors import UnghostError
from unghost.data.sources.items import Item, is_compressed, readers

_SHARE_OF_FREE_SPACE = 0.5


class Shuffled:
    def __init__(
        self, root: str, members: Callable[[str], Sequence[Item]], *, at_once: bool = True
    ) -> None:
        """`members` gives those of a tar that may be asked for.

        Unless `at_once`, a tar is copied out for its second image: the first may be the only one.
        """
        self._root, self._members, self._at_once = root, members, at_once
        self._lock = threading.Lock()
        self._entered: set[str] = set()
        self._copies: dict[str, dict[tuple[int, int] | None, int | UnghostError]] = {}

    def read(self, item: Item) -> bytes:
        """In any thread."""
        if item.span and is_compressed(os.path.join(self._root, item.file)):
            with self._lock:
                if (self._at_once or item.file in self._entered) and item.file not in self._copies:
                    self._copies[item.file] = self._copy_out(item.file)
                self._entered.add(item.file)
                copy = self._copies.get(item.file, {}).get(item.span)
                if isinstance(copy, UnghostError):
                    raise copy
                if copy is not None:
                    self._scratch.seek(copy)
                    return self._scratch.read(item.span[1])
        return next(readers(self._root, [item]))()

    def _copy_out(self, tar: str) -> dict[tuple[int, int] | None, int | UnghostError]:
        """Each member's offset in the scratch file. Without room, none: reading is only slower."""
        members = {each.span: each for each in self._members(tar) if each.span}
        room = shutil.disk_usage(tempfile.gettempdir()).free * _SHARE_OF_FREE_SPACE
        spans = sorted(members) if sum(size for _, size in members) <= room else []
        copies: dict[tuple[int, int] | None, int | UnghostError] = {}
        for span, read in zip(spans, readers(self._root, [members[s] for s in spans]), strict=True):
            try:
                copies[span] = self._scratch.seek(0, os.SEEK_END)
                self._scratch.write(read())
            except UnghostError as error:
                copies[span] = error
        return copies

    @cached_property
    def _scratch(self) -> IO[bytes]:
        scratch = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as self
        weakref.finalize(self, scratch.close)
        return scratch
