"""A run's folder, as a report reads it."""

import posixpath
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from unghost._utils.errors import UnghostError
from unghost._utils.storage import Location, Storage
from unghost.report.source import BATCH_ROWS, Map, Row, Source
from unghost.runs import shards
from unghost.runs.folder import Run

_COLUMNS = ["image", "prompt", "presence", "peak", "area", "labelled", "shard", "map"]


class RunSource(Source):
    kind = "run"
    # Without the underscore, pandas and pyarrow would take it for a part of the folder's table.
    report_name = "_report.html"

    def __init__(self, place: Storage, images: Location | None) -> None:
        self._place, self._run = place, Run(place, images)
        manifest, summary = self._run.manifest, self._run.summary
        settings, kept = manifest["settings"], manifest["keep_maps"]
        self.model, self.subject = manifest["model"]["name"], posixpath.basename(place.root)
        self.images, self.removed = summary["images"], manifest.get("removed") or {}
        self.skipped = [(each.item, each.reason) for each in self._run.skipped]
        self.method, self.scale = settings["method"], settings["scale"]
        self.threshold, self.arms = settings["threshold"], ["osp" if settings["osp"] else "plain"]
        self.facts = {
            "model": manifest["model"],
            **settings,
            "keep_maps": "all" if kept is None else kept,
            "rows": summary["rows"],
            "shards": summary["shards"],
        }
        self.notes = []
        if remaining := summary["remaining"]:
            self.notes.append(f"The run is not finished. Images still to do: {remaining:,}.")
        if kept is not None:
            self.notes.append(f"The run kept {kept:,} of each image's maps; other rows have none.")

    def batches(self) -> Iterator[pa.RecordBatch]:
        # File by file: the dataset's own scanner reads ahead, and holds on to every footer.
        dataset = self._run.dataset
        for file in dataset.files:
            try:
                with dataset.filesystem.open_input_file(file) as stream:
                    yield from pq.ParquetFile(stream).iter_batches(BATCH_ROWS, columns=_COLUMNS)
            except (OSError, pa.ArrowInvalid) as error:
                raise UnghostError(
                    f"{self._place}/{posixpath.basename(file)} cannot be read: copy it again."
                ) from error

    def maps(self, rows: Sequence[Row]) -> list[list[Map | None]]:
        return [[self._map(row)] for row in rows]

    def _map(self, row: Row) -> Map | None:
        if row["map"] is None:
            return None
        # Only raw maps have a map_scale, and they are drawn up to their own peak.
        grid = shards.read_map(self._place, row["shard"], row["map"])
        return Map(grid, row["peak"], row["area"], self.scale)

    def photo(self, image: str) -> Image.Image:
        return self._run.image(image)
