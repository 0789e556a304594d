"""What the results of both kinds of evaluation share: JSON, a table and rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unghost._files import write_atomically, write_csv, write_json

JSON_FILE, TABLE_FILE, ROWS_FILE = FILES = ("evaluation.json", "table.md", "rows.csv")


class Tabled(ABC):
    _content: dict[str, Any]

    @abstractmethod
    def rows(self) -> Iterator[dict[str, Any]]: ...

    @abstractmethod
    def table(self) -> str: ...

    def _write_tables(self, folder: Path) -> None:
        write_json(folder / JSON_FILE, self._content)
        write_atomically(folder / TABLE_FILE, self.table().encode(errors="backslashreplace"))
        write_csv(folder / ROWS_FILE, self.rows())

    def __str__(self) -> str:
        return self.table()

    def _repr_markdown_(self) -> str:
        return self.table()
