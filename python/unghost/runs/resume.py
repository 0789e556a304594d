"""What is left to do in a folder, cut into the shards that an unbroken run would have made."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from unghost._utils.errors import UnghostError
from unghost._utils.loops import batched
from unghost._utils.storage import Storage
from unghost.data.sources import Item, Source, decode, readers
from unghost.runs import manifest, shards
from unghost.runs.folder import is_run

_IMAGES_TO_RECOGNISE_A_MOVE = 8
# Only names that a run writes: the folder may hold the user's files too.
_LEFTOVER = re.compile(r"(.*/)?\.[0-9a-f]{32}\.partial|.*/part-\d{6,}\.npy")


class Task(NamedTuple):
    number: int
    items: Sequence[Item]


def earlier_run(storage: Storage) -> manifest.Manifest | None:
    """A run that finished no shard has nothing to lose, so other settings may replace it."""
    tables = [name for name in storage.names() if name.endswith(".parquet")]
    if is_run(storage):
        stored = manifest.read(storage)
        return stored if tables else None
    if tables or any(map(storage.names, shards.ARRAY_FOLDERS)):
        raise UnghostError(
            f"{storage} holds other data, and no {manifest.FILE}: choose another --out."
        )
    return None


class Remainder:
    def __init__(self, storage: Storage, source: Source, earlier_root: str) -> None:
        self._finished = set(shards.finished(storage))
        listed = {item.id: item for item in source.items}
        done: set[str] = set()
        bad: set[str] = set()
        witnesses = []
        for number in sorted(self._finished):
            ledger = shards.read_ledger(storage, number)
            bad.update(each.item for each in ledger.skipped)
            done.update(entry.id for entry in ledger.entries)
            again = [(listed[entry.id], entry) for entry in ledger.entries if entry.id in listed]
            _require_same_questions(storage, again)
            witnesses += again[:_IMAGES_TO_RECOGNISE_A_MOVE]
        if done and source.root != earlier_root and not _are_the_same(source.root, witnesses):
            raise UnghostError(
                f"{storage} holds a run of other images, in {earlier_root}: give those, or choose "
                "another --out."
            )
        self.listed = len(listed) + len((done | bad) - listed.keys())
        self.done = len(done)
        tried = [item for item in source.items if item.id in bad and item.id not in done]
        done |= bad - {item.id for item in readable(source.root, tried)}
        self.items = [item for item in source.items if item.id not in done]

    def tasks(self, shard_size: int) -> Iterator[Task]:
        """Ray finishes shards out of order. The gaps that a kill leaves are filled first."""
        free = (number for number in count() if number not in self._finished)
        return map(Task, free, batched(self.items, shard_size))


def asked(item: Item) -> str:
    if not item.prompts and item.labels is None:
        return ""
    said = [item.prompts, item.labels and sorted(item.labels)]
    if item.checked is not None or item.unknown:
        said += [item.checked, item.unknown]
    return shards.checksum(json.dumps(said).encode())


def readable(root: str, items: Sequence[Item]) -> Iterator[Item]:
    for item, read in zip(items, readers(root, items), strict=True):
        try:
            decode(read(), item.id)
        except UnghostError:
            continue
        yield item


def sweep(storage: Storage) -> None:
    """Delete what a killed writer left of a shard that it had not finished."""
    folders, finished = shards.ARRAY_FOLDERS, shards.finished(storage)
    kept = {shards.array_name(folder, number) for folder in folders for number in finished}
    maps = [f"{folder}/{name}" for folder in folders for name in storage.names(folder)]
    for name in [*storage.names(), *maps]:
        if name not in kept and _LEFTOVER.fullmatch(name):
            storage.remove(name)


def _require_same_questions(
    storage: Storage, again: Iterable[tuple[Item, shards.ImageEntry]]
) -> None:
    for item, entry in again:
        if asked(item) != entry.asked:
            raise UnghostError(
                f"{storage} has rows for {item.id!r} with other prompts or labels, and rows are "
                "never rewritten: list it as before, or choose another --out."
            )


def _are_the_same(root: str, witnesses: Sequence[tuple[Item, shards.ImageEntry]]) -> bool:
    """Tell a dataset that has moved from another whose files have the same names."""
    some = witnesses[:: max(1, len(witnesses) // _IMAGES_TO_RECOGNISE_A_MOVE)]
    reads = readers(root, [item for item, _ in some])
    checks = zip(some, reads, strict=True)
    return bool(some) and all(shards.checksum(read()) == e.checksum for (_, e), read in checks)
