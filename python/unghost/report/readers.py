"""A run's or an evaluation's folder, as a report reads it."""

import csv
import heapq
import io
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import count, groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

from unghost._utils.errors import UnghostError
from unghost._utils.plotting import base64_text
from unghost._utils.storage import Location, Storage
from unghost.data.accounts import JSON_FILE, ROWS_FILE
from unghost.evaluation.metrics import (
    FORMAT,
    FORMAT_VERSION,
    MAPS_FILE,
    REPORT_FILE,
    TITLES,
    lower_is_better,
)
from unghost.report.photos import Photos
from unghost.report.tally import ResultRow, unlabelled
from unghost.runs import files
from unghost.runs.folder import Run, is_run
from unghost.runs.shelf import MapRow, Shelf

_BATCH_ROWS, _GRIDS_AT_ONCE = 65_536, 1024
# Parquet's reader passes over a column that a file lacks, as older ones lack "rival".
_COLUMNS = ["image", "prompt", "presence", "peak", "area", "labelled", "rival"]
_RUN_COLUMNS = [*dict.fromkeys([*_COLUMNS, "shard", *MapRow._fields])]
_FACTS = ("model", "dataset", "images", "cut", "negatives", "coverage", "seed")
_WORST_PAIRS = 50
_PLOT = re.compile(r"(metrics|thresholds)-([a-z-]+)\.png")
_PLOT_TITLES = {"metrics": "Metrics", "thresholds": "mIoU by threshold"}
_SPREADSHEET_GUARD = re.compile(r"^'(?=[=+\-@\t\r])")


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


def open_results(storage: Storage, images: Location | None = None) -> ResultsReader:
    if is_run(storage):
        return RunReader(storage, images)
    if storage.exists(JSON_FILE):
        return _EvaluationReader(storage, images)
    raise UnghostError(
        f"{storage} holds no run and no evaluation: give the --out folder of `unghost run`, "
        "`unghost audit` or `unghost evaluate`."
    )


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
            yield from file.iter_batches(_BATCH_ROWS, columns=_RUN_COLUMNS)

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


class _EvaluationReader(ResultsReader):
    kind = "evaluation"
    report_name = REPORT_FILE

    def __init__(self, storage: Storage, images: Location | None) -> None:
        self._storage, self._image_folder = storage, images
        content = storage.read_record(JSON_FILE, FORMAT, FORMAT_VERSION, "an evaluation")
        try:
            self._describe(content)
        except (KeyError, IndexError, TypeError) as error:
            raise UnghostError(
                f"{storage}/{JSON_FILE} is incomplete ({error}): evaluate again."
            ) from error

    def _describe(self, content: dict[str, Any]) -> None:
        results, first = content["results"], content["arms"][0]
        self._source, self._has_maps = content.get("source"), self._storage.exists(MAPS_FILE)
        self.model, self.subject = content["model"], content["dataset"]
        self.images, self.removed = content["images"]["used"], {}
        self.texts = content.get("texts", {})
        self.skipped = [(each["item"], each["reason"]) for each in content["skipped"]]
        self.method, self.scale = first["method"], first["scale"]
        named = {arm["arm"] for arm in content["arms"]}
        self.arms = [arm for arm in ("plain", "osp") if arm in named]
        self.facts = {name: content[name] for name in _FACTS}
        self.facts["classes in the images:"] = content.get("labels")
        for arm in content["arms"]:
            self.facts[f"{arm['method']}, {arm['arm']}:"] = {**arm, "arm": None, "method": None}
        self.evaluation = {
            "tables": _metric_tables(results) + _class_tables(content.get("all_classes", ())),
            "plots": _plots(self._storage),
            "worst": None if self._has_maps else _worst_pairs(self._storage),
        }
        self.notes = [
            "Seen, hallucinated and missed count the prompts that were drawn for each image. The "
            "tables' hallucination rate is another measure: it compares the heat of two maps."
            if self._has_maps
            else f"There is no {MAPS_FILE}, and so there are no overlays: evaluate again for them."
        ]
        if unknown := content.get("labels", {}).get("unknown"):
            self.notes.append(
                f"The labels leave it unknown whether a class is in an image {unknown:,} times. "
                "Those are never drawn as prompts, and are in no figure."
            )

    def batches(self) -> Iterator[pa.RecordBatch]:
        """The plain arm's rows, whose presence and rivals owe nothing to the user's distractors."""
        for batch in self._scan([*_COLUMNS, "arm"], _BATCH_ROWS):
            yield batch.filter(pc.equal(batch["arm"], self.arms[0]))

    def maps(self, rows: Sequence[ResultRow]) -> list[list[Overlay | None]]:
        found: dict[tuple[str, str], dict[str, Overlay]] = {
            (r["image"], r["prompt"]): {} for r in rows
        }
        images = pa.array({row["image"] for row in rows}, pa.string())
        for batch in self._scan(None, _GRIDS_AT_ONCE):
            for row in batch.filter(pc.is_in(batch["image"], images)).to_pylist():
                if (arms := found.get((row["image"], row["prompt"]))) is not None:
                    grid = np.frombuffer(row["grid"], "<f2").reshape(row["height"], row["width"])
                    arms[row["arm"]] = Overlay(grid, row["peak"], row["area"], self.scale)
        return [list(map(found[row["image"], row["prompt"]].get, self.arms)) for row in rows]

    def photo(self, image: str) -> Image.Image:
        return self._photos.load(image)

    @cached_property
    def _photos(self) -> Photos:
        rows = (r for b in self._scan(["image", "digest"], _BATCH_ROWS) for r in b.to_pylist())
        digests = {row["image"]: row.get("digest") for row in rows}
        return Photos(self._source, self._image_folder, digests)

    def _scan(self, columns: list[str] | None, size: int) -> Iterator[pa.RecordBatch]:
        if not self._has_maps:
            return
        with self._storage.open(MAPS_FILE) as stream:
            try:
                file = pq.ParquetFile(stream)
                for group in range(file.num_row_groups):
                    yield from file.iter_batches(size, [group], columns, use_threads=False)
            except pa.ArrowInvalid as error:
                raise UnghostError(
                    f"{self._storage}/{MAPS_FILE} is damaged: copy it again, or delete it."
                ) from error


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


def _metric_tables(results: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    blocks = groupby(results, itemgetter("method", "scale", "protocol"))
    return [_table(", ".join(labels), list(arms)) for labels, arms in blocks]


def _class_tables(results: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    blocks = groupby(results, itemgetter("method"))
    return [_table(f"{method}, all classes", list(arms)) for method, arms in blocks]


def _table(heading: str, arms: list[dict[str, Any]]) -> dict[str, Any]:
    metrics = [
        {
            "title": title,
            "lower": lower_is_better(name, arms[0].get("protocol")),
            "values": [arm["metrics"].get(name) for arm in arms],
            "changes": [(arm["change"] or {}).get(name) for arm in arms],
        }
        for name, title in TITLES.items()
        if name in arms[0]["metrics"] or name in (arms[-1]["change"] or ())
    ]
    pairs = f"{arms[0]['pairs']:,} pairs on " if "pairs" in arms[0] else ""
    return {
        "title": heading,
        "size": f"{pairs}{arms[0]['images']:,} images",
        "arms": [arm["arm"] for arm in arms],
        "metrics": metrics,
    }


def _plots(storage: Storage) -> list[tuple[str, str]]:
    """Each plot's description, and its PNG in base64."""
    return [
        (f"{_PLOT_TITLES[match[1]]}, {match[2]} protocol", base64_text(storage.read(name)))
        for name in storage.names()
        if (match := _PLOT.fullmatch(name))
    ]


def _worst_pairs(storage: Storage) -> dict[str, Any] | None:
    """All that an evaluation without maps can say about single images."""
    if not storage.exists(ROWS_FILE):
        return None
    names = ("image", "positive", "negative", "protocol", "method", "scale", "arm")
    with storage.open(ROWS_FILE) as stream:
        rows = csv.DictReader(io.TextIOWrapper(stream, "utf-8-sig", "replace", newline=""))
        counter = count()
        counted = (row for row, _ in zip(rows, counter, strict=False))
        try:
            worst = heapq.nsmallest(_WORST_PAIRS, counted, key=lambda row: float(row["auroc"]))
            cells = [
                [*(_SPREADSHEET_GUARD.sub("", row[n]) for n in names), f"{float(row['auroc']):.1f}"]
                for row in worst
            ]
        except (csv.Error, KeyError, TypeError, ValueError) as error:
            raise UnghostError(
                f"{storage}/{ROWS_FILE} is damaged: copy it again, or delete it."
            ) from error
    return {
        "about": f"Lowest paired AUROC first. All are in {ROWS_FILE}.",
        "total": next(counter),
        "titles": [*map(str.capitalize, names), TITLES["auroc"]],
        "rows": cells,
    }
