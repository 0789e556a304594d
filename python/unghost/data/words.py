"""Lists of prompts or distractors, from text, CSV, TSV or JSON files."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

from unghost._utils.errors import UnghostError, UnghostWarning
from unghost.data.files import describe
from unghost.data.tables import header_rank, is_id, table_words
from unghost.data.text import parse_json, read_text

_COMMENT_LINE = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_TRAILING_COMMENT = re.compile(r"\s#\s.*")
_JSON = re.compile(r'(?:^|:|```(?:json)?)[ \t]*[\[{][\s\[{]{0,200}["\'\]}]', re.MULTILINE)
_FENCED = re.compile(r"^```\w*[ \t]*\n(.*?)^```", re.MULTILINE | re.DOTALL)
_BULLET = re.compile(r"(?:[-*\u2022]|\d+[.):]) ")
_NUMBER = re.compile(r"(\d+)[ ,;] ?(?=\S)")
_QUOTED = re.compile(r"\"([^\"]*)\"|'([^']*)'|\u201c(.*)\u201d")


def read_words(path: str | os.PathLike[str]) -> list[str]:
    """Return a file's entries in order, without duplicates, and spelt as the file has them."""
    return parse_words(read_text(path), path)


def parse_words(text: str, path: str | os.PathLike[str]) -> list[str]:
    """`read_words` for a file that has been read already."""
    source, suffix = describe(path), Path(path).suffix.lower()
    text = _inside_fences(text)
    uncommented = _COMMENT_LINE.sub("", text)
    lines = [line.strip() for line in uncommented.split("\n") if line.strip()]
    if not lines:
        entries = []
    elif suffix in (".jsonl", ".ndjson"):
        entries = _json_words(_json_lines(uncommented, source), source)
    elif suffix in (".csv", ".tsv"):
        entries = table_words(text, source)
    elif suffix == ".json" or _JSON.search(uncommented):
        entries = _json_words(parse_json(uncommented, source), source)
    elif sum("\t" in _TRAILING_COMMENT.sub("", line).strip() for line in lines) > len(lines) / 2:
        entries = table_words(text, source)  # Excel's "Unicode Text" is a TSV named .txt
    else:
        entries = _line_words(uncommented, source)

    words = list(dict.fromkeys(filter(None, (" ".join(entry.split()) for entry in entries))))
    if not words:
        raise UnghostError(f"{source} holds no words; list one entry a line.")
    return words


def _inside_fences(text: str) -> str:
    """Blank what an LLM wrote around its code fences, keeping the lines' numbers."""
    parts = _FENCED.split(text)
    if len(parts) == 1:
        return text
    return "".join(
        "\n" + part if inside % 2 else "\n" * part.count("\n") for inside, part in enumerate(parts)
    )


def _line_words(text: str, source: str) -> list[str]:
    lines = [" ".join(_TRAILING_COMMENT.sub("", line).split()) for line in text.split("\n")]
    # A line that ends in a colon introduces a list, and a comma at the end continues one.
    lines = [line.rstrip(",; ") for line in lines if not line.endswith(":")]
    entries = [_unquoted(line) for line in _without_markers([line for line in lines if line])]

    if len(entries) == 1 and re.search("[,;]", entries[0]):
        _warn(
            f"{source} has one line, which is read as one entry; "
            "if it is a list, put each entry on its own line."
        )
    elif len(entries) > 1 and any(header_rank(c) is not None for c in re.split("[,;]", entries[0])):
        _warn(
            f"{source}: {entries[0]!r} is read as an entry; "
            "if it is a header, delete it or name the file .csv."
        )
    return entries


def _without_markers(lines: list[str]) -> list[str]:
    """Strip bullets and numbering. A bare number must count the lines: "3 dogs" is a prompt."""
    numbers = [match for line in lines if (match := _NUMBER.match(line))]
    if len(numbers) == len(lines) > 1:
        counted = [match[1].lstrip("0") for match in numbers]
        for first in (0, 1):
            if counted == [str(first + i).lstrip("0") for i in range(len(lines))]:
                words = [match.string[match.end() :] for match in numbers]
                # "1 dog", "2 dogs", "3 dogs" ask a model to count.
                if not all(word.startswith(words[0]) for word in words):
                    return words
    return [line[match.end() :] if (match := _BULLET.match(line)) else line for line in lines]


def _unquoted(line: str) -> str:
    match = _QUOTED.fullmatch(line)
    return "".join(match.groups("")) if match else line


def _json_lines(text: str, source: str) -> list[Any]:
    return [
        parse_json(line, f"{source}, record on line {number}")
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip()
    ]


def _json_words(value: Any, source: str) -> list[str]:
    if isinstance(value, dict):
        lists = [item for item in value.values() if isinstance(item, list)]
        if all(map(is_id, value)) and not lists:
            value = list(value.values())
        elif len(lists) == 1:
            value = lists[0]
    if not isinstance(value, list):
        raise UnghostError(
            f'{source} does not hold exactly one list of words; write it as ["cat", "dog"].'
        )
    return [_json_word(item, f"{source}, item {number}") for number, item in enumerate(value, 1)]


def _json_word(item: Any, source: str) -> str:
    if isinstance(item, str):
        return item
    if isinstance(item, dict):
        named = sorted(
            (rank, word)
            for key, word in item.items()
            if isinstance(word, str) and (rank := header_rank(key)) is not None
        )
        if len(named) == 1 or (named and named[0][0] < named[1][0]):
            return named[0][1]
    raise UnghostError(
        f'{source} is {repr(item)[:60]}, not a word; write it as "cat" or {{"word": "cat"}}.'
    )


def _warn(message: str) -> None:
    warnings.warn(message, UnghostWarning, stacklevel=4)
