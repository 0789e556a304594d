"""The rows that a report hands over whole: hallucinations and misses, doubts, or flips."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from unghost._utils.errors import UnghostError
from unghost._utils.storage import write_csv

_LEAST_ROW_BYTES = 20
_ROWS_AT_ONCE = 4096


class Findings:
    """For a page: all of them or, if they do not fit, none, so that no download is ever cut."""

    def __init__(self, budget: int) -> None:
        self._left, self._count = budget, 0
        self._schema = pa.schema([])
        self._texts: dict[str, int] = {}
        self._rows: list[list[Any]] = []

    def add(self, table: pa.Table) -> None:
        self._schema, self._count = table.schema, self._count + len(table)
        if self._left < _LEAST_ROW_BYTES * len(table):
            self._left = -1
        for row in _rows(table) if self._left >= 0 else ():
            self._rows.append([self._number(c) if isinstance(c, str) else c for c in row])
            self._left -= len(json.dumps(self._rows[-1]))
        if self._left < 0:
            self._texts, self._rows = {}, []

    def content(self) -> dict[str, Any]:
        """A cell of a text column is its place in `texts`."""
        return {
            "count": self._count,
            "columns": [[field.name, field.type == pa.string()] for field in self._schema],
            "texts": list(self._texts),
            "rows": self._rows if self._left >= 0 else None,
        }

    def _number(self, text: str) -> int:
        if text not in self._texts:
            self._left -= len(json.dumps(text))
        return self._texts.setdefault(text, len(self._texts))


def write_findings(
    path: Path, tables: Iterable[pa.Table], columns: Sequence[str], prompts: Sequence[str]
) -> None:
    """The second column is the prompt, or an audit's thing. With no `prompts`, all are written."""
    if prompts:
        wanted = pa.array(prompts, pa.string())
        tables = (table.filter(pc.is_in(table[columns[1]], wanted)) for table in tables)
    rows = (dict(zip(columns, row, strict=True)) for table in tables for row in _rows(table))
    write_csv(path, rows, header=columns, for_excel=True)


def require_known(prompts: Sequence[str], known: Iterable[str]) -> None:
    """Or a misspelt one would seem to have nothing wrong with it."""
    if unknown := sorted(set(prompts).difference(known)):
        raise UnghostError(
            f"There are no rows for {unknown[0]!r}: spell it as the report's table does."
        )


def _rows(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    for batch in table.to_batches(_ROWS_AT_ONCE):
        yield from zip(*(_short(column).to_pylist() for column in batch.columns), strict=True)


def _short(column: pa.Array) -> pa.Array:
    """The fewest digits that give the same float32: 0.7, and not 0.699999988079071."""
    return column.cast(pa.string()).cast(pa.float64()) if column.type == pa.float32() else column
