"""The questions and answers that a table gives each image."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from unghost._utils.errors import UnghostError
from unghost.data import tables
from unghost.data.labels import check_prompt
from unghost.data.sources.cells import EMPTY, quoted_list
from unghost.data.text import visible

# Pasted from a page or a spreadsheet, they look like spaces but would be other tokens to a model.
_NO_BREAK_SPACE = re.compile("[\xa0\u2007\u202f]")


@dataclass(frozen=True)
class TextColumns:
    """A manifest's columns, or the keys of a COCO file's annotations. No other is then read."""

    question: str | None = None
    answer: str | None = None

    def __post_init__(self) -> None:
        for role, name in vars(self).items():
            if not (name is None or (isinstance(name, str) and name.strip())):
                raise UnghostError(f"{role}_column must be a column's name, not {name!r:.60}.")

    @property
    def roles(self) -> tables.Roles:
        return tuple(tables.named(name) for name in (self.question, self.answer) if name)

    def statements(self, cells: Mapping[str, Any]) -> tuple[tuple[str | None, str | None], ...]:
        """Those of one record. Raises if it lacks a text."""
        if not self.roles:
            return ()
        questions, answers = (
            _texts(cells.get(tables.named(name)), name) if name else [None]
            for name in (self.question, self.answer)
        )
        if len(questions) > 1 and len(answers) > 1:
            raise UnghostError("it has several questions and several answers; give each pair a row")
        return tuple(dict.fromkeys(product(questions, answers)))


def _texts(cell: Any, column: str) -> list[str | None]:
    """A cell is one text, with its lines, unless it is a list."""
    if isinstance(cell, str):
        cell = cell.strip()
        cell = [] if cell in EMPTY or cell == "[]" else quoted_list(cell) or cell
    texts: list[str | None] = []
    for value in cell if isinstance(cell, list) else [cell]:
        if value is None or value != value:  # pandas writes NaN for a missing value
            continue
        if type(value) not in (str, int, float):
            raise UnghostError(f"{value!r:.60} under {column!r} is not text; write it as text")
        if text := unicodedata.normalize("NFC", visible(str(value))).strip():
            check_prompt(text)
            texts.append(_NO_BREAK_SPACE.sub(" ", text.replace("\r\n", "\n")))
    if not texts:
        raise UnghostError(f"it has no {column!r}")
    return texts
