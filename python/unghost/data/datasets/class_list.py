"""The list that names the values of indexed masks.

`read_words` drops numbers and repeats, which here would shift every later class.
"""

import re
from pathlib import Path

from unghost._utils.errors import UnghostError
from unghost.data.datasets.base import is_background
from unghost.data.files import describe
from unghost.data.text import read_text

_NUMBERED = re.compile(r"(\d{1,5})(?:\s*[,;:=]\s*|[.)]?\s+)(\S.*)")
_COMMENT = re.compile(r"^\s*#.*|\s#\s.*")
_HOW = "write a value and a name on every line, as in '1 cat'"


def read_class_list(path: Path) -> dict[int, str]:
    """Read lines such as ``1 cat``, or bare names from 0 up of which the first is background."""
    source = describe(path)
    lines = [
        (number, text)
        for number, line in enumerate(read_text(path).split("\n"), 1)
        if (text := " ".join(_COMMENT.sub("", line).split()).rstrip(",; "))
    ]
    if not lines:
        raise UnghostError(f"{source} names no classes; {_HOW}.")
    if is_background(_unquoted(lines[0][1])):
        return {value: _unquoted(text) for value, (_, text) in enumerate(lines)}

    names: dict[int, str] = {}
    for number, text in lines:
        if not (match := _NUMBERED.fullmatch(text)):
            raise UnghostError(
                f"{source}, line {number}: cannot tell which value is {text[:60]!r}; "
                f"{_HOW}, or start a list of bare names with 'background' for 0."
            )
        value, name = int(match[1]), _unquoted(match[2])
        if names.setdefault(value, name) != name:
            raise UnghostError(
                f"{source}, line {number}: {value} is both {names[value]!r} and {name!r}; keep one."
            )
    if 0 not in names and is_background(names.get(1, "")):
        raise UnghostError(
            f"{source} starts at 1 with background; number it as the masks do, from 0."
        )
    return names


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 2 and text[0] == text[-1] in "\"'" else text
