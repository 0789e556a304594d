"""Lists of prompts or distractors, from text, CSV, TSV or JSON files.

Nothing is dropped or cut on a guess: what could be read in two ways gets a warning or an error.
"""

import os
import re
import warnings
from pathlib import Path
from typing import Any

from unghost._utils.errors import UnghostError, UnghostWarning
from unghost.data.files import describe
from unghost.data.tables import Row, column_name, header_rank, is_id, read_table
from unghost.data.text import filled_lines, parse_json, read_text, without_comments

_STARTS_AS_JSON = re.compile(r"\s*[\[{][\s\[{]{0,200}([\"'\]}]|$)")
# Bullets, numbering, comments, quotes, JSON, headings and ends of a list's items.
_MARKUP = re.compile(
    r"^([-*\u2022] |\d+[.):] |\d+[,;]\D|#\D)|\s#\s|^[\"'\u201c].*[\"'\u201d]$|[\[{]\"|[,;:]$"
)
_TARGETS = re.compile(r"(target|class|label)(e?s| ?names?)?")
_HOW_TO_NAME = "add a header row that calls their column 'word'"


def read_words(path: str | os.PathLike[str]) -> list[str]:
    """Return a file's entries in order, without duplicates, and spelt as the file has them."""
    return parse_words(read_text(path), path)


def parse_words(text: str, path: str | os.PathLike[str]) -> list[str]:
    """`read_words` for a file that has been read already."""
    source, suffix = describe(path), Path(path).suffix.lower()
    text = without_comments(text)
    lines = list(filled_lines(text))
    if not lines:
        entries = []
    elif suffix in (".jsonl", ".ndjson"):
        records = [parse_json(line, f"{source}, record on line {n}") for n, line in lines]
        entries = _json_words(records, source)
    elif suffix in (".csv", ".tsv"):
        entries = _table_words(text, source)
    elif suffix == ".json" or _STARTS_AS_JSON.match(text):
        entries = _json_words(parse_json(text, source, in_prose=suffix == ".json"), source)
    elif sum("\t" in line.strip() for _, line in lines) > len(lines) / 2:
        entries = _table_words(text, source)  # Excel's "Unicode Text" is a TSV named .txt
    else:
        entries = _line_words([line.strip() for _, line in lines], source)

    words = list(dict.fromkeys(filter(None, (" ".join(entry.split()) for entry in entries))))
    if not words:
        raise UnghostError(f"{source} holds no words; list one entry a line.")
    return words


def _line_words(entries: list[str], source: str) -> list[str]:
    """A line is an entry, as it stands."""
    first = entries[0]
    if json := next(filter(_STARTS_AS_JSON.match, entries), None):
        raise UnghostError(
            f"{source} has both lines of text and JSON ({json[:40]!r}); keep one of the two."
        )
    if marked := next(filter(_MARKUP.search, entries), None):
        doubt = "delete any bullets, numbers, quotes, comments and headings that are not meant"
        _warn(f"{source}: {marked[:60]!r} is read as it stands; {doubt}.")
    elif len(entries) > 1 and all(e.startswith(f"{n} ") for n, e in enumerate(entries)):
        _warn(f"{source}: {first[:60]!r} is read as it stands; delete the numbers if they are ids.")
    elif len(entries) == 1 and re.search("[,;]", first):
        _warn(
            f"{source} has one line, which is read as one entry; "
            "if it is a list, put each entry on its own line."
        )
    elif len(entries) > 1 and any(header_rank(c) is not None for c in re.split("[,;]", first)):
        _warn(
            f"{source}: {first!r} is read as an entry; "
            "if it is a header, delete it or name the file .csv."
        )
    return entries


def _table_words(text: str, source: str) -> list[str]:
    titles, header, body = read_table(text, source, _is_header)
    rows = list(body)
    if rows and rows[-1].is_total and any(len(row.filled) > 1 for row in rows):
        rows.pop()  # only the last: anywhere else, it may be a word
    if header is None:
        return _unnamed_column(rows, source)
    if _is_surely_header(header, titles, rows):
        return _named_column(header, rows, source)
    return _unnamed_column([*titles, header, *rows], source, doubtful=header)


def _is_header(row: Row) -> bool:
    named = any(header_rank(cell) is not None for cell in row.cells)
    return named and not any(map(is_id, row.cells))


def _is_surely_header(header: Row, titles: list[Row], rows: list[Row]) -> bool:
    """Labels and objects are also things to look for, and so is what stands above them."""
    if len(header.filled) > 1:
        return all(len(title.filled) < len(header.filled) for title in titles)
    if not titles:
        return not re.fullmatch("objects?|text", column_name(header.filled[0]))
    # In a lone column, only a blank line sets a title apart from the entries.
    set_apart = header.line > titles[-1].line + 1 and (not rows or rows[0].line == header.line + 1)
    return set_apart and header_rank(header.filled[0]) == 0


def _named_column(header: Row, rows: list[Row], source: str) -> list[str]:
    rows = [row for row in rows if row.cells != header.cells]  # files joined end to end
    if wide := next((row for row in rows if any(row.cells[len(header.cells) :])), None):
        raise UnghostError(
            f"{source}, line {wide.line} has more cells than the header; "
            "put quotes around an entry that holds the delimiter."
        )
    ranks = {i: r for i, cell in enumerate(header.cells) if (r := header_rank(cell)) is not None}
    column, *tied = [i for i, rank in ranks.items() if rank == min(ranks.values())]
    name = header.cells[column]
    if tied:
        raise UnghostError(
            f"{source}, line {header.line}: columns {name!r} and {header.cells[tied[0]]!r} could "
            "each hold the words; keep one, or rename the others."
        )
    if not (words := [word for row in rows if (word := row.cell(column))]):
        raise UnghostError(
            f"{source} holds no words below the header on line {header.line}; "
            f"fill in the column {name!r}, or list one entry a line in a .txt file."
        )
    targets = [cell for cell in header.cells if _TARGETS.fullmatch(column_name(cell))]
    if targets and column_name(name).startswith("distractor"):
        _warn(
            f"{source}: column {targets[0]!r} is ignored, so all prompts share these distractors; "
            'to give each its own, write JSON such as {"cat": ["dog"]}.'
        )
    elif len(header.filled) > 1 and all(word.isdecimal() for word in words):
        _warn(
            f"{source}: column {name!r} is read, and holds only numbers; "
            "if the words are in another, call that one 'word'."
        )
    return words


def _unnamed_column(rows: list[Row], source: str, doubtful: Row | None = None) -> list[str]:
    """Without a header: a lone row or column, or the only column that holds more than ids."""
    if len(rows) > 1 and any(len(row.filled) > 1 for row in rows):
        return _column_beside_ids(rows, source)
    words = [cell for row in rows for cell in row.filled]
    if len(rows) > 1 and words[0][0].isupper() and not any(w[0].isupper() for w in words[1:]):
        doubtful = doubtful or rows[0]
    if doubtful:
        _warn(
            f"{source}, line {doubtful.line}: {doubtful.filled[0]!r} is read as an entry; if it is "
            "a heading, put 'word' above the first entry and delete what comes before."
        )
    return words


def _column_beside_ids(rows: list[Row], source: str) -> list[str]:
    start = next((i for i, row in enumerate(rows) if any(map(is_id, row.cells))), 0)
    above, body = rows[:start], rows[start:]
    columns = {i for row in body for i, cell in enumerate(row.cells) if cell and not is_id(cell)}
    column = min(columns, default=0)
    first_id = next(filter(is_id, body[0].cells), "")
    # A row with text over the ids is a header in other words. One without may be an entry.
    is_entry = [row.filled == [row.cell(column)] and first_id != "0" for row in above[-1:]]
    if len(columns) != 1 or any(is_entry) or sum(len(row.filled) > 1 for row in above) > 1:
        example = next(row for row in rows if len(row.filled) > 1)
        raise UnghostError(
            f"{source}, line {example.line}: cannot tell which column holds the words, or where "
            f"they start; {_HOW_TO_NAME}, or list one entry a line in a .txt file."
        )
    if not re.fullmatch(r"0*[01]([.,]0*)?(E\+00)?|n\d{8}|/[mg]/\w+", first_id):
        _warn(
            f"{source}: the words are read from {body[0].cell(column)!r} on line {body[0].line} "
            f"down, and {first_id!r} is taken for an id; if that is wrong, {_HOW_TO_NAME}."
        )
    return [row.cell(column) for row in body]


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
