"""Checksums that are remembered for as long as their files are untouched. Losing them costs time.

A stamp stands for a file's place and state. It is always taken before the bytes are read, so a
change at any later moment shows.
"""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xxhash

from unghost._utils.errors import UnghostError
from unghost._utils.loops import batched, progress
from unghost._utils.storage import Storage, is_url
from unghost.data.files import on_disk
from unghost.data.remote import Remote
from unghost.data.sources import Item, readers
from unghost.runs import shards

FILE = "_stamps.bin"
Stamp = int | None  # `None` vouches for nothing
# A second change within one tick of the file system's clock would leave the times as they are.
_TICK_NS, _COARSE_TICK_NS = 50 * 10**6, 2 * 10**9
_SEAL_BYTES = 8
_MANY_IMAGES = 1000
_REQUESTS_AT_ONCE = 16


class Stamps:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        content = storage.read(FILE) if storage.exists(FILE) else b""
        pairs, seal = content[:-_SEAL_BYTES], content[-_SEAL_BYTES:]
        numbers = np.frombuffer(pairs if seal == xxhash.xxh3_64_digest(pairs) else b"", "<u8")
        self._earlier = dict(zip(numbers[::2].tolist(), numbers[1::2].tolist(), strict=True))
        self._known: dict[int, int] = {}

    def recall(self, stamp: Stamp) -> str | None:
        if stamp is None or (number := self._known.get(stamp, self._earlier.get(stamp))) is None:
            return None
        self._known[stamp] = number
        return f"{number:016x}"

    def remember(self, stamp: Stamp, checksum: str) -> None:
        if stamp is not None:
            self._known[stamp] = int(checksum, 16)

    def checksums(self, root: str, items: Sequence[Item]) -> dict[str, str]:
        """By id, for those that can be read. Keep the items in their listed order."""
        found, unknown = {}, {}
        for item, stamp in zip(items, of_images(root, items), strict=True):
            if (checksum := self.recall(stamp)) is None:
                unknown[item] = stamp
            else:
                found[item.id] = checksum
        with progress("Checksums", len(unknown), show=len(unknown) > _MANY_IMAGES) as advance:
            for (item, stamp), read in zip(unknown.items(), readers(root, unknown), strict=True):
                advance(1)
                try:
                    found[item.id] = shards.checksum(read())
                except UnghostError:
                    continue
                self.remember(stamp, found[item.id])
        return found

    def check(self, name: str, read: Callable[[], object], checksum: str | None = None) -> None:
        """Call `read`, which raises for a damaged file of the run, unless it has passed before.

        `checksum` is the one that it should have, if another file says so.
        """
        stamp, checksum = self._of_stored(name), checksum or shards.checksum(b"")
        if self.recall(stamp) != checksum:
            read()
            self.remember(stamp, checksum)

    def save(self) -> None:
        """Only those that were used, so that the file follows the dataset."""
        if self._known != self._earlier:
            pairs = np.array(list(self._known.items()), "<u8").tobytes()
            self._storage.write(FILE, pairs + xxhash.xxh3_64_digest(pairs))
            self._earlier = dict(self._known)

    def _of_stored(self, name: str) -> Stamp:
        if self._storage.folder is not None:
            return _stamp(_state(self._storage.path(name)))
        try:
            facts = self._storage.filesystem.info(self._storage.path(name))
        except OSError:  # reading it says why
            return None
        # An object's time is the server's, which no upload can set.
        mark = facts.get("ETag") or facts.get("etag") or facts.get("mtime")
        return _stamp(mark and f"{self._storage}/{name} {facts['size']} {mark}")


def of_images(root: str, items: Sequence[Item]) -> list[Stamp]:
    def state(file: str) -> str | None:
        try:
            path = on_disk(root, file)
            if not isinstance(path, Remote):
                return _state(path)
            return (version := path.version()) and f"{path} {version}"
        except UnghostError:  # reading it says why
            return None

    found = []
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        for some in batched(items, _MANY_IMAGES):
            files = dict.fromkeys(item.file for item in some)  # once for a tar or a table
            each = pool.map(state, files) if is_url(root) else map(state, files)
            states = dict(zip(files, each, strict=True))
            found += [_stamp(states[item.file], item.span) for item in some]
    return found


def _state(path: str) -> str | None:
    """`cp -p` and rsync restore the size and the mtime, but nothing restores the ctime."""
    now = time.time_ns()
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    changed = status.st_ctime_ns
    tick = _TICK_NS if changed % 10**7 else _COARSE_TICK_NS
    if os.name != "posix" or now - changed < tick:  # Windows has no ctime
        return None
    return f"{path} {status.st_ino} {status.st_size} {status.st_mtime_ns} {changed}"


def _stamp(state: str | None, span: tuple[int, int] | None = None) -> Stamp:
    if not state:
        return None
    return xxhash.xxh3_64_intdigest(f"{state} {span}".encode(errors="surrogatepass"))
