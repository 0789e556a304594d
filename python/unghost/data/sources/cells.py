"""What a manifest's cell holds: nothing, a text or a list."""

import ast
import json
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from unghost._utils.errors import UnghostError
from unghost.data.files import warn
from unghost.data.labels import check_prompt
from unghost.data.sources.items import escaped
from unghost.data.text import visible

EMPTY = {"", "#N/A", "\\N"}
# R, pandas and SQL write these for a missing value, but "None" is a class too, and "nan" a bread.
MAYBE_EMPTY = {"NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None"}
_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
# As pandas writes a list into a cell, or an array, which has no commas.
_PYTHON_LIST = re.compile(rf"[\[({{]\s*(?:(?:{_QUOTED})[\s,]*)+[\])}}]")
_STARTS_AS_LIST = re.compile(r"""\[\s*(["'\u2018\u201c{]|(\d[\d\s.]*|[^\[\]]*,[^\[\]]*)?\]$)""")
_GOES_ON = re.compile(r"\][^\]]+$")  # ["stop"] sign


def entries(cell: Any, whole: bool = False) -> tuple[str, ...] | None:
    """The prompts or labels in a cell, or None if it is empty. Raises if it holds neither."""
    if isinstance(cell, str):
        return _text_entries(cell.strip(), whole)
    if cell is None or cell != cell:  # pandas writes NaN for a missing value
        return None
    return _cleaned(cell if isinstance(cell, list) else [cell])


def warn_of_numbers(classes: tuple[str, ...], shown: str) -> None:
    if classes and all(name.lstrip("-").isdecimal() for name in classes):
        warn(f"{shown}: its labels are numbers, which match no prompt; write the classes' names.")


@lru_cache(maxsize=4096)  # so that rows with the same cell share one tuple
def _text_entries(cell: str, whole: bool) -> tuple[str, ...] | None:
    if cell in EMPTY:
        return None
    if listed := quoted_list(cell):
        return _cleaned(listed)
    if _STARTS_AS_LIST.match(cell) and not _GOES_ON.search(cell):
        try:
            return _cleaned(json.loads(cell))
        except (ValueError, RecursionError):
            raise _no_list(cell) from None
    return _cleaned([cell] if whole else re.split(r"[;|\n]", cell)) or None


def quoted_list(cell: str) -> list[str] | None:
    """The texts of a list that JSON or Python wrote, if the cell is one."""
    if not _PYTHON_LIST.fullmatch(cell):
        return None
    try:
        return list(map(_unquoted, re.findall(_QUOTED, cell)))
    except (ValueError, SyntaxError):
        raise _no_list(cell) from None


def _no_list(cell: str) -> UnghostError:
    return UnghostError(f'{cell[:60]!r} is not a valid list; write ["cat", "dog"]')


def _unquoted(quoted: str) -> Any:
    try:
        return json.loads(quoted)
    except json.JSONDecodeError:
        return ast.literal_eval(quoted)


def _cleaned(values: Iterable[Any]) -> tuple[str, ...]:
    words = []
    for value in values:
        if type(value) is float and value.is_integer():
            value = int(value)
        if value is not None and type(value) not in (str, int):
            raise UnghostError(f"{value!r:.60} is not a prompt or a label; write it as text")
        if value is not None and (word := " ".join(visible(str(value)).split())):
            words.append(unicodedata.normalize("NFC", escaped(word)))
            check_prompt(words[-1])
    return tuple(dict.fromkeys(words))
