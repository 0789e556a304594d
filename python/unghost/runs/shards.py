"""A shard's files. The Parquet one is written last: a shard is finished once it exists.

The Parquet file vouches for the whole shard. Between its pages and its footer, where no reader of
Parquet looks, are a CRC-32 of each map and then a checksum of the file's other bytes. In the footer
they would be read by all who only count rows.
"""

import io
import json
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import BinaryIO, NamedTuple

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
_LEDGER_KEY, _CHECKSUM_KEY = b"unghost.ledger", b"unghost.checksum"
_MAGIC, _CRC_BYTES, _SEAL_BYTES = b"PAR1", 4, 8
_NPY_HEADER_BYTES = 128
_NPY_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00v\x00\{'descr': '(<f2|\|i1|<i[24])', 'fortran_order': False, "
    rb"'shape': \((\d+), (\d+), (\d+)\), \} *\n"
)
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
AUDIT_SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in ("image", "question", "answer", "phrase")),
        ("grounding", pa.float32()),
        ("doubtful", pa.bool_()),
        *((name, pa.string()) for name in ("claim", "subject")),
        *((name, pa.int32()) for name in ("start", "end")),
        ("cut_short", pa.bool_()),
        ("unjudged", pa.string()),
        *((name, pa.int32()) for name in ("width", "height")),
        *((name, pa.float32()) for name in ("peak_x", "peak_y")),
        *((name, pa.int32()) for name in ("shard", "map", "map_width", "map_height")),
        ("map_scale", pa.float32()),
    ]
)


class ImageEntry(NamedTuple):
    """An image that has rows."""

    id: str
    file: str
    span: tuple[int, int] | None
    checksum: str  # of its bytes
    asked: str  # see `Asking.asked`


class ArrayEntry(NamedTuple):
    checksum: str  # of the file
    maps: int


@dataclass(frozen=True)
class Ledger:
    """What became of each image. It is in the Parquet footer, so that it commits with the rows."""

    entries: list[ImageEntry]
    skipped: list[Skipped]
    rows: int
    replaces: int | None = None  # a shard that no longer counts, once this one is finished
    # `pack` fills these in. The shards of 0.1.0 have neither.
    shard: int | None = None
    arrays: dict[str, ArrayEntry] = field(default_factory=dict)  # by folder


@dataclass(frozen=True)
class Shard:
    number: int
    ledger: Ledger
    rows_file: bytes
    array_files: dict[str, bytes]  # by folder


class Footer(NamedTuple):
    ledger: Ledger
    checksum: str  # of the ledger
    start: int


def checksum(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def rows_name(number: int) -> str:
    return f"part-{number:06}.parquet"


def array_name(folder: str, number: int) -> str:
    return f"{folder}/part-{number:06}.npy"


def finished(storage: Storage) -> list[int]:
    return sorted(
        int(match[1])
        for name in storage.names()
        if (match := _ROWS_FILE.fullmatch(name)) and name == rows_name(int(match[1]))
    )


def places(number: int, kept: np.ndarray) -> dict[str, pa.Array]:
    """The columns that say where each row's map is. `kept` is true for the rows that have one."""
    return {
        "shard": pa.array(np.full(len(kept), number, np.int32)),
        "map": pa.array(kept.cumsum(dtype=np.int32) - 1, mask=~kept),
    }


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
    arrays = {MAPS_FOLDER: np.concatenate(maps) if maps else np.empty((0, 0, 0), "<f2")}
    if label_maps:
        labels = np.concatenate(label_maps)
        narrowest = np.min_scalar_type(-1 - max(0, int(labels.max())))  # signed, for "none"
        arrays[LABEL_MAPS_FOLDER] = labels.astype(narrowest)
    arrays = {folder: np.ascontiguousarray(array) for folder, array in arrays.items()}
    files = {folder: _npy(array) for folder, array in arrays.items()}
    listed = {f: ArrayEntry(checksum(files[f]), len(array)) for f, array in arrays.items()}
    crcs = [
        zlib.crc32(each, start)
        for folder, array in arrays.items()
        for start in [zlib.crc32(files[folder][:_NPY_HEADER_BYTES])]
        for each in array
    ]
    ledger = replace(ledger, shard=number, arrays=listed)
    table = pa.table(dict(columns), schema) if columns else schema.empty_table()
    return Shard(number, ledger, _rows_file(table, ledger, np.array(crcs, "<u4").tobytes()), files)


def with_other_rows(rows_file: bytes, ledger: Ledger, table: pa.Table) -> bytes:
    """A Parquet file for the same maps as `rows_file`, which has checksums."""
    end = _footer_start(io.BytesIO(rows_file)) - _SEAL_BYTES
    count = sum(each.maps for each in ledger.arrays.values())
    return _rows_file(table, ledger, rows_file[end - count * _CRC_BYTES : end])


def _rows_file(table: pa.Table, ledger: Ledger, crcs: bytes) -> bytes:
    account = {
        "images": ledger.entries,
        "skipped": [astuple(each) for each in ledger.skipped],
        "rows": ledger.rows,
        "replaces": ledger.replaces,
        "shard": ledger.shard,
        "arrays": ledger.arrays,
    }
    text, rows = json.dumps(account, separators=(",", ":")).encode(), io.BytesIO()
    repeating = ["image", "prompt", "shard", "map_scale", "rival", "question", "answer"]
    with pq.ParquetWriter(
        rows, table.schema, compression="zstd", use_dictionary=repeating, write_page_checksum=True
    ) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({_LEDGER_KEY: text, _CHECKSUM_KEY: checksum(text)})
    start, content = _footer_start(rows), rows.getvalue()
    before, footer = content[:start] + crcs, content[start:]
    return before + xxhash.xxh3_64_digest(before + footer) + footer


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


# What follows raises ValueError for damage, and OSError only if the storage does: a network that
# fails for a moment must not cost a shard.


def read_footer(stream: BinaryIO) -> Footer:
    stream.seek(start := _footer_start(stream))
    content = _MAGIC + stream.read()
    try:
        footer = pq.read_metadata(pa.BufferReader(content))
        text, vouched = footer.metadata[_LEDGER_KEY], footer.metadata.get(_CHECKSUM_KEY)
        account = json.loads(text)
        if (vouched or "arrays" in account) and vouched != checksum(text).encode():
            raise ValueError("the ledger's checksum differs")
        ledger = Ledger(
            [ImageEntry(i, f, span and tuple(span), *r) for i, f, span, *r in account["images"]],
            [Skipped(*each) for each in account["skipped"]],
            account.get("rows", footer.num_rows),
            account.get("replaces"),
            account.get("shard"),
            {folder: ArrayEntry(*each) for folder, each in account.get("arrays", {}).items()},
        )
    except (OSError, pa.ArrowException, KeyError, TypeError) as error:
        raise ValueError("the footer is not a shard's") from error
    return Footer(ledger, checksum(text), start)


def _footer_start(stream: BinaryIO) -> int:
    end = stream.seek(0, io.SEEK_END) - 8
    stream.seek(max(0, end))
    length = int.from_bytes(stream.read(4), "little")
    if stream.read() != _MAGIC or end - length < len(_MAGIC):
        raise ValueError("it has no footer")
    return end - length


def require_sealed(rows_file: bytes, footer: Footer) -> None:
    before, after = rows_file[: footer.start - _SEAL_BYTES], rows_file[footer.start :]
    if rows_file[len(before) : footer.start] != xxhash.xxh3_64_digest(before + after):
        raise ValueError("its checksum differs")


def parse_rows(rows_file: bytes, schema: pa.Schema, columns: Sequence[str] | None) -> pa.Table:
    names = columns or schema.names
    try:
        table = pq.ParquetFile(pa.BufferReader(rows_file)).read(names)
        table.validate(full=True)
        return pa.table([table[name] for name in names], pa.schema(map(schema.field, names)))
    except (OSError, pa.ArrowException, KeyError) as error:
        raise ValueError("its pages cannot be read") from error


def read_crc(stream: BinaryIO, footer: Footer, folder: str, index: int) -> int:
    counts = [each.maps for each in footer.ledger.arrays.values()]
    from_the_end = sum(counts[list(footer.ledger.arrays).index(folder) :]) - index
    stream.seek(footer.start - _SEAL_BYTES - from_the_end * _CRC_BYTES)
    return int.from_bytes(stream.read(_CRC_BYTES), "little")


def read_map(stream: BinaryIO, index: int) -> tuple[np.ndarray, int]:
    """One map of an array file, and its CRC."""
    (_, height, width), dtype = _layout(header := stream.read(_NPY_HEADER_BYTES))
    size = height * width * dtype.itemsize
    stream.seek(len(header) + index * size)
    data = stream.read(size)
    return np.frombuffer(data, dtype).reshape(height, width), zlib.crc32(data, zlib.crc32(header))


def parse_array(content: bytes) -> np.ndarray:
    shape, dtype = _layout(content[:_NPY_HEADER_BYTES])
    return np.frombuffer(content, dtype, offset=_NPY_HEADER_BYTES).reshape(shape)


def _layout(header: bytes) -> tuple[list[int], np.dtype]:
    """NumPy's own reader evaluates a damaged header, and fails in too many ways."""
    if not (match := _NPY_HEADER.fullmatch(header)):
        raise ValueError("its header is not that of maps")
    return list(map(int, match.groups()[1:])), np.dtype(match[1].decode())
