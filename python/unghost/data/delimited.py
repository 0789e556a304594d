"""The rows of a CSV or TSV file, as spreadsheets save them."""

import csv
import re
from collections.abc import Iterator, Sequence

from unghost._utils.errors import UnghostError

DELIMITERS = "\t;|,"
NO_DELIMITER = "\x1f"  # read_text refuses control characters, so this splits nothing

_HINT = re.compile(r'\s*"?sep=([,;\t|])"?[,;\t]*$', re.IGNORECASE | re.MULTILINE)
_TOTAL = re.compile(r"((Grand |Sub-? ?)[Tt]otals?|Totals?|(GRAND |SUB)?TOTALS?):?")
_FIGURE = re.compile(r"[\W\d]*([eE][-+]?\d+)?")
_LINE = re.compile(r".*\n|.+")


def column_name(cell: str) -> str:
    """Return a header in lower case, with single spaces between its words."""
    return re.sub(r"[\s_-]+", " ", cell.lower()).strip(" :*")


def is_total(cells: Sequence[str]) -> bool:
    """Tell a spreadsheet's row of sums: "Total", and beside it only figures or empty cells."""
    label, *figures = [cell for cell in cells if cell] or [""]
    named = len(cells) > 1 and _TOTAL.fullmatch(label) is not None
    return named and all(map(_FIGURE.fullmatch, figures))


def take_hint(text: str) -> tuple[str, str | None]:
    """Blank Excel's ``sep=;`` line, and return the delimiter that it names."""
    if hint := _HINT.match(text):
        return "\n" * hint[0].count("\n") + text[hint.end() :], hint[1]
    return text, None


def lines(text: str) -> Iterator[str]:
    """Yield the lines with their ends, without a copy of the whole text."""
    return (match[0] for match in _LINE.finditer(text))


def read_rows(text: str, delimiter: str, source: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped cells of each row that is not blank."""
    text = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text, flags=re.MULTILINE)
    reader = csv.reader(lines(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cell.strip(",;|") for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UnghostError(
            f"{source}, line {line}: not valid CSV ({error}); check the quotes on that line."
        ) from None
