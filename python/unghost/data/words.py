"""Lists of prompts or distractors, from text, CSV, TSV or JSON files."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from unghost._utils.errors import UnghostError
from unghost.data import tables
from unghost.data.files import describe, warn
from unghost.data.tables import Record, Row, header_rank, is_id
from unghost.data.text import filled_lines, parse_json, read_text, without_comments

_ROLES = ("word",)
_STARTS_AS_JSON = re.compile(r"\s*[\[{][\s\[{]{0,200}([\"'\]}]|$)")
_MOST_TITLES = 3  # in a lone column, where they look like entries
_HOW_TO_NAME = "add a header row that calls their column 'word'"


def read_words(path: str | os.PathLike[str]) -> list[str]:
    """Return a file's entries in order, without duplicates, and spelt as the file has them."""
    return parse_words(read_text(path), path)


def parse_words(text: str, path: str | os.PathLike[str]) -> list[str]:
    """`read_words` for a file that has been read already."""
    source, suffix = describe(path), Path(path).suffix.lower()
    text = without_comments(text)
    lines = [line.strip() for _, line in filled_lines(text)]
    entries: Iterable[str]
    if not lines:
        entries = []
    elif suffix in (".jsonl", ".ndjson"):
        entries = _words(tables.json_line_records(text, _ROLES, source), source)
    elif suffix in (".csv", ".tsv"):
        entries = _table_words(text, source)
    elif suffix == ".json" or _STARTS_AS_JSON.match(text):
        content = parse_json(text, source)
        if isinstance(content, dict) and all(map(is_id, content)):  # {"0": "cat"}
            content = list(content.values())
        entries = _words(tables.json_records(content, _ROLES, source), source)
    elif sum("\t" in line for line in lines) > len(lines) / 2:
        entries = _table_words(text, source)  # Excel's "Unicode Text" is a TSV named .txt
    else:
        entries = _line_words(lines, source)

    words = list(dict.fromkeys(filter(None, (" ".join(entry.split()) for entry in entries))))
    if not words:
        raise UnghostError(f"{source} holds no words; list one entry a line.")
    return words


def _words(records: Iterable[Record], source: str) -> Iterator[str]:
    for place, cells, problem in records:
        if problem:
            raise UnghostError(f"{source}, {place}: {problem}.")
        if not isinstance(word := cells["word"], str):
            raise UnghostError(f'{source}, {place} is {word!r:.60}, not a word; write it as "cat".')
        yield word


def _line_words(lines: list[str], source: str) -> list[str]:
    """A line is an entry, as it stands."""
    if json := next(filter(_STARTS_AS_JSON.match, lines), None):
        raise UnghostError(
            f"{source} has both lines of text and JSON ({json[:40]!r}); keep one of the two."
        )
    cells = re.split("[,;]", lines[0])
    if len(lines) == 1 and len(cells) > 1:
        warn(f"{source} is read as one entry; if it is a list, put each entry on its own line.")
    elif len(lines) > 1 and any(header_rank(cell) is not None for cell in cells):
        warn(f"{source}: {lines[0]!r} is read as an entry; if it is a header, name the file .csv.")
    return lines


def _is_header(row: Row) -> bool:
    named = any(header_rank(cell) is not None for cell in row.cells)
    return named and not any(map(is_id, row.cells))


def _heads_a_list(row: Row) -> bool:
    """In a lone column, "object" and "text" are as likely things to look for."""
    return _is_header(row) and not re.fullmatch("objects?|text", row.filled[0].lower())


def _table_words(text: str, source: str) -> list[str]:
    titles, header, body = tables.read_csv(text, source, _is_header)
    rows = list(body)
    if rows and rows[-1].is_total and any(len(row.filled) > 1 for row in rows):
        rows.pop()  # only the last: anywhere else, it may be a word
    if header is None:
        return _unnamed_column(rows, source)
    if len(header.filled) > 1:
        if any(len(title.filled) >= len(header.filled) for title in titles):
            return _unnamed_column([*titles, header, *rows], source)
    elif len(titles) > _MOST_TITLES or not _heads_a_list(header):
        warn(
            f"{source}, line {header.line}: {header.filled[0]!r} is read as an entry; if it is "
            "a heading, put 'word' above the first entry and delete what comes before."
        )
        return _unnamed_column([*titles, header, *rows], source)
    else:
        if header.filled[0].lower().endswith("s") and rows and _heads_a_list(rows[0]):
            titles, header, rows = [*titles, header], rows[0], rows[1:]  # the title "Prompts"
        # Only a blank line, in a list that has none, tells a title from an entry for sure.
        is_spaced = bool(rows) and rows[0].line > header.line + 1
        if titles and (is_spaced or header.line == titles[-1].line + 1):
            if header_rank(header.filled[0]):  # "label" and "name" are things to look for too
                raise UnghostError(
                    f"{source}, line {header.line}: cannot tell whether {header.filled[0]!r} is a "
                    "header or an entry; put 'word' on the first line, in place of any title."
                )
            warn(
                f"{source}, line {header.line}: what stands above {header.filled[0]!r} is skipped "
                "as a title; if those are entries, put 'word' on the first line."
            )

    words = list(_words(tables.csv_records(header, rows, _ROLES, source), source))
    name = tables.find_columns(tuple(header.cells), _ROLES, source)["word"]
    if not any(words):
        raise UnghostError(f"{source} holds no words below the header; fill in {name!r}.")
    targets = [c for c in header.cells if re.match("target|class|label", c, re.IGNORECASE)]
    if targets and name.lower().startswith("distractor"):
        warn(
            f"{source}: column {targets[0]!r} is ignored, so all prompts share these distractors; "
            'to give each its own, write JSON such as {"cat": ["dog"]}.'
        )
    elif len(header.filled) > 1 and "".join(words).isdecimal():
        warn(f"{source}: {name!r} holds only numbers; if the words are elsewhere, {_HOW_TO_NAME}.")
    return words


def _unnamed_column(rows: list[Row], source: str) -> list[str]:
    """Without a header: a lone row or column, or the only column that holds more than ids."""
    wide = [row for row in rows if len(row.filled) > 1]
    if len(rows) == 1 or not wide:
        return [cell for row in rows for cell in row.filled]
    start = next((i for i, row in enumerate(rows) if any(map(is_id, row.cells))), 0)
    above, body = rows[:start], rows[start:]
    found = [(i, c) for row in body for i, c in enumerate(row.cells) if c and not is_id(c)]
    first_id = next(filter(is_id, body[0].cells), "")
    # A row with text over the ids is a header in other words. One without may be an entry.
    places = [[i for i, cell in enumerate(row.cells) if cell] for row in above]
    columns = sorted({i for i, _ in found})
    may_be_entry = places[-1:] == [columns] and first_id != "0"
    if len(columns) != 1 or may_be_entry or sum(len(filled) > 1 for filled in places) > 1:
        raise UnghostError(
            f"{source}, line {wide[0].line}: cannot tell which column holds the words, or where "
            f"they start; {_HOW_TO_NAME}, or list one entry a line in a .txt file."
        )
    if not re.fullmatch(r"0*[01]([.,]0*)?(E\+00)?|n\d{8}|/[mg]/\w+", first_id):
        warn(
            f"{source}: the words are read from line {body[0].line} down, and {first_id!r} is "
            f"taken for an id; if that is wrong, {_HOW_TO_NAME}."
        )
    column = columns[0]
    return [row.cells[column] for row in body if column < len(row.cells)]
