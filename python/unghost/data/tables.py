"""CSV and TSV as spreadsheets save them: the one reader behind word lists and manifests."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from unghost._utils.errors import UnghostError
from unghost.data.text import filled_lines, lines, without_comments

_DELIMITERS = "\t;|,"
_NO_DELIMITER = "\x1f"  # read_text refuses control characters, so this splits nothing
_HEAD_LINES, _HEAD_CHARACTERS = 30, 10_000
_HINT = re.compile(r'\s*"?sep=([,;\t|])"?[,;\t]*$', re.IGNORECASE | re.MULTILINE)
_TOTAL = re.compile(r"((Grand |Sub-? ?)[Tt]otals?|Totals?|(GRAND |SUB)?TOTALS?):?")
_FIGURE = re.compile(r"[\W\d]*([eE][-+]?\d+)?")
_ID = re.compile(r"[-+#]?\d[\d.,:/ %-]*([eE][-+]?\d+)?|n\d{8}|/[mg]/\w+")
# Names of the column of words, in falling order of how surely they mean it.
_WORD_HEADERS = (
    r"(prompt|distractor|word|concept|term|phrase)s?|quer(y|ies)|vocabulary",
    r"((class|label|category|display|object) ?)?names?",
    r"(class ?)?labels?|class(es)?|categor(y|ies)|objects?|text",
)


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def is_total(self) -> bool:
        """A spreadsheet's row of sums: "Total", and beside it only figures or empty cells."""
        label, *figures = self.filled
        named = len(self.cells) > 1 and _TOTAL.fullmatch(label) is not None
        return named and all(map(_FIGURE.fullmatch, figures))


class Table(NamedTuple):
    titles: list[Row]
    """What stands above the header."""
    header: Row | None
    rows: Iterator[Row]
    """Those below the header, or all if there is none. No row is blank."""


def read_table(
    text: str,
    source: str,
    is_header: Callable[[Row], bool],
    is_body: Callable[[Row], bool] = lambda row: False,
) -> Table:
    """Find the header among the first lines, and with it the delimiter.

    The header is the widest row that `is_header` accepts, above any that `is_body` accepts: a title
    may use a column's name too, but is narrower. `source` names the text in errors.
    """
    text, delimiters = without_comments(text), _DELIMITERS
    if hint := _HINT.match(text):  # Excel's "sep=;"
        text, delimiters = "\n" * hint[0].count("\n") + text[hint.end() :], hint[1]
    filled = ((n, line) for n, line in filled_lines(text) if line.strip(_DELIMITERS + '" '))
    head = list(islice(filled, _HEAD_LINES))
    splits = {d: [_split(number, line, d) for number, line in head] for d in delimiters}

    candidates = []
    for index in range(len(head)):
        if any(is_body(rows[index]) for rows in splits.values()):
            break
        for delimiter, rows in splits.items():
            # Below the first line, "name, tag" is no header unless the rows under it split too.
            fits = index == 0 or len(rows[index].cells) == 1 or _mostly_split(rows[index + 1 :])
            if fits and is_header(rows[index]):
                rank = len(rows[index].filled), -index, len(rows[index].cells)
                candidates.append((rank, index, delimiter))
    if not candidates:
        delimiter = max(splits, key=lambda d: sum(len(row.cells) > 1 for row in splits[d]))
        return Table([], None, _rows(text, 1, delimiter, source))

    _, index, delimiter = max(candidates)
    if len(splits[delimiter][index].cells) == 1:
        delimiter = _NO_DELIMITER  # under a lone header, a comma is part of the entry
    # Titles are parsed a line at a time, since their quotes need not pair up.
    titles = [_split(number, line, delimiter) for number, line in head[:index]]
    body = _rows(text, head[index][0], delimiter, source)
    return Table(titles, next(body), body)


def column_name(cell: str) -> str:
    """Return a header in lower case, with single spaces between its words."""
    return re.sub(r"[\s_-]+", " ", cell.lower()).strip(" :*")


def header_rank(cell: str) -> int | None:
    """Return how surely a cell names the column of words (0 is best), or None if it does not."""
    name = column_name(cell)
    return next((i for i, names in enumerate(_WORD_HEADERS) if re.fullmatch(names, name)), None)


def is_id(cell: str) -> bool:
    """Tell whether a cell is a number or a dataset's class id."""
    return _ID.fullmatch(cell) is not None


def _split(number: int, line: str, delimiter: str) -> Row:
    (cells,) = csv.reader([line[:_HEAD_CHARACTERS]], delimiter=delimiter, skipinitialspace=True)
    return Row(number, [cell.strip() for cell in cells])


def _mostly_split(rows: list[Row]) -> bool:
    return 2 * sum(len(row.cells) > 1 for row in rows) > len(rows)


def _rows(text: str, first_line: int, delimiter: str, source: str) -> Iterator[Row]:
    # A strict reader refuses spaces after a closing quote.
    text = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text, flags=re.MULTILINE)
    rest = islice(lines(text), first_line - 1, None)
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cell.strip(",;|") for cell in cells):
                yield Row(line, cells)
            line = first_line + reader.line_num
    except csv.Error as error:
        raise UnghostError(
            f"{source}, line {line}: not valid CSV ({error}); check the quotes on that line."
        ) from None
