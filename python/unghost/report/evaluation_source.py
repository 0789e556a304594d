"""An evaluation's folder, as a report reads it."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

from unghost._utils.errors import UnghostError
from unghost._utils.storage import Location, Storage
from unghost._utils.text import JSON_FILE
from unghost.data.datasets import Dataset, open_dataset
from unghost.evaluation.names import FORMAT, FORMAT_VERSION, MAPS_FILE
from unghost.report.evaluation_tables import metric_tables, plots, worst_pairs
from unghost.report.source import BATCH_ROWS, Map, Row, Source

_COLUMNS = ["image", "prompt", "arm", "presence", "peak", "area", "labelled"]
_GRIDS_AT_ONCE = 1024
_FACTS = ("model", "dataset", "images", "cut", "negatives", "coverage", "seed")


class EvaluationSource(Source):
    kind = "evaluation"
    report_name = "report.html"

    def __init__(self, place: Storage, images: Location | None) -> None:
        self._place, self._image_folder = place, images
        content = place.read_record(JSON_FILE, FORMAT, FORMAT_VERSION, "an evaluation")
        try:
            self._describe(content)
        except (KeyError, IndexError, TypeError) as error:
            raise UnghostError(
                f"{place}/{JSON_FILE} is incomplete ({error}): evaluate again."
            ) from error

    def _describe(self, content: dict[str, Any]) -> None:
        results, first = content["results"], content["arms"][0]
        self._source, self._has_maps = content.get("source"), self._place.exists(MAPS_FILE)
        self.model, self.subject = content["model"], content["dataset"]
        self.images, self.removed = content["images"]["used"], {}
        self.skipped = [(each["item"], each["reason"]) for each in content["skipped"]]
        self.method, self.scale = first["method"], first["scale"]
        self.threshold = first["threshold"]
        named = {arm["arm"] for arm in content["arms"]}
        self.arms = [arm for arm in ("plain", "osp") if arm in named]
        self.facts = {name: content[name] for name in _FACTS}
        for arm in content["arms"]:
            self.facts[f"{arm['method']}, {arm['arm']}:"] = {**arm, "arm": None, "method": None}
        self.evaluation = {
            "tables": metric_tables(results),
            "plots": plots(self._place),
            "worst": None if self._has_maps else worst_pairs(self._place),
        }
        self.notes = [
            "Seen, hallucinated and missed count the prompts that were drawn for each image. The "
            "tables' hallucination rate is another measure: it compares the heat of two maps."
            if self._has_maps
            else f"There is no {MAPS_FILE}, and so there are no overlays: evaluate again for them."
        ]

    def batches(self) -> Iterator[pa.RecordBatch]:
        """The plain arm's rows. OSP changes the maps, but not the presence."""
        for batch in self._scan(_COLUMNS, BATCH_ROWS):
            yield batch.filter(pc.equal(batch["arm"], self.arms[0]))

    def maps(self, rows: Sequence[Row]) -> list[list[Map | None]]:
        found: dict[tuple[str, str], dict[str, Map]] = {(r["image"], r["prompt"]): {} for r in rows}
        images = pa.array({row["image"] for row in rows}, pa.string())
        for batch in self._scan(None, _GRIDS_AT_ONCE):
            for row in batch.filter(pc.is_in(batch["image"], images)).to_pylist():
                if (arms := found.get((row["image"], row["prompt"]))) is not None:
                    grid = np.frombuffer(row["grid"], "<f2").reshape(row["height"], row["width"])
                    arms[row["arm"]] = Map(grid, row["peak"], row["area"], self.scale)
        return [list(map(found[row["image"], row["prompt"]].get, self.arms)) for row in rows]

    def photo(self, image: str) -> Image.Image:
        if isinstance(self._dataset, str):
            raise UnghostError(self._dataset)
        return self._dataset.load(image).image

    @cached_property
    def _dataset(self) -> Dataset | str:
        """Or why it cannot be opened, so that it is tried only once."""
        if not self._source:
            return "The evaluation's dataset did not come from a path."
        path, format, images, split = map(self._source.get, ("path", "format", "images", "split"))
        try:
            folder = self._image_folder or images
            return open_dataset(path, format=format, images=folder, split=split)
        except UnghostError as error:
            return str(error)

    def _scan(self, columns: list[str] | None, size: int) -> Iterator[pa.RecordBatch]:
        if not self._has_maps:
            return
        with self._place.open(MAPS_FILE) as stream:
            try:
                file = pq.ParquetFile(stream)
                for group in range(file.num_row_groups):
                    yield from file.iter_batches(size, [group], columns, use_threads=False)
            except pa.ArrowInvalid as error:
                raise UnghostError(
                    f"{self._place}/{MAPS_FILE} is damaged: copy it again, or delete it."
                ) from error
