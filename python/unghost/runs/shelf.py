"""The shards of a folder. Nothing is read from them without being checked."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
import pyarrow as pa

from unghost._utils.errors import UnghostError
from unghost._utils.storage import Storage
from unghost.data.datasets import Skipped
from unghost.runs import shards
from unghost.runs.manifest import Manifest, is_audit
from unghost.runs.shards import LABEL_MAPS_FOLDER, MAPS_FOLDER, Footer, Ledger

_HALF_ROUNDING = 1e-3


class DamageError(UnghostError):
    """`name` is a shard's file that is missing, or is not as it was written."""

    name: str


class MapRow(NamedTuple):
    """The columns that say where a map is, and what it is like."""

    map: int
    map_scale: float
    peak: float
    mean: float

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> Self:
        return cls(*(row[name] for name in cls._fields))


class Account(NamedTuple):
    """What the ledgers say, of the shards that count."""

    numbers: list[int]
    shard_of: dict[str, int]
    skipped: list[Skipped]  # and not mended since
    rows: int
    damage: DamageError | None


class Shelf:
    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        self._storage, self._segment = storage, manifest.get("segment", False)
        audit, version = is_audit(manifest), manifest["format_version"]
        self.schema = shards.AUDIT_SCHEMA if audit else shards.SCHEMAS[version]
        self._present = frozenset(shards.finished(storage))
        self.numbers = sorted(self._present.union(manifest["shards"]))
        self._first_seen: dict[int, str] = {}

    def ledgers(self) -> Iterator[tuple[int, Ledger | DamageError]]:
        """The last shard first, since it may replace one before it. Such a one is left out."""
        replaced = set()
        for number in reversed(self.numbers):
            if number not in replaced:
                try:
                    ledger = self.ledger(number)
                except DamageError as damage:
                    yield number, damage
                else:
                    replaced.add(ledger.replaces)
                    yield number, ledger

    def account(self) -> Account:
        shard_of: dict[str, int] = {}
        skipped: dict[int, list[Skipped]] = {}
        rows, images, damage = 0, 0, None
        for number, ledger in self.ledgers():
            if isinstance(ledger, DamageError):
                damage = ledger
                continue
            shard_of.update((entry.id, number) for entry in ledger.entries)
            skipped[number] = ledger.skipped
            rows, images = rows + ledger.rows, images + len(ledger.entries)
        if images > len(shard_of):
            raise UnghostError(
                f"{self._storage} is half way through renaming its images: wait for the run, or "
                "repeat its command."
            )
        numbers = sorted(skipped)
        bad = {e.item: e for n in numbers for e in skipped[n] if e.item not in shard_of}
        return Account(numbers, shard_of, list(bad.values()), rows, damage)

    def ledger(self, number: int) -> Ledger:
        with self._open(shards.rows_name(number)) as stream:
            return self._footer(number, stream).ledger

    def rows_file(self, number: int) -> bytes:
        with self._open(shards.rows_name(number)) as stream:
            content = stream.read()
            footer = self._footer(number, io.BytesIO(content))
            if footer.ledger.arrays:
                shards.require_sealed(content, footer)
            else:
                ids = shards.parse_rows(content, self.schema, None)["image"].unique()
                _require(ids.to_pylist() == [entry.id for entry in footer.ledger.entries])
            return content

    def rows(self, number: int, columns: Sequence[str] | None = None) -> pa.Table:
        return shards.parse_rows(self.rows_file(number), self.schema, columns)

    def folders(self, ledger: Ledger) -> list[str]:
        """Those in which the shard has a file."""
        return [MAPS_FOLDER, *[LABEL_MAPS_FOLDER] * bool(self._segment and ledger.entries)]

    def array(self, number: int, folder: str) -> np.ndarray:
        """All of a shard's maps, or label maps."""
        ledger = self.ledger(number)
        rows = None if ledger.arrays else self.rows(number, MapRow._fields).drop_null()
        with self._open(shards.array_name(folder, number)) as stream:
            array = shards.parse_array(content := stream.read())
            if rows is None:
                _require(shards.checksum(content) == ledger.arrays[folder].checksum)
            elif folder == MAPS_FOLDER:
                _require(
                    len(array) == len(rows) and _fit(array, *map(np.asarray, rows.columns[1:]))
                )
            return array

    def map(self, number: int, row: MapRow) -> np.ndarray:
        return self._one(number, MAPS_FOLDER, row.map, row)

    def padded_map(self, number: int, index: int) -> np.ndarray:
        """An audit's, as large as the largest in its shard."""
        return self._one(number, MAPS_FOLDER, index, None)

    def label_map(self, number: int, place: int) -> np.ndarray:
        return self._one(number, LABEL_MAPS_FOLDER, place, None)

    def _one(self, number: int, folder: str, index: int, row: MapRow | None) -> np.ndarray:
        with self._open(name := shards.array_name(folder, number)) as stream:
            found, crc = shards.read_map(stream, index)
        # After the map, so that a shard that was made again meanwhile is noticed.
        with self._open(shards.rows_name(number)) as stream:
            footer = self._footer(number, stream)
            if footer.ledger.arrays:
                is_whole = crc == shards.read_crc(stream, footer, folder, index)
            else:
                is_whole = row is None or _fit(found[None], *row[1:])
        if not is_whole:
            self.rows_file(number)  # or is it the CRC that is damaged?
            raise self._damage(name, "damaged: copy it again, or delete it and")
        return found

    def _footer(self, number: int, stream: BinaryIO) -> Footer:
        footer = shards.read_footer(stream)
        _require(footer.ledger.shard in (number, None))
        if self._first_seen.setdefault(number, footer.checksum) != footer.checksum:
            raise self._changed(shards.rows_name(number))
        return footer

    @contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        try:
            with self._storage.open(name) as stream:
                yield stream
        except UnghostError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
            if self._present.difference(shards.finished(self._storage)):
                raise self._changed(name) from error
            raise self._damage(name, "missing: copy it again, or") from error
        except ValueError as error:
            raise self._damage(name, "damaged: copy it again, or delete it and") from error

    def _damage(self, name: str, state: str) -> DamageError:
        damage = DamageError(f"{self._storage}/{name} is {state} repeat the run's command.")
        damage.name = name
        return damage

    def _changed(self, name: str) -> UnghostError:
        return UnghostError(
            f"{self._storage}/{name} has changed since the run was opened: open it again."
        )


def _require(is_whole: bool) -> None:
    if not is_whole:
        raise ValueError("it does not fit the rest of the shard")


def _fit(maps: np.ndarray, *measures: np.ndarray | float) -> bool:
    """A shard without checksums still has each map's scale, peak and mean."""
    if not len(maps):
        return True
    scale, peak, mean = measures
    found = [maps.max((1, 2)) * np.float64(scale), maps.mean((1, 2), float) * scale]
    return bool((abs(np.reshape([peak, mean], (2, -1)) - found) <= _HALF_ROUNDING * scale).all())
