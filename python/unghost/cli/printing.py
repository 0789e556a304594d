"""Results go to stdout, and everything else to stderr."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence

from unghost._utils.text import list_texts, printable

_MOST_FILES = 8


def note(message: str) -> None:
    print(_printable(message), file=sys.stderr)


def print_line(text: str) -> None:
    print(_printable(text))


def print_texts(texts: Mapping[str, str]) -> None:
    for line in list_texts(texts):
        print_line(line)


def print_files(files: Mapping[str, str]) -> None:
    """The JSON, which comes last, lists them all."""
    paths = list(files.values())
    if len(paths) > _MOST_FILES:
        paths[_MOST_FILES - 2 : -1] = [f"{len(paths) - _MOST_FILES + 1:,} more"]
    print_line("Wrote " + ", ".join(paths))


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [[_printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        print("  ".join(cells).rstrip())


def _printable(text: str) -> str:
    """Users' text must not break a line, drive the terminal or fail to encode."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)
