"""A shard's files. The Parquet one is written last: a shard is finished once it exists."""

import io
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from unghost._utils.errors import UnghostError
from unghost._utils.storage import Storage
from unghost.data.datasets import Skipped

# pandas, pyarrow and Spark pass over names that start with "_" or ".", so to them the folder is
# one table.
MAPS_FOLDER, LABEL_MAPS_FOLDER = "_maps", "_label_maps"
ARRAY_FOLDERS = (MAPS_FOLDER, LABEL_MAPS_FOLDER)
_ROWS_FILE = re.compile(r"part-(\d{6,})\.parquet")
_LEDGER_KEY = "unghost.ledger"
MEASURES = ("presence", "similarity", "peak", "mean", "area", "peak_x", "peak_y")
_FIRST_SCHEMA = pa.schema(
    [
        ("image", pa.string()),
        ("prompt", pa.string()),
        *((name, pa.float32()) for name in MEASURES),
        ("labelled", pa.bool_()),
        ("shard", pa.int32()),
        ("map", pa.int32()),
        ("map_scale", pa.float32()),
    ]
)
SCHEMA = pa.schema([*_FIRST_SCHEMA, ("seen", pa.bool_()), ("rival", pa.string())])
SCHEMAS = {1: _FIRST_SCHEMA, 2: SCHEMA}  # by the manifest's format_version


class ImageEntry(NamedTuple):
    """An image that has rows."""

    id: str
    file: str
    span: tuple[int, int] | None
    checksum: str  # of its bytes
    asked: str  # a hash of its own prompts and its labels


@dataclass(frozen=True)
class Ledger:
    """What became of each image. It is in the Parquet footer, so that it commits with the rows."""

    entries: list[ImageEntry]
    skipped: list[Skipped]
    rows: int


@dataclass(frozen=True)
class Shard:
    number: int
    ledger: Ledger
    rows_file: bytes
    array_files: dict[str, bytes]  # by folder


def checksum(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def rows_name(number: int) -> str:
    return f"part-{number:06}.parquet"


def array_name(folder: str, number: int) -> str:
    return f"{folder}/part-{number:06}.npy"


def finished(storage: Storage) -> list[int]:
    return sorted(
        int(match[1]) for name in storage.names() if (match := _ROWS_FILE.fullmatch(name))
    )


def pack(
    number: int,
    ledger: Ledger,
    columns: Mapping[str, pa.Array],
    maps: Sequence[np.ndarray],
    label_maps: Sequence[np.ndarray] = (),
    schema: pa.Schema = SCHEMA,
) -> Shard:
    """`maps` are float16 [maps, h, w], in the order that the column `map` counts them.

    `label_maps` are integer [images, h, w], in the ledger's order.
    """
    table = pa.table(dict(columns), schema) if columns else schema.empty_table()
    rows = io.BytesIO()
    repeating = ["image", "prompt", "shard", "map_scale", "rival"]
    with pq.ParquetWriter(rows, schema, compression="zstd", use_dictionary=repeating) as writer:
        writer.write_table(table)
        account = {"images": ledger.entries, "skipped": [astuple(s) for s in ledger.skipped]}
        writer.add_key_value_metadata({_LEDGER_KEY: json.dumps(account, separators=(",", ":"))})
    arrays = {MAPS_FOLDER: _npy(np.concatenate(maps) if maps else np.empty((0, 0, 0), "<f2"))}
    if label_maps:
        labels = np.concatenate(label_maps)
        narrowest = np.min_scalar_type(-1 - max(0, int(labels.max())))  # signed, for "none"
        arrays[LABEL_MAPS_FOLDER] = _npy(labels.astype(narrowest))
    return Shard(number, ledger, rows.getvalue(), arrays)


def _npy(array: np.ndarray) -> bytes:
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def commit(storage: Storage, shard: Shard, check_lock: Callable[[], None] = lambda: None) -> None:
    check_lock()
    if storage.exists(rows_name(shard.number)):
        raise UnghostError(
            f"Another process has written shard {shard.number} of {storage}: stop it."
        )
    for folder, content in shard.array_files.items():
        storage.write(array_name(folder, shard.number), content)
        check_lock()  # a writer that took over meanwhile has swept those maps away
    storage.write(rows_name(shard.number), shard.rows_file)


def read_ledger(storage: Storage, number: int) -> Ledger:
    with storage.open(rows_name(number)) as stream:
        try:
            footer = pq.read_metadata(stream)
            account = json.loads(footer.metadata[_LEDGER_KEY.encode()])
        except (pa.ArrowInvalid, KeyError, TypeError) as error:
            raise _damaged(storage, rows_name(number), number) from error
    entries = [
        ImageEntry(i, f, span and tuple(span), *rest) for i, f, span, *rest in account["images"]
    ]
    return Ledger(entries, [Skipped(*each) for each in account["skipped"]], footer.num_rows)


def read_map_index(storage: Storage, number: int) -> pa.Table:
    with storage.open(rows_name(number)) as stream:
        return pq.ParquetFile(stream).read(["image", "prompt", "map", "map_scale"])


def read_map(storage: Storage, number: int, index: int, folder: str = MAPS_FOLDER) -> np.ndarray:
    with storage.open(name := array_name(folder, number)) as stream:
        try:
            np.lib.format.read_magic(stream)
            (_, height, width), _, dtype = np.lib.format.read_array_header_1_0(stream)
            size = height * width * dtype.itemsize
            stream.seek(stream.tell() + index * size)
            return np.frombuffer(stream.read(size), dtype).reshape(height, width)
        except ValueError as error:
            raise _damaged(storage, name, number) from error


def _damaged(storage: Storage, name: str, number: int) -> UnghostError:
    return UnghostError(
        f"{storage}/{name} is damaged: copy it again, or delete {rows_name(number)} and repeat the "
        "run's command."
    )
