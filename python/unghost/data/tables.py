"""Finding the column of words in a CSV or TSV file, as spreadsheets save them."""

import re
import warnings
from typing import NamedTuple

from unghost._utils.errors import UnghostError, UnghostWarning
from unghost.data.delimited import (
    DELIMITERS,
    NO_DELIMITER,
    column_name,
    is_total,
    read_rows,
    take_hint,
)

# Column names, in falling order of how surely they hold the words.
_HEADERS = (
    r"(prompt|distractor|word|concept|term|phrase)s?|quer(y|ies)|vocabulary",
    r"((class|label|category|display|object) ?)?names?",
    r"(class ?)?labels?|class(es)?|categor(y|ies)|objects?|text",
)
_TARGETS = re.compile(r"(target|class|label)(e?s| ?names?)?")
_ID = re.compile(r"[-+#]?\d[\d.,:/ %-]*([eE][-+]?\d+)?|n\d{8}|/[mg]/\w+")
_MAX_TITLE_ROWS = 5


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def header_rank(cell: str) -> int | None:
    """Return how surely a cell names the column of words (0 is best), or None if it does not."""
    name = column_name(cell)
    return next((i for i, names in enumerate(_HEADERS) if re.fullmatch(names, name)), None)


def is_id(cell: str) -> bool:
    """Tell whether a cell is a number or a dataset's class id."""
    return _ID.fullmatch(cell) is not None


def table_words(text: str, source: str) -> list[str]:
    """Return the cells of the column of words, below any title and header."""
    rows = _split(text, source)
    if not rows:
        return []
    if all(len(row.filled) == 1 for row in rows):
        return _single_column(rows, source)
    if len(rows) > 1 and is_total(rows[-1].cells):
        rows.pop()  # only the last: anywhere else, it may be a word
    start = _header_index(rows)
    if start is not None:
        return _named_column(rows[start], rows[start + 1 :], source)
    if len(rows) == 1:
        return [cell for cell in rows[0].filled if not is_id(cell)]
    return _only_text_column(rows, source)


def _split(text: str, source: str) -> list[_Row]:
    # Comments go before quotes are parsed, and leave their line. "#,name" is a header.
    text = re.sub(r"(?m)^ *(#(?![,;\t|]+\"?\w|\d+[,;\t|]).*|\"# .*\"[,;\t]*)$", "", text)
    text, hinted = take_hint(text)
    if hinted:
        return _parse(text, hinted, source)

    parses, errors = [], []
    for delimiter in DELIMITERS:
        try:
            parses.append(_parse(text, delimiter, source))
        except UnghostError as error:
            errors.append(error)
    if not parses:
        raise errors[-1]
    best = max(parses, key=_fit)
    start = _header_index(best)
    if start is not None and len(best[start].cells) == 1:
        # Under a one-column header, a comma is part of the entry.
        return _parse(text, NO_DELIMITER, source)
    if errors and start is None and all(len(row.cells) == 1 for row in best):
        raise errors[-1]  # only the delimiters that split nothing got through
    return best


def _fit(rows: list[_Row]) -> tuple[bool, int]:
    """Score a delimiter: it splits a header, or else the most rows."""
    start = _header_index(rows)
    splits_header = start is not None and len(rows[start].cells) > 1
    return splits_header, sum(len(row.cells) > 1 for row in rows)


def _parse(text: str, delimiter: str, source: str) -> list[_Row]:
    return [
        _Row(line, [" ".join(cell.split()) for cell in cells])
        for line, cells in read_rows(text, delimiter, source)
    ]


def _header_index(rows: list[_Row]) -> int | None:
    """Find the header. Only titles, which are narrower than the table, may stand above it."""
    for index, row in enumerate(rows[: _MAX_TITLE_ROWS + 1]):
        if any(is_id(cell) for cell in row.cells[:1]):
            return None
        named = any(header_rank(cell) is not None for cell in row.cells)
        if named and not any(map(is_id, row.cells)):
            width = len(row.filled)
            if width == 1 or all(len(above.filled) <= width for above in rows[:index]):
                return index
    return None


def _single_column(rows: list[_Row], source: str) -> list[str]:
    words = [row.filled[0] for row in rows]
    start = _header_index(rows)
    if start is None:
        title = len(rows) > 1 and _is_title(words[0]) and not any(map(_is_title, words[1:]))
        doubt = 0 if title else None
    elif all(map(_is_title, words[:start])) and not (
        start and all(map(_is_title, words[start + 1 :]))
    ):
        return words[start + 1 :]
    else:
        doubt = start  # "label" and "text" are also things to look for
    if doubt is not None:
        warnings.warn(
            f"{source}, line {rows[doubt].line}: {words[doubt]!r} is read as an entry; if it is "
            "a heading, put 'word' above the first entry and delete what comes before.",
            UnghostWarning,
            stacklevel=2,
        )
    return words


def _is_title(cell: str) -> bool:
    return cell[0].isupper()


def _named_column(header: _Row, body: list[_Row], source: str) -> list[str]:
    body = [row for row in body if row.cells != header.cells]  # files joined end to end
    for row in body:
        if any(row.cells[len(header.cells) :]):
            raise UnghostError(
                f"{source}, line {row.line} has more cells than the header; "
                "put quotes around an entry that holds the delimiter."
            )
    ranks = {
        column: rank
        for column, cell in enumerate(header.cells)
        if (rank := header_rank(cell)) is not None and not _holds_numbers(body, column)
    }
    if not ranks:
        if body and all(is_id(cell) for row in body for cell in row.filled):
            raise UnghostError(
                f"{source} holds no words below the header on line {header.line}; "
                "fill in the column of words."
            )
        return _only_text_column(body, source) if body else []
    columns = [column for column, rank in ranks.items() if rank == min(ranks.values())]
    if len(columns) > 1:
        names = " and ".join(repr(header.cells[column]) for column in columns)
        raise UnghostError(
            f"{source}, line {header.line}: columns {names} could each hold the words; "
            "keep one, or rename the others."
        )
    _warn_of_targets(header, columns[0], source)
    return [row.cell(columns[0]) for row in body]


def _warn_of_targets(header: _Row, column: int, source: str) -> None:
    """A table of targets and their distractors would pass for one list of distractors."""
    targets = [cell for cell in header.cells if _TARGETS.fullmatch(column_name(cell))]
    if targets and column_name(header.cells[column]).startswith("distractor"):
        warnings.warn(
            f"{source}: column {targets[0]!r} is ignored, so all prompts share these distractors; "
            'to give each its own, write JSON such as {"cat": ["dog"]}.',
            UnghostWarning,
            stacklevel=2,
        )


def _holds_numbers(rows: list[_Row], column: int) -> bool:
    cells = [cell for row in rows if (cell := row.cell(column))]
    return all(is_id(cell) and not cell.startswith("n") for cell in cells)


def _only_text_column(rows: list[_Row], source: str) -> list[str]:
    """Read a table without a known header, if all its columns but one hold ids."""
    # What stands above the first id is a title, or a header in other words.
    start = next((i for i, row in enumerate(rows) if any(map(is_id, row.cells))), 0)
    body = rows[start:] if start <= _MAX_TITLE_ROWS else rows
    columns = {i for row in body for i, cell in enumerate(row.cells) if cell and not is_id(cell)}
    if len(columns) != 1:
        example = next((row for row in body if len(row.filled) > 1), body[0])
        raise UnghostError(
            f"{source}, line {example.line}: cannot tell which column holds the words; "
            "add a header row that calls it 'word', or list one entry a line in a .txt file."
        )
    # Ids that count from 0 or 1 show that no entry stands above them.
    if len(body) < len(rows) and not any(re.fullmatch("0*[01]", c) for c in body[0].cells):
        warnings.warn(
            f"{source}: the rows above line {body[0].line} have no id and are read as headings; "
            "if they are entries, add a header row that calls their column 'word'.",
            UnghostWarning,
            stacklevel=2,
        )
    column = columns.pop()
    return [row.cell(column) for row in body]
