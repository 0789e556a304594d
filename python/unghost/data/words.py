"""Lists of prompts or distractors, from text, CSV, TSV or JSON files."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

from unghost._utils.errors import UnghostError
from unghost.data import tables
from unghost.data.files import describe
from unghost.data.tables import Record, Row, header_rank, is_id
from unghost.data.text import filled_lines, parse_json, read_text, without_comments

_ROLES = ("word",)
_STARTS_AS_JSON = re.compile(r"\s*[\[{][\s\[{]{0,200}([\"'\]}]|$)")
_CLASS_ID = re.compile(r"n\d{8}|/[mg]/\w+")  # WordNet's, and Open Images'
# In a lone column, a title ends with the file's last blank line, and one of these follows it.
_HEADING, _MOST_TITLES = re.compile("(prompt|distractor|word)s?", re.IGNORECASE), 3
_HOW_TO_NAME = "start a .csv file with a header that calls their column 'word'"


def read_words(path: str | os.PathLike[str]) -> list[str]:
    """Return a file's entries in order, without duplicates, and spelt as the file has them."""
    return parse_words(read_text(path), path)


def parse_words(text: str, path: str | os.PathLike[str]) -> list[str]:
    """`read_words` for a file that has been read already."""
    source, suffix, bare = describe(path), Path(path).suffix.lower(), without_comments(text)
    lines = [line.strip() for _, line in filled_lines(bare)]
    entries: Iterable[str]
    if not lines:
        entries = []
    elif suffix in (".jsonl", ".ndjson"):
        entries = _words(tables.json_line_records(bare, _ROLES, source), source)
    elif suffix == ".json" or _is_json(lines[0]):
        content = parse_json(bare, source)
        if isinstance(content, dict) and all(map(is_id, content)):  # {"0": "cat"}
            content = list(content.values())
        entries = _words(tables.json_records(content, _ROLES, source), source)
    elif suffix in (".csv", ".tsv") or any("\t" in line for line in lines):  # Excel's "Text"
        entries = _table_words(text, suffix, source)
    elif json := next(filter(_is_json, lines), None):
        raise UnghostError(
            f"{source} has both lines of text and JSON ({json[:40]!r}); keep one of the two."
        )
    elif len(lines) > 1 and _may_head_lines(lines):
        raise UnghostError(
            f"{source}: {lines[0]!r:.60} may be a header or an entry; delete it or name the file "
            ".csv or, if it is an entry, move it down."
        )
    else:
        entries = lines

    words = list(dict.fromkeys(filter(None, (" ".join(entry.split()) for entry in entries))))
    if not words:
        raise UnghostError(f"{source} holds no words; list one entry a line.")
    return words


def _words(records: Iterable[Record], source: str) -> Iterator[str]:
    for place, cells, problem, _ in records:
        if problem:
            raise UnghostError(f"{source}, {place}: {problem}.")
        if not isinstance(word := cells["word"], str):
            raise UnghostError(f'{source}, {place} is {word!r:.60}, not a word; write it as "cat".')
        yield word


def _is_json(line: str) -> bool:
    """From end to end, unlike the entry `["stop"] sign`."""
    return bool(_STARTS_AS_JSON.match(line)) and line[-1] in "[]{}\"',"


def _may_head_lines(lines: list[str]) -> bool:
    cells = re.split("[,;]", lines[0])
    if len(cells) == 1:
        return header_rank(lines[0]) == 0
    return _is_header(Row(1, cells)) and all(re.search("[,;]", line) for line in lines)


def _is_header(row: Row) -> bool:
    named = any(header_rank(cell) is not None for cell in row.cells)
    return named and not any(map(is_id, row.cells))


def _table_words(text: str, suffix: str, source: str) -> Iterable[str]:
    titles, header, body = tables.read_csv(text, source, _is_header)
    below = list(body)
    rows = [*titles, header, *below] if header else below
    if all(len(row.filled) == 1 for row in rows):
        return _lone_column(rows, source)
    if header is None:
        if len(rows) == 1 and (suffix == ".csv" or (suffix == ".tsv" and "\t" in text)):
            return rows[0].filled
        if words := _beside_ids(rows):
            return words
    # A title is narrower than the table, and so it is none of its rows.
    elif any(len(row.cells) > 1 for row in below) and not any(
        len(title.filled) >= max(2, len(header.filled)) for title in titles
    ):
        return _named_column(header, below, source)
    raise UnghostError(
        f"{source}, line {next(row for row in rows if len(row.filled) > 1).line}: cannot tell "
        f"which cells hold the words; {_HOW_TO_NAME}, or list one a line, with no tabs, in a .txt."
    )


def _lone_column(rows: list[Row], source: str) -> list[str]:
    """A title and a header look like entries here, so only their place can tell them apart."""
    words = [row.filled[0] for row in rows]
    named = [i for i, row in enumerate(rows[: tables.HEAD_LINES]) if _is_header(row)]
    gaps = [i for i, (a, b) in enumerate(pairwise(rows), 1) if b.line > a.line + 1]
    start = 0
    if gaps and gaps[-1] <= _MOST_TITLES and _HEADING.fullmatch(words[gaps[-1]]):
        start = gaps[-1] + 1
    elif named:
        # "Object" is as likely a thing to look for, and "Prompts" may be a title above "prompt".
        first = words[0].lower()
        doubt = re.fullmatch("objects?|text", first) or (first[-1] == "s" and 1 in named)
        if named[0] or doubt:
            raise UnghostError(
                f"{source}, line {rows[named[0]].line}: cannot tell whether {words[named[0]]!r} is "
                "a header or an entry; put 'word' on the first line, in place of any title."
            )
        start = 1
    for row in rows[start:]:
        if row.is_comment or (start and row.filled[0] == words[start - 1]):
            raise _may_be_no_entry(row, source)
    return words[start:]


def _named_column(header: Row, rows: list[Row], source: str) -> list[str]:
    name = tables.find_columns(tuple(header.cells), _ROLES, source)["word"]
    column = header.cells.index(name)
    for row in rows:
        if (row.is_comment or row.is_total) and any(row.cells[column : column + 1]):
            raise _may_be_no_entry(row, source)
    entries = (row for row in rows if not row.is_comment)
    words = list(_words(tables.csv_records(header, entries, _ROLES, source), source))
    if not any(words):
        raise UnghostError(f"{source} holds no words below the header; fill in {name!r}.")
    if header_rank(name) and "".join(words).isdecimal():
        raise UnghostError(f"{source}: {name!r} holds numbers, which may be ids; {_HOW_TO_NAME}.")
    return words


def _beside_ids(rows: list[Row]) -> list[str] | None:
    """The second of two columns, if the first holds class ids or counts the rows."""
    if len(rows) == 1 or any(len(row.filled) != 2 for row in rows):
        return None
    ids, words = zip(*(row.filled for row in rows), strict=True)
    counts = (tuple(map(str, range(first, first + len(ids)))) for first in (0, 1))
    return list(words) if ids in counts or all(map(_CLASS_ID.fullmatch, ids)) else None


def _may_be_no_entry(row: Row, source: str) -> UnghostError:
    return UnghostError(
        f"{source}, line {row.line}: {row.filled[0]!r:.60} may be an entry, or a comment, a sum or "
        "a header; delete the row or, to keep it, list the words in a .json file."
    )
