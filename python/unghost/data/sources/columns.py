"""Which of a manifest's columns hold the images, prompts and labels, and what a cell holds."""

import ast
import json
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from unghost._utils.errors import UnghostError
from unghost.data.labels import check_prompt
from unghost.data.sources.base import escaped
from unghost.data.tables import column_name
from unghost.data.text import visible

_IMAGE = "(image|img|photo|picture)"
# Each role's names, in falling order of how surely they mean it.
_NAMES = {
    "image": (
        rf"{_IMAGE} ?(file ?)?paths?",
        r"((file|full|rel|relative) ?)?paths?",
        rf"{_IMAGE} ?(file|(file ?)?name)s?",
        r"file ?(name)?s?",
        rf"{_IMAGE}s?",
        rf"({_IMAGE} ?)?ur[li]s?",
    ),
    "prompt": (r"(text ?)?prompts?", r"quer(y|ies)"),
    "label": (
        r"(label|class|category) ?names?",
        r"(class ?)?labels?",
        r"class(es)?",
        r"categor(y|ies)",
    ),
}
_EMPTY = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N"}
_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
# As pandas writes a list into a cell, or an array, which has no commas.
_PYTHON_LIST = re.compile(rf"[\[({{]\s*(?:(?:{_QUOTED})[\s,]*)+[\])}}]")


class Columns(NamedTuple):
    """Each role's position among the names, if it is there."""

    image: int | None
    prompt: int | None
    label: int | None


def names_images(cell: str) -> bool:
    return _rank(cell, "image") is not None


def find_columns(names: Iterable[str], source: str) -> Columns:
    return _find_columns(tuple(names), source)


@lru_cache(maxsize=256)  # JSON names its columns again in every record
def _find_columns(names: tuple[str, ...], source: str) -> Columns:
    found: list[int | None] = []
    for role in _NAMES:
        ranks = {i: r for i, name in enumerate(names) if (r := _rank(name, role)) is not None}
        best = [i for i, rank in ranks.items() if rank == min(ranks.values())]
        if len(best) > 1:
            tied = " and ".join(repr(names[i]) for i in best)
            raise UnghostError(
                f"{source}: columns {tied} could each hold the {role}s; "
                "keep one, or rename the others."
            )
        found.append(best[0] if best else None)
    return Columns(*found)


def _rank(cell: str, role: str) -> int | None:
    name = column_name(cell).removesuffix("(s)").strip("# ")
    return next((i for i, names in enumerate(_NAMES[role]) if re.fullmatch(names, name)), None)


def no_image_column(names: Iterable[str], source: str) -> UnghostError:
    return UnghostError(
        f"{source} has no column of images among {escaped(repr(list(names)))[:200]}; "
        "add a header that calls it 'image'."
    )


def entries(cell: Any) -> tuple[str, ...] | None:
    """The prompts or labels in a cell, or None if it is empty. Raises if it holds neither."""
    if isinstance(cell, str):
        return _text_entries(cell)
    if cell is None or cell != cell:  # pandas writes NaN for a missing value
        return None
    return _cleaned(cell if isinstance(cell, list) else [cell])


@lru_cache(maxsize=4096)  # so that rows with the same cell share one tuple
def _text_entries(cell: str) -> tuple[str, ...] | None:
    cell = cell.strip()
    if cell in _EMPTY:
        return None
    try:
        if re.match(r'\[\s*("|\]$|\d[\d\s,.]*\]$)', cell) and not _PYTHON_LIST.fullmatch(cell):
            return _cleaned(json.loads(cell))
        if _PYTHON_LIST.fullmatch(cell):
            return _cleaned(map(_unquoted, re.findall(_QUOTED, cell)))
        if re.match(r"\[\s*['\u2018\u201c{]|\[[^\[\]]*,[^\[\]]*\]$", cell):
            raise ValueError("a list that is cut short, or lacks its quotes")
    except (ValueError, SyntaxError, RecursionError):
        raise UnghostError(f'{cell[:60]!r} is not a valid list; write ["cat", "dog"]') from None
    return _cleaned(re.split(r"[;|\n]", cell)) or None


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
        if type(value) in (str, int):
            word = " ".join(visible(str(value)).split())
            words.append(unicodedata.normalize("NFC", escaped(word)))
        elif value is not None:
            raise UnghostError(f"{value!r:.60} is not a prompt or a label; write it as text")
    kept = tuple(dict.fromkeys(filter(None, words)))
    for word in kept:
        check_prompt(word)
    return kept
