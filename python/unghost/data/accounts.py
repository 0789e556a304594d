"""What the results of any evaluation share: an account of the images, JSON, a table and rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unghost._utils.storage import write_atomically, write_csv, write_json
from unghost._utils.text import list_texts, markdown_text

JSON_FILE, TABLE_FILE, ROWS_FILE = FILES = ("evaluation.json", "table.md", "rows.csv")
_MOST_SKIPPED_SHOWN = 20


def account(content: dict[str, Any]) -> Iterator[str]:
    """What became of the dataset's images and of its classes' names."""
    counts = [f"{n} {kind.replace('_', ' ')}" for kind, n in content["images"].items() if n]
    yield f"Images: {', '.join(counts)}."
    if (labels := content.get("labels", {})).get("unknown"):
        yield (
            "Classes in them: {present} present, {absent} absent, and {unknown} unknown, which "
            "no figure counts."
        ).format(**labels)
    if texts := list_texts(content.get("texts", {})):
        yield from ("", "Classes that the model was given as other text:", "")
        yield from (f"- {markdown_text(line)}" for line in texts)
    if skipped := content["skipped"]:
        yield from ("", f"Skipped {len(skipped)}:", "")
        for each in skipped[:_MOST_SKIPPED_SHOWN]:
            yield f"- {markdown_text(each['item'])}: {markdown_text(each['reason'])}"
        if len(skipped) > _MOST_SKIPPED_SHOWN:
            yield "- and more, which the JSON lists"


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
