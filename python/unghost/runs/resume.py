"""Bringing a folder into line with the input as it is now, and what is then left to measure.

Any step may be the last before a kill. A shard whose images only have other ids or labels gets a
new Parquet file for the same maps. One that loses images is written again under a number that was
never used, and names the shard that it replaces. So a row never points at another's map.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import pyarrow as pa

from unghost._utils.claims import remove_report
from unghost._utils.errors import UnghostError, UnghostWarning
from unghost._utils.loops import progress
from unghost._utils.storage import Storage
from unghost.data.sources import Item, Skipped, Source
from unghost.runs import manifest, shards
from unghost.runs.files import REPORT_FILE, SKIPPED_FILE, require_own_rows, sweep
from unghost.runs.matching import Matches, unreadable
from unghost.runs.questions import Asking, rows_per_image
from unghost.runs.shards import Ledger
from unghost.runs.shelf import DamageError, Shelf
from unghost.runs.stamps import Stamps

_MOST_NAMED, _MANY_SHARDS = 10, 50


class Remainder:
    """Making one writes nothing."""

    def __init__(
        self,
        storage: Storage,
        stored: manifest.Manifest,
        source: Source,
        questions: Asking,
        stamps: Stamps,
    ) -> None:
        self._storage, self._questions, self._stamps = storage, questions, stamps
        self._shelf, self._first_free = Shelf(storage, stored), stored["first_free"]
        self._ledgers: dict[int, Ledger] = {}
        self._damaged: dict[int, str] = {}
        self._take_stock(set(stored["shards"]))
        # Rows whose maps are damaged still show whether this is the same dataset.
        matches = Matches(self._ledgers, stored["root"], source, questions, stamps)
        self._losses = matches.losses
        self._finished = sum(len(ledger.entries) for ledger in self._ledgers.values())
        self._ledgers = {n: each for n, each in self._ledgers.items() if n not in self._damaged}

        self._heirs: dict[int, dict[int, Item]] = {number: {} for number in self._ledgers}
        self.checksums: dict[str, str] = {}
        """Of the images that are done, by id."""
        for item in source.items:
            if (work := matches.work.get(item.id)) and work.shard in self._heirs:
                self._heirs[work.shard][work.place] = item
                self.checksums[item.id] = work.entry.checksum
        todo = [item for item in source.items if item.id not in self.checksums]
        tried = {each.item for ledger in self._ledgers.values() for each in ledger.skipped}
        bad = unreadable(source.root, [item for item in todo if item.id in tried])
        self.items = [item for item in todo if item.id not in bad]
        listed = {item.id for item in source.items}
        revised = {number: self._revised(number, listed, bad) for number in sorted(self._ledgers)}
        self._changes = {number: each for number, each in revised.items() if each}

    def require_no_loss(self) -> None:
        if self._losses:
            causes = (f"{why}: {len(ids):,}, first {ids[0]!r}" for why, ids in self._losses.items())
            raise UnghostError(
                f"{self._storage} has {self._finished:,} finished images, and the input does not "
                f"fit {sum(map(len, self._losses.values())):,} of them ({'; '.join(causes)}): "
                "choose another --out, give them as before, or add --prune to drop their rows."
            )

    def reconcile(self, current: manifest.Manifest, check_lock: Callable[[], None]) -> None:
        """Write the manifest, and leave only shards that a fresh run could have made."""
        self._warn_of_damage()
        for number in sorted(set(self._shelf.numbers) - self._ledgers.keys()):
            check_lock()
            self._storage.remove(shards.rows_name(number))
        check_lock()
        sweep(self._storage)
        self._storage.remove(SKIPPED_FILE)  # until the run ends
        retiring = {number for number in self._changes if not self._keeps_its_maps(number)}
        if self._changes:
            remove_report(self._storage, REPORT_FILE)
            self._first_free = max(self._first_free, self._shelf.numbers[-1] + 1)
        staying = sorted(self._ledgers.keys() - retiring)
        manifest.write(self._storage, current | {"shards": staying, "first_free": self._first_free})
        self._free = (n for n in count(self._first_free) if n not in self._ledgers)

        title = f"Updating shards ({len(self.checksums):,} of {self._finished:,} images stay)"
        with progress(title, len(self._changes), show=bool(self._changes)) as advance:
            for number, ledger in self._changes.items():
                (self._retire if number in retiring else self._relabel)(number, ledger, check_lock)
                advance(1)

    def free_numbers(self) -> Iterator[int]:
        """After `reconcile`. Ray finishes shards out of order, so a kill leaves gaps to fill."""
        return self._free

    def _take_stock(self, recorded: set[int]) -> None:
        total = len(self._shelf.numbers)
        with progress("Checking shards", total, show=total > _MANY_SHARDS) as advance:
            for number, ledger in self._shelf.ledgers():
                try:
                    if isinstance(ledger, DamageError):
                        raise ledger
                    self._check(number, ledger)
                except DamageError as damage:
                    if damage.name == shards.rows_name(number):
                        require_own_rows(
                            self._storage, number, number in recorded, self._shelf.schema
                        )
                    self._damaged[number] = damage.name
                advance(1)

    def _check(self, number: int, ledger: Ledger) -> None:
        shelf, check = self._shelf, self._stamps.check
        if not ledger.arrays:
            ledger = self._questions.recover(ledger, shelf.rows(number))
        self._ledgers[number] = ledger
        check(shards.rows_name(number), partial(shelf.rows_file, number))
        for folder in shelf.folders(ledger):
            checksum = ledger.arrays[folder].checksum if ledger.arrays else None
            check(shards.array_name(folder, number), partial(shelf.array, number, folder), checksum)

    def _revised(self, number: int, listed: set[str], bad: Mapping[str, str]) -> Ledger | None:
        """The ledger as it should be, if it must change."""
        ledger = self._ledgers[number]
        entries = [
            self._questions.entry(i, self.checksums[i.id])
            for _, i in sorted(self._heirs[number].items())
        ]
        # That an image was skipped no longer counts once it has rows, so that may stay.
        if entries == ledger.entries and all(
            each.item in listed and bad.get(each.item, each.reason) == each.reason
            for each in ledger.skipped
        ):
            return None
        skipped = [Skipped(e.item, bad[e.item]) for e in ledger.skipped if e.item in bad]
        return replace(ledger, entries=entries, skipped=skipped)

    def _keeps_its_maps(self, number: int) -> bool:
        old, new = self._ledgers[number], self._changes[number]
        return bool(old.arrays) and len(old.entries) == len(new.entries) > 0

    def _relabel(self, number: int, ledger: Ledger, check_lock: Callable[[], None]) -> None:
        content = self._shelf.rows_file(number)
        rows = shards.parse_rows(content, self._shelf.schema, None)
        table = pa.table(self._columns(number, rows), self._shelf.schema)
        check_lock()
        self._storage.write(
            shards.rows_name(number), shards.with_other_rows(content, ledger, table)
        )

    def _retire(self, number: int, ledger: Ledger, check_lock: Callable[[], None]) -> None:
        if ledger.entries or ledger.skipped:
            shards.commit(self._storage, self._successor(number, ledger), check_lock)
        check_lock()
        self._storage.remove(shards.rows_name(number))
        for folder in shards.ARRAY_FOLDERS:
            self._storage.remove(shards.array_name(folder, number))

    def _successor(self, old: int, ledger: Ledger) -> shards.Shard:
        number, shelf = next(self._free), self._shelf
        ledger = replace(ledger, rows=0, replaces=old)
        if not ledger.entries:
            return shards.pack(number, ledger, {}, [], [], shelf.schema)
        columns = self._columns(old, shelf.rows(old))
        kept = np.asarray(columns["map"].is_valid())
        maps = [shelf.array(old, shards.MAPS_FOLDER)[np.asarray(columns["map"].drop_null())]]
        label_maps = [
            shelf.array(old, folder)[sorted(self._heirs[old])]
            for folder in shelf.folders(ledger)[1:]
        ]
        columns |= shards.places(number, kept)
        ledger = replace(ledger, rows=len(kept))
        return shards.pack(number, ledger, columns, maps, label_maps, shelf.schema)

    def _columns(self, number: int, rows: pa.Table) -> dict[str, pa.Array]:
        """The rows of the images that stay, with the ids and labels that those have now."""
        places, items = zip(*sorted(self._heirs[number].items()), strict=True)
        counts = rows_per_image(self._ledgers[number], rows)
        rows = rows.filter(np.isin(np.arange(len(counts)), places).repeat(counts))
        owner = np.arange(len(items)).repeat(counts[list(places)])
        return {name: rows[name].combine_chunks() for name in rows.column_names} | {
            "image": pa.array([item.id for item in items], pa.string()).take(owner),
            **self._questions.label_columns(items),
        }

    def _warn_of_damage(self) -> None:
        if names := [self._damaged[number] for number in sorted(self._damaged)]:
            more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
            warnings.warn(
                f"Missing or damaged in {self._storage}: {', '.join(names[:_MOST_NAMED])}{more}. "
                "Their images are measured again.",
                UnghostWarning,
                stacklevel=5,
            )
