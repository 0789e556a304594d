"""What a report needs from any folder of results, and a run's folder as that."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

from unghost._utils.storage import Location, Storage
from unghost.report.tally import ResultRow, unlabelled
from unghost.runs import files
from unghost.runs.folder import Run
from unghost.runs.shelf import MapRow, Shelf

BATCH_ROWS = 65_536
# Parquet's reader passes over a column that a file lacks, as those of 0.1.0 lack "rival".
COLUMNS = ["image", "prompt", "presence", "peak", "area", "labelled", "rival"]
_RUN_COLUMNS = [*dict.fromkeys([*COLUMNS, "shard", *MapRow._fields])]


class Overlay:
    """A grid as one byte a cell, with the peak and the area that were measured on it."""

    LONGEST_SIDE = 48

    def __init__(self, grid: np.ndarray, peak: float, area: float | None, scale: str) -> None:
        self.peak, self.area = peak, area
        values = np.nan_to_num(grid.astype(np.float32), posinf=0).clip(0)
        if scale == "raw" and values.any():
            values /= values.max()
        if max(values.shape) > self.LONGEST_SIDE:
            height, width = (min(side, self.LONGEST_SIDE) for side in values.shape)
            smaller = Image.fromarray(values).resize((width, height), Image.Resampling.BOX)
            values = np.asarray(smaller)
        self.height, self.width = values.shape
        # The page pads with zeros, so a dark map costs nothing.
        self.cells = (255 * values.clip(0, 1)).round().astype(np.uint8).tobytes().rstrip(b"\0")


class ResultsReader(ABC):
    """What a report needs from a run, an audit or an evaluation."""

    kind: str
    report_name: str
    model: str
    subject: str
    """The name of the folder or the dataset."""
    images: int
    facts: dict[str, Any]
    """The model and the settings, nested as they are stored."""
    skipped: Sequence[tuple[str, str]]
    notes: list[str]
    method: str
    scale: str
    arms: list[str]
    """A row has a map for each: "plain", "osp" or both."""
    removed: dict[str, Any]
    """Per prompt, what OSP took out of it, if the distractors were the user's own."""
    texts: dict[str, str]
    """What the model was given, for the prompts that it was not given as they stand."""
    evaluation: dict[str, Any] | None = None
    has_labels = True
    """Whether the dataset has any, though they may say nothing of these prompts."""
    doubted: Sequence[str] = ()
    """Prompts that are unknown in every image, whatever their rows say."""

    @abstractmethod
    def batches(self) -> Iterator[pa.RecordBatch]:
        """An audit's rows; or image, prompt, presence, peak, area, labelled and maybe rival."""

    @abstractmethod
    def maps(self, rows: Sequence[ResultRow]) -> list[list[Overlay | None]]:
        """For each row, a map for each of `arms`: None if it was not kept."""

    @abstractmethod
    def photo(self, image: str) -> Image.Image:
        """Raises UnghostError if it is gone."""


class RunReader(ResultsReader):
    kind = "run"
    # Without the underscore, pandas and pyarrow would take it for a part of the folder's table.
    report_name = files.REPORT_FILE

    def __init__(self, storage: Storage, images: Location | None) -> None:
        self._run = Run(storage, images)
        manifest, summary = self._run.manifest, self._run.summary
        self._shelf, self.manifest, self.location = Shelf(storage, manifest), manifest, str(storage)
        self.shards, self.shard_of, *_ = self._shelf.account()
        settings, kept = manifest["settings"], manifest["keep_maps"]
        self.model, self.subject = manifest["model"]["name"], posixpath.basename(storage.root)
        self.images, self.texts = summary["images"], manifest.get("texts", {})
        self.removed = (manifest["distractors"] and manifest.get("removed")) or {}
        self.skipped = [(each.item, each.reason) for each in self._run.skipped]
        self.method, self.scale = settings["method"], settings["scale"]
        self.arms = ["osp" if settings["osp"] else "plain"]
        self.facts = {
            "model": manifest["model"],
            **settings,
            "keep_maps": "all" if kept is None else kept,
            "label_maps": manifest["segment"] or None,
            "within": manifest["within"],
            "rows": summary["rows"],
            "shards": summary["shards"],
        }
        self.notes = []
        if remaining := summary["remaining"]:
            self.notes.append(f"The run is not finished. Images still to do: {remaining:,}.")
        if kept is not None:
            self.notes.append(f"The run kept {kept:,} of each image's maps; other rows have none.")
        self.has_labels = bool(manifest.get("classes"))
        if "classes" not in manifest and (doubted := _never_present(self.batches())):
            self.has_labels, self.doubted = True, doubted
            self.notes.append(
                "This run marked a prompt as absent even if it was none of the dataset's classes. "
                f"So the prompts that no image is labelled with ({len(doubted):,}, such as "
                f"{doubted[0][:60]!r}) count as unknown here. A new run tells the two apart, and "
                "knows which classes LVIS has checked."
            )

    def batches(self) -> Iterator[pa.RecordBatch]:
        for number in self.shards:
            file = pq.ParquetFile(pa.BufferReader(self._shelf.rows_file(number)))
            yield from file.iter_batches(BATCH_ROWS, columns=_RUN_COLUMNS)

    def shard(self, number: int, columns: Sequence[str] | None = None) -> pa.Table:
        """Without `columns`, those of `batches`: alike for every version, and no label doubted."""
        if columns is not None:
            return self._shelf.rows(number, columns)
        rows = self._shelf.rows(number, [n for n in _RUN_COLUMNS if n in self._shelf.schema.names])
        return unlabelled(with_rival(rows), self.doubted)

    def checksums(self) -> dict[str, str]:
        """Of each image's file."""
        return {e.id: e.checksum for n in self.shards for e in self._shelf.ledger(n).entries}

    def maps(self, rows: Sequence[ResultRow]) -> list[list[Overlay | None]]:
        return [[self._map(row)] for row in rows]

    def _map(self, row: ResultRow) -> Overlay | None:
        if row["map"] is None:
            return None
        # Only raw maps have a map_scale, and they are drawn up to their own peak.
        grid = self._shelf.map(row["shard"], MapRow.of(row))
        return Overlay(grid, row["peak"], row["area"], self.scale)

    def photo(self, image: str) -> Image.Image:
        return self._run.image(image)


def with_rival(rows: pa.Table) -> pa.Table:
    """0.1.0 stored none."""
    if "rival" in rows.column_names:
        return rows
    return rows.append_column("rival", pa.nulls(len(rows), pa.string()))


def _never_present(batches: Iterator[pa.RecordBatch]) -> list[str]:
    """The prompts that are absent from some image, and present in none."""
    prompts: dict[bool, set[str]] = {True: set(), False: set()}
    for batch in batches:
        for value, found in prompts.items():
            own = batch["prompt"].filter(pc.equal(batch["labelled"], value))
            found.update(own.unique().to_pylist())
    return sorted(prompts[False] - prompts[True])
