"""Reading a run's folder. It needs neither the model nor torch."""

import os
from collections.abc import Iterator
from copy import deepcopy
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from unghost._utils.errors import UnghostError
from unghost._utils.storage import Location, Storage
from unghost.data.datasets import Skipped
from unghost.data.sources import Item, decode, readers
from unghost.runs import manifest, shards

_SHARDS_KEPT_OPEN = 4
_SEEN_IN_VERSION_1 = 0.5


class LabelMap(NamedTuple):
    labels: np.ndarray
    """Int64 [h, w]: an index into `prompts`, or -1 for none of them."""
    prompts: list[str]
    """Those of the image's rows, in their order."""


def is_run(storage: Storage) -> bool:
    return storage.exists(manifest.FILE)


def load_run(folder: Location, *, image_root: Location | None = None) -> "Run":
    """Open the shards of a run that are finished now. The run may still be going.

    Args:
        folder: A path, or a URL that fsspec or pyarrow reads.
        image_root: Where the images are, if they have moved. Only `Run.image` reads them.
    """
    return Run(Storage(folder), image_root)


class Run:
    """The results of `unghost run`. Open one with `load_run`."""

    def __init__(self, storage: Storage, image_root: Location | None = None) -> None:
        self._storage, self._manifest = storage, manifest.read(storage)
        self._numbers = shards.finished(storage)
        self._root = os.path.expanduser(image_root or self._manifest["root"])
        remember = lru_cache(_SHARDS_KEPT_OPEN)
        self._ledger = remember(partial(shards.read_ledger, storage))
        self._map_index = remember(partial(shards.read_map_index, storage))

    @property
    def manifest(self) -> dict[str, Any]:
        """The format version, the model and its revision, the prompts and every setting."""
        return deepcopy(self._manifest)

    @cached_property
    def dataset(self) -> "pa.dataset.Dataset":
        """The rows, one for each image and prompt, read only when scanned."""
        import pyarrow.dataset

        files = [self._storage.path(shards.rows_name(number)) for number in self._numbers]
        filesystem = self._storage.filesystem if self._storage.folder is None else None
        schema = shards.SCHEMAS[self._manifest["format_version"]]
        return pyarrow.dataset.dataset(files, schema, "parquet", filesystem)

    @cached_property
    def table(self) -> pa.Table:
        """All rows, in memory."""
        columns = {name: pc.field(name) for name in shards.SCHEMA.names}
        if self._manifest["format_version"] == 1:
            columns["seen"] = pc.field("presence") >= _SEEN_IN_VERSION_1
            columns["rival"] = pc.scalar(pa.scalar(None, pa.string()))
        try:
            return self.dataset.to_table(columns)
        except pa.ArrowInvalid:
            list(self._ledgers())  # names the damaged file, and the remedy
            raise

    @property
    def skipped(self) -> list[Skipped]:
        """What got no rows, each with `.item` and `.reason`."""
        unlisted = [Skipped(**each) for each in self._manifest["unlisted"]]
        return unlisted + self._account[1]

    @property
    def summary(self) -> dict[str, int]:
        """Counts of images, rows, skipped, shards, and of the images that are still remaining."""
        shard_of, bad, rows = self._account
        return {
            "images": len(shard_of),
            "rows": rows,
            "skipped": len(self.skipped),
            "shards": len(self._numbers),
            "remaining": max(0, self._manifest["listed"] - len(shard_of) - len(bad)),
        }

    def map(self, image: str, prompt: str) -> np.ndarray:
        """Float32 [h, w] at the model's resolution, covering the whole image. No other is read."""
        number = self._shard_of(image)
        index = self._map_index(number)
        found = pc.and_(pc.equal(index["image"], image), pc.equal(index["prompt"], prompt))
        if not (rows := index.filter(found).to_pylist()):
            raise UnghostError(f"{image!r} has no row for {prompt!r}: see the column `prompt`.")
        if rows[0]["map"] is None:
            raise UnghostError(
                f"The map of {prompt!r} on {image!r} is not among the "
                f"{self._manifest['keep_maps']} kept for each image: draw it with `explain`."
            )
        stored = shards.read_map(self._storage, number, rows[0]["map"])
        return stored.astype(np.float32) * np.float32(rows[0]["map_scale"])

    def label_map(self, image: str) -> LabelMap:
        """Which prompt has each cell, at the model's resolution. The run needs `segment=True`."""
        if not self._manifest["segment"]:
            raise UnghostError(
                "The run stored no label maps: repeat it with --segment, in another --out."
            )
        number = self._shard_of(image)
        index = self._map_index(number)
        prompts = index["prompt"].filter(pc.equal(index["image"], image)).to_pylist()
        place = [entry.id for entry in self._ledger(number).entries].index(image)
        labels = shards.read_map(self._storage, number, place, shards.LABEL_MAPS_FOLDER)
        return LabelMap(labels.astype(np.int64), prompts)

    def image(self, image: str) -> Image.Image:
        """The photo, upright and RGB, read again from where the run found it."""
        entry = next(e for e in self._ledger(self._shard_of(image)).entries if e.id == image)
        (read,) = readers(self._root, [Item(entry.id, entry.file, entry.span)])
        if shards.checksum(data := read()) != entry.checksum:
            raise UnghostError(f"{image!r} has changed since the run, so its maps do not fit it.")
        return decode(data, image)

    def _shard_of(self, image: str) -> int:
        if image not in self._account[0]:
            reason = next((s.reason for s in self.skipped if s.item == image), None)
            why = f"it was skipped: {reason}" if reason else "spell it as the column `image` does."
            raise UnghostError(f"The run has no image {image!r}; {why}")
        return self._account[0][image]

    def _ledgers(self) -> Iterator[tuple[int, shards.Ledger]]:
        return ((number, shards.read_ledger(self._storage, number)) for number in self._numbers)

    @cached_property
    def _account(self) -> tuple[dict[str, int], list[Skipped], int]:
        """Each image's shard; the images that were skipped, and not mended since; the rows."""
        shard_of: dict[str, int] = {}
        bad: dict[str, Skipped] = {}
        rows = 0
        for number, ledger in self._ledgers():
            shard_of.update((entry.id, number) for entry in ledger.entries)
            bad.update((each.item, each) for each in ledger.skipped)
            rows += ledger.rows
        return shard_of, [each for each in bad.values() if each.item not in shard_of], rows

    def __repr__(self) -> str:
        return f"Run({str(self._storage)!r}, {len(self._numbers)} shards)"
