"""The images in a Parquet file, a few rows at a time: a row group may be larger than memory."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from unghost._utils.errors import UnghostError
from unghost.data.files import Place, describe, open_file, suffix_of

if TYPE_CHECKING:
    import pyarrow.parquet as pq

_ROWS_AT_ONCE, _BUFFER_BYTES = 8, 2**20


def is_parquet(name: str) -> bool:
    return suffix_of(name) in (".parquet", ".pq")


@contextmanager
def open_parquet(path: Place) -> Iterator["pq.ParquetFile"]:
    import pyarrow.parquet as pq

    with _explained(path), open_file(path, regular=True) as stream:
        yield pq.ParquetFile(
            stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )


@contextmanager
def _explained(path: Place) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UnghostError(
            f"{describe(path)} is not a readable Parquet file ({' '.join(str(error).split())}); "
            "copy or export it again."
        ) from error


def group_starts(file: "pq.ParquetFile") -> list[int]:
    """The first row of each row group, and then the number of rows."""
    sizes = (file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
    return list(accumulate(sizes, initial=0))


def contents(file: "pq.ParquetFile", group: int, column: str) -> Iterator[Any]:
    """The Arrow scalars of a column of bytes, or of its field ``bytes``."""
    import pyarrow as pa

    for batch in file.iter_batches(_ROWS_AT_ONCE, [group], [column], use_threads=False):
        cells = batch.column(column)
        if pa.types.is_struct(cells.type):
            cells = cells.flatten()[cells.type.get_field_index("bytes")]
        yield from cells


class Cursor:
    """Reads cells in any order, and each page once if the rows ascend. For one thread."""

    def __init__(self, file: "pq.ParquetFile", path: Place) -> None:
        self._file, self._path = file, path
        self._starts, self._names = group_starts(file), file.schema_arrow.names
        self._cells: Iterator[Any] = iter(())
        self._open: tuple[int, int] | None = None  # the row group and the column
        self._next = 0

    def read(self, row: int, column: int) -> bytes:
        content = None
        if row < self._starts[-1] and column < len(self._names):
            group = bisect_right(self._starts, row) - 1
            if (group, column) != self._open or row < self._next:
                self._cells = contents(self._file, group, self._names[column])
                self._next = self._starts[group]
            self._open = None  # damage ends the iteration
            with _explained(self._path):
                for _ in range(row - self._next):
                    next(self._cells)
                content = next(self._cells).as_py()
            self._open, self._next = (group, column), row + 1
        if not isinstance(content, bytes):
            raise UnghostError(f"{describe(self._path)} has changed: row {row} holds no image.")
        return content
