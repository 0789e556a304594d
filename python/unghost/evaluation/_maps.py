"""The maps that a report overlays on an evaluation's images."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from unghost._utils.storage import replacing
from unghost.data.datasets import Sample
from unghost.evaluation._records import Records

SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in ("image", "prompt", "method", "scale", "arm")),
        ("labelled", pa.bool_()),
        *((name, pa.float32()) for name in ("presence", "peak", "area")),
        ("height", pa.int16()),
        ("width", pa.int16()),
        ("grid", pa.binary()),
    ]
)
_GROUP_BYTES = 2**20  # a reader who wants one map reads its whole row group
MapRow = dict[str, Any]


def map_rows(
    sample: Sample,
    grids: dict[str, Tensor],
    presences: Tensor | None,
    threshold: float,
    **labels: str,
) -> Iterator[MapRow]:
    for i, (name, grid) in enumerate(grids.items()):
        yield {
            "image": _valid(sample.id),
            "prompt": _valid(name),
            **labels,
            "labelled": name in sample.present,
            "presence": None if presences is None else float(presences[i]),
            "peak": float(grid.max()),
            "area": float((grid > threshold).float().mean()),
            "height": grid.shape[0],
            "width": grid.shape[1],
            "grid": grid.numpy().astype("<f2").tobytes(),
        }


class MapSpool:
    """Rows of `SCHEMA` in a temporary file."""

    def __init__(self) -> None:
        self._records = Records()

    def append(self, rows: Sequence[MapRow]) -> None:
        self._records.append(pa.RecordBatch.from_pylist(rows, SCHEMA).serialize().to_pybytes())

    def save(self, path: Path) -> None:
        with (
            replacing(path) as partial,
            partial.open("wb") as stream,
            pq.ParquetWriter(stream, SCHEMA, compression="zstd") as writer,
        ):
            for group in self._groups():
                writer.write_table(pa.Table.from_batches(group, SCHEMA))

    def _groups(self) -> Iterator[list[pa.RecordBatch]]:
        group, held = [], 0
        for record in self._records:
            group.append(pa.ipc.read_record_batch(pa.py_buffer(record), SCHEMA))
            held += len(record)
            if held >= _GROUP_BYTES:
                yield group
                group, held = [], 0
        if group:
            yield group


def _valid(text: str) -> str:
    """File names that are not UTF-8 reach us as lone surrogates, which Parquet cannot hold."""
    return text.encode(errors="backslashreplace").decode()
