"""An evaluation's folder as a report reads it: its rows, maps, tables and plots."""

import csv
import heapq
import io
import re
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
from unghost.report.readers import BATCH_ROWS, COLUMNS, Overlay, ResultsReader
from unghost.report.tally import ResultRow

_GRIDS_AT_ONCE = 1024
_FACTS = ("model", "dataset", "images", "cut", "negatives", "coverage", "seed")
_WORST_PAIRS = 50
_PLOT = re.compile(r"(metrics|thresholds)-([a-z-]+)\.png")
_PLOT_TITLES = {"metrics": "Metrics", "thresholds": "mIoU by threshold"}
_SPREADSHEET_GUARD = re.compile(r"^'(?=[=+\-@\t\r])")


class EvaluationReader(ResultsReader):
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
        for batch in self._scan([*COLUMNS, "arm"], BATCH_ROWS):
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
        rows = (r for b in self._scan(["image", "digest"], BATCH_ROWS) for r in b.to_pylist())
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
