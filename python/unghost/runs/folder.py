"""Reading a run's folder. It needs neither the model nor torch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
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
from unghost.data.files import address, located
from unghost.data.sources import Item, Shuffled, decode
from unghost.runs import manifest, shards
from unghost.runs.shelf import Account, MapRow, Shelf

SHARDS_KEPT_OPEN = 4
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


class Folder:
    """What a run and an audit have in common."""

    def __init__(self, storage: Storage, image_root: Location | None = None) -> None:
        self._storage, self._manifest = storage, manifest.read(storage)
        self._shelf = Shelf(storage, self._manifest)
        self._root = address(located(image_root or self._manifest["root"]))
        self._ledger = lru_cache(SHARDS_KEPT_OPEN)(self._shelf.ledger)
        self._photos = Shuffled(self._root, self._members, at_once=False)

    @property
    def manifest(self) -> dict[str, Any]:
        """The format version, the model and its revision, what was asked and every setting."""
        return deepcopy(self._manifest)

    @cached_property
    def dataset(self) -> "pa.dataset.Dataset":
        """The rows, in no memory until they are scanned."""
        import pyarrow.dataset

        for number in (numbers := self._whole.numbers):
            self._shelf.rows_file(number)
        files = [self._storage.path(shards.rows_name(number)) for number in numbers]
        filesystem = self._storage.filesystem if self._storage.folder is None else None
        checked = pyarrow.dataset.ParquetFileFormat(page_checksum_verification=True)
        return pyarrow.dataset.dataset(files, self._shelf.schema, checked, filesystem)

    @cached_property
    def table(self) -> pa.Table:
        """All rows, in memory."""
        parts = list(map(self._shelf.rows, self._whole.numbers))
        return self._arranged(pa.concat_tables(parts or [self._shelf.schema.empty_table()]))

    def _arranged(self, table: pa.Table) -> pa.Table:
        return table

    @property
    def skipped(self) -> list[Skipped]:
        """What got no rows, each with `.item` and `.reason`."""
        unlisted = [Skipped(**each) for each in self._manifest["unlisted"]]
        return unlisted + self._whole.skipped

    @property
    def summary(self) -> dict[str, int]:
        """Counts of images, rows, skipped, shards, and of the images that are still remaining."""
        numbers, shard_of, bad, rows, _ = self._whole
        return {
            "images": len(shard_of),
            "rows": rows,
            "skipped": len(self.skipped),
            "shards": len(numbers),
            "remaining": max(0, self._manifest["listed"] - len(shard_of) - len(bad)),
        }

    def image(self, image: str) -> Image.Image:
        """The photo, upright and RGB, read again from where the run found it."""
        entry = next(e for e in self._ledger(self._shard_of(image)).entries if e.id == image)
        data = self._photos.read(Item(entry.id, entry.file, entry.span))
        if shards.checksum(data) != entry.checksum:
            raise UnghostError(f"{image!r} has changed since the run, so its maps do not fit it.")
        return decode(data, image)

    def _members(self, tar: str) -> list[Item]:
        entries = (e for number in self._tars[tar] for e in self._ledger(number).entries)
        return [Item(e.id, e.file, e.span) for e in entries if e.file == tar]

    @cached_property
    def _tars(self) -> dict[str, list[int]]:
        """The shards that have images from each."""
        found = defaultdict(list)
        for number in self._account.numbers:
            for tar in {entry.file for entry in self._ledger(number).entries if entry.span}:
                found[tar].append(number)
        return found

    def _shard_of(self, image: str) -> int:
        if image not in self._account.shard_of:
            reason = next((s.reason for s in self.skipped if s.item == image), None)
            why = f"it was skipped: {reason}" if reason else "spell it as the column `image` does."
            raise UnghostError(f"The run has no image {image!r}; {why}")
        return self._account.shard_of[image]

    @cached_property
    def _account(self) -> Account:
        return self._shelf.account()

    @property
    def _whole(self) -> Account:
        """For what speaks of all shards. One image's map needs only its own to be whole."""
        if self._account.damage:
            raise self._account.damage
        return self._account

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._storage)!r}, {len(self._shelf.numbers)} shards)"


class Run(Folder):
    """The results of `unghost run`: a row for each image and prompt. Open one with `load_run`."""

    def __init__(self, storage: Storage, image_root: Location | None = None) -> None:
        super().__init__(storage, image_root)
        if manifest.is_audit(self._manifest):
            raise UnghostError(f"{storage} holds an audit: open it with load_audit.")
        columns = ["image", "prompt", *MapRow._fields]
        self._map_index = lru_cache(SHARDS_KEPT_OPEN)(partial(self._shelf.rows, columns=columns))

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
        stored = self._shelf.map(number, MapRow.of(rows[0]))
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
        labels = self._shelf.label_map(number, place)
        return LabelMap(labels.astype(np.int64), prompts)

    def export(
        self,
        folder: Location,
        *,
        prompts: str | Sequence[str] | None = None,
        annotations: Location | None = None,
        categories: Mapping[str, str] | None = None,
        segment: bool = False,
        kept_only: bool = False,
        overlays: bool = False,
        masks: bool = False,
        boxes: bool = False,
    ) -> dict[str, Any]:
        """Write COCO results. Returns their `files`, the number of `images`, and those `failed`.

        Args:
            folder: Nothing in it is overwritten.
            prompts: Only these.
            annotations: As for `CocoResults`, and so is `categories`.
            segment: Take the masks from the label maps.
            kept_only: Do without the maps that `keep_maps` did not store.
            overlays: With this, `masks` or `boxes`, each image also gets the files of `save`.
        """
        from unghost.runs.export import export  # which needs torch

        return export(
            self,
            folder,
            prompts=prompts,
            annotations=annotations,
            categories=categories,
            segment=segment,
            kept_only=kept_only,
            pictures={"overlays": overlays or boxes, "masks": masks, "boxes": boxes},
        )

    def _arranged(self, table: pa.Table) -> pa.Table:
        if self._manifest["format_version"] == 1:
            seen = pc.greater_equal(table["presence"], _SEEN_IN_VERSION_1)
            table = table.append_column("seen", seen)
            table = table.append_column("rival", pa.nulls(len(table), pa.string()))
        return table
