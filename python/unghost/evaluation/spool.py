"""An evaluation's scores and maps in temporary files, so that memory does not grow."""

import io
import json
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost._utils.storage import replacing
from unghost.attribution.plan import Maps
from unghost.data.datasets import Sample
from unghost.data.images import digest
from unghost.evaluation.metrics import PAIR
from unghost.evaluation.protocols import Pair


class _Records:
    def __init__(self) -> None:
        with _explained():
            # Unbuffered, so that a full disk shows at the write that meets it.
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, record: bytes) -> None:
        rest = memoryview(len(record).to_bytes(8) + record)
        with _explained():
            self._file.seek(0, os.SEEK_END)
            while rest:
                rest = rest[self._file.write(rest) :]

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        while header := self._file.read(8):
            record = self._file.read(int.from_bytes(header))
            position = self._file.tell()  # another reader may move it before we resume
            yield record
            self._file.seek(position)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnghostError(
            f"Cannot keep the scores in a temporary file ({error.strerror}): make room, or set "
            "TMPDIR to a larger disk."
        ) from error


class Spool:
    """Each image's scores, kept until the thresholds are known."""

    def __init__(self) -> None:
        self._records = _Records()

    def append(self, image_id: str, pairs: Sequence[Pair], scores: np.ndarray) -> None:
        header = json.dumps([image_id, [astuple(pair) for pair in pairs]])
        self._records.append(header.encode() + b"\n" + scores.tobytes())

    def under(self, protocol: str) -> Iterator[tuple[str, list[Pair], np.ndarray]]:
        """Only the pairs of one protocol, and only the images that have any."""
        for record in self._records:
            header, _, data = record.partition(b"\n")
            image_id, listed = json.loads(header)
            pairs = [Pair(*pair) for pair in listed]
            scores = np.frombuffer(data, PAIR).reshape(len(pairs), -1)
            if kept := [i for i, pair in enumerate(pairs) if pair.protocol == protocol]:
                yield image_id, [pairs[i] for i in kept], scores[kept]


class ArraySpool:
    """A list of arrays for each image."""

    def __init__(self) -> None:
        self._records = _Records()

    def append(self, arrays: Sequence[np.ndarray]) -> None:
        np.savez(stream := io.BytesIO(), *arrays)
        self._records.append(stream.getvalue())

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        for record in self._records:
            with np.load(io.BytesIO(record)) as arrays:
                yield list(arrays.values())


SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in ("image", "prompt", "method", "scale", "arm")),
        ("labelled", pa.bool_()),
        *((name, pa.float32()) for name in ("presence", "peak", "area")),
        ("height", pa.int16()),
        ("width", pa.int16()),
        ("grid", pa.binary()),
        ("rival", pa.string()),
        ("digest", pa.string()),
    ]
)
_GROUP_BYTES = 2**20  # a reader who wants one map reads its whole row group
MapRow = dict[str, Any]


def map_rows(
    sample: Sample,
    grids: dict[str, Tensor],
    maps: Maps,
    threshold: float,
    **labels: str,
) -> Iterator[MapRow]:
    """`grids` are those of `maps`, named and scaled."""
    scores, photo = maps.scores, digest(sample.image)
    for i, (name, grid) in enumerate(grids.items()):
        rival = int(scores.rival[0, i]) if scores else -1
        yield {
            "image": _valid(sample.id),
            "prompt": _valid(name),
            **labels,
            "labelled": name in sample.present,
            "presence": float(scores.presence[0, i]) if scores else None,
            "rival": maps.plan.words[rival] if rival >= 0 else None,
            "peak": float(grid.max()),
            "area": float((grid > threshold).float().mean()),
            "height": grid.shape[0],
            "width": grid.shape[1],
            "grid": grid.numpy().astype("<f2").tobytes(),
            "digest": photo,
        }


class MapSpool:
    """The maps that a report overlays on the images, as rows of `SCHEMA`."""

    def __init__(self) -> None:
        self._records = _Records()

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
