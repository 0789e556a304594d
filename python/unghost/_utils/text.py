"""Users' text stays text: in terminals, Markdown and figures."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from unghost._utils.storage import write_atomically, write_csv, write_json

_MOST_SKIPPED_SHOWN = 20


def printable(text: str, longest: int | None = None) -> str:
    """On one line, without control characters, and cut with an ellipsis if too long."""
    text = "".join(c if c.isprintable() else " " for c in text)
    return text if longest is None or len(text) <= longest else text[: longest - 1] + "…"


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|$]", r"\\\g<0>", printable(text))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Padded, so that it also reads well unrendered. Cells must already be Markdown."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]


def account(content: dict[str, Any]) -> Iterator[str]:
    """What became of the dataset's images."""
    counts = [f"{n} {kind.replace('_', ' ')}" for kind, n in content["images"].items() if n]
    yield f"Images: {', '.join(counts)}."
    if skipped := content["skipped"]:
        yield from ("", f"Skipped {len(skipped)}:", "")
        for each in skipped[:_MOST_SKIPPED_SHOWN]:
            yield f"- {markdown_text(each['item'])}: {markdown_text(each['reason'])}"
        if len(skipped) > _MOST_SKIPPED_SHOWN:
            yield "- and more, which the JSON lists"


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
