"""Which of a folder's files are a run's own. No other is ever replaced or deleted."""

import re

import pyarrow as pa
import pyarrow.parquet as pq

from unghost._utils.errors import UnghostError
from unghost._utils.storage import Storage, csv_bytes
from unghost.data.datasets import Skipped
from unghost.runs import manifest, shards, stamps
from unghost.runs.folder import is_run

SKIPPED_FILE, REPORT_FILE = "_skipped.csv", "_report.html"
_SKIPPED_HEADER = b"image,reason\r\n"
_LEFTOVER = re.compile(r"(.*/)?\.[0-9a-f]{32}\.partial|.*/part-\d{6,}\.npy")


def earlier_run(storage: Storage) -> manifest.Manifest | None:
    """Refuse a folder in which a run would meet a file that is not its own."""
    if is_run(storage):
        try:
            stored = manifest.read(storage)
        except UnghostError as error:
            if error.__cause__ or shards.finished(storage):
                raise
            raise UnghostError(
                f"{storage}/{manifest.FILE} is not that of a run: choose another --out."
            ) from error
        require_own_skipped(storage, stored)
        return stored
    taken = [
        *(n for n in storage.names() if n.endswith(".parquet") or n in (SKIPPED_FILE, stamps.FILE)),
        *filter(storage.names, shards.ARRAY_FOLDERS),
    ]
    if taken:
        raise UnghostError(
            f"{storage} holds other data ({taken[0]}), and no {manifest.FILE}: choose another "
            "--out."
        )
    return None


def skipped_csv(skipped: list[Skipped]) -> bytes:
    return csv_bytes({"image": each.item, "reason": each.reason} for each in skipped)


def require_own_skipped(storage: Storage, stored: manifest.Manifest) -> None:
    if storage.exists(SKIPPED_FILE):
        content = storage.read(SKIPPED_FILE)
        if "skipped_checksum" in stored:
            is_ours = shards.checksum(content) == stored["skipped_checksum"]
        else:  # 0.1.0 recorded none
            is_ours = content.startswith(_SKIPPED_HEADER)
        if not is_ours:
            raise UnghostError(
                f"{storage}/{SKIPPED_FILE} is not as the run wrote it: move it away, and repeat "
                "the command."
            )


def require_own_rows(storage: Storage, number: int, is_recorded: bool, schema: pa.Schema) -> None:
    """Before a Parquet file that fails its checks is deleted."""
    name, maps = shards.rows_name(number), shards.array_name(shards.MAPS_FOLDER, number)
    is_expected = is_recorded or storage.exists(maps)  # which are written first
    if storage.exists(name) and (not is_expected or _is_anothers(storage.read(name), schema)):
        raise UnghostError(
            f"{storage}/{name} was not written by the run: move it away, and repeat the command."
        )


def _is_anothers(content: bytes, schema: pa.Schema) -> bool:
    """A whole table with other columns, or with no trace of a ledger."""
    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        columns, writer = file.read().num_columns, file.metadata.created_by
    except (OSError, ValueError, pa.ArrowException):
        return False
    return columns != len(schema) or (bool(writer) and b"unghost." not in content)


def sweep(storage: Storage) -> None:
    """Delete what a killed writer left of a shard that it had not finished."""
    folders, finished = shards.ARRAY_FOLDERS, shards.finished(storage)
    kept = {shards.array_name(folder, number) for folder in folders for number in finished}
    maps = [f"{folder}/{name}" for folder in folders for name in storage.names(folder)]
    for name in [*storage.names(), *maps]:
        if name not in kept and _LEFTOVER.fullmatch(name):
            storage.remove(name)
