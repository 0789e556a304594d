"""From CSV, TSV, JSON, JSONL or Parquet to records: the reader behind word lists and manifests."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from unghost._utils.errors import UnghostError
from unghost.data.text import COMMENT, filled_lines, lines, parse_json, unfenced, without_comments

if TYPE_CHECKING:
    import pyarrow.parquet as pq

_DELIMITERS = "\t;|,"
_NO_DELIMITER = "\x1f"  # read_text refuses control characters, so this splits nothing
HEAD_LINES, _HEAD_CHARACTERS = 30, 10_000
_HINT = re.compile(r'\s*"?sep=([,;\t|])"?[,;\t]*$', re.IGNORECASE | re.MULTILINE)
_TOTAL = re.compile(r"((Grand |Sub-? ?)[Tt]otals?|Totals?|(GRAND |SUB)?TOTALS?):?")
_FIGURE = re.compile(r"[\W\d]*([eE][-+]?\d+)?")
_ID = re.compile(r"[-+#]?\d[\d.,:/ %-]*([eE][-+]?\d+)?|n\d{8}|/[mg]/\w+")

# What a column may hold, and its names, in falling order of how surely they mean it.
_IMAGE = "(image|img|photo|picture)"
_NAMES = {
    "word": (
        r"(prompt|distractor|word|concept|term|phrase)s?|quer(y|ies)|vocabulary",
        r"((class|label|category|display|object) ?)?names?",
        r"(class ?)?labels?|class(es)?|categor(y|ies)|objects?|text",
    ),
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
Roles = tuple[str, ...]
"""Keys of `_NAMES`, or `named` ones. The first is required, and a bare value stands for it."""
_NAMED = "="


def named(column: str) -> str:
    """The role of the one column that has this name, in any case. A table must have it."""
    return _NAMED + column


class Record(NamedTuple):
    """A cell for each role, as the file has it, or the problem that keeps the row unread."""

    place: str
    cells: dict[str, Any]
    problem: str | None = None
    has_one_prompt: bool = False  # its column is "prompt", and not "prompts"


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def is_comment(self) -> bool:
        return COMMENT.match(",".join(self.cells).rstrip(",")) is not None

    @property
    def is_total(self) -> bool:
        """A spreadsheet's row of sums: "Total", and beside it only figures or empty cells."""
        label, *figures = self.filled
        return _TOTAL.fullmatch(label) is not None and all(map(_FIGURE.fullmatch, figures))


def header_rank(cell: str, role: str = "word") -> int | None:
    """Return how surely a cell names the role's column (0 is best), or None if it does not."""
    name = _plain(cell)
    if role.startswith(_NAMED):
        wanted = role.removeprefix(_NAMED)
        return int(cell != wanted) if name == _plain(wanted) else None
    return next((i for i, names in enumerate(_NAMES[role]) if re.fullmatch(names, name)), None)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name.lower()).strip(" :*#").removesuffix("(s)").strip()


def is_id(cell: str) -> bool:
    """Tell whether a cell is a number or a dataset's class id."""
    return _ID.fullmatch(cell) is not None


@lru_cache(maxsize=256)  # JSON names its columns again in every record
def find_columns(names: tuple[str, ...], roles: Roles, source: str) -> dict[str, str]:
    """Return the name of the column of each role that has one."""
    found = {}
    for role in roles:
        ranks = [(name, rank) for name in names if (rank := header_rank(name, role)) is not None]
        best = [name for name, rank in ranks if rank == min(rank for _, rank in ranks)]
        if len(best) > 1:
            raise UnghostError(
                f"{source}: columns {' and '.join(map(repr, best))} could each hold the "
                f"{role.removeprefix(_NAMED)}s; keep one, or rename the others."
            )
        if best:
            found[role] = best[0]
    if "word" in found and (owners := _owners(names, found["word"])):
        raise UnghostError(
            f"{source} pairs {found['word']!r} with {owners[0]!r}, but a table is one list for all "
            f'prompts; delete {owners[0]!r} or, to give each its own, write {{"cat": ["dog"]}}.'
        )
    return found


def _owners(names: tuple[str, ...], words: str) -> list[str]:
    """The columns that would say whose distractor each word is."""
    of_distractors = words.lower().startswith("distractor")
    targets = [name for name in names if name.lower().startswith("target")]
    return targets or [name for name in names if of_distractors and header_rank(name)]


def no_column(names: Sequence[str], role: str, source: str) -> UnghostError:
    return UnghostError(
        f"{source} has no column of {role}s among {list(names)!r:.200}; "
        f"add a header that calls it {role!r}."
    )


def require_named(names: Sequence[str], roles: Roles, source: str) -> None:
    if lacking := _lacking(find_columns(tuple(names), roles, source), roles):
        raise UnghostError(f"{source} has no column {lacking!r}; name one of {list(names)!r:.200}.")


def _lacking(found: dict[str, str], roles: Roles) -> str | None:
    required = (role for role in roles if role == roles[0] or role.startswith(_NAMED))
    return next((role.removeprefix(_NAMED) for role in required if role not in found), None)


def is_singular(columns: dict[str, str]) -> bool:
    return not columns.get("prompt", "").lower().rstrip(" :*#)").endswith("s")


def _record(place: str, value: Any, roles: Roles, source: str) -> Record:
    if not isinstance(value, dict):
        return Record(place, {roles[0]: value})
    columns = find_columns(tuple(value), roles, source)
    if lacking := _lacking(columns, roles):
        return Record(place, {}, f"it has no key {lacking!r} among {list(value)!r:.200}")
    cells = {role: value[name] for role, name in columns.items()}
    return Record(place, cells, None, is_singular(columns))


def json_records(document: Any, roles: Roles, source: str) -> Iterator[Record]:
    """Read a list, or an object that holds one list."""
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        document = lists[0] if len(lists) == 1 else None
    if not isinstance(document, list):
        raise UnghostError(
            f"{source} does not hold exactly one list of {roles[0]}s; "
            f'write it as ["..."] or [{{"{roles[0]}": "..."}}].'
        )
    return (_record(f"item {n}", value, roles, source) for n, value in enumerate(document, 1))


def json_line_records(text: str, roles: Roles, source: str) -> Iterator[Record]:
    for number, line in filled_lines(without_comments(text)):
        value = parse_json(line.rstrip().removesuffix(","), source, in_prose=False, line=number)
        yield _record(f"line {number}", value, roles, source)


def parquet_records(file: "pq.ParquetFile", roles: Roles, source: str) -> Iterator[Record]:
    names = file.schema_arrow.names
    if roles[0] not in (columns := find_columns(tuple(names), roles, source)):
        raise no_column(names, roles[0], source)
    require_named(names, roles, source)
    batches = file.iter_batches(columns=list(columns.values()))
    for number, row in enumerate((row for b in batches for row in b.to_pylist()), 1):
        yield _record(f"row {number}", row, roles, source)


def csv_records(header: Row, rows: Iterable[Row], roles: Roles, source: str) -> Iterator[Record]:
    require_named(header.cells, roles, source)
    names = find_columns(tuple(header.cells), roles, source)
    columns = {role: header.cells.index(name) for role, name in names.items()}
    width = max(i for i, name in enumerate(header.cells, 1) if name)
    for line, cells in rows:
        if any(cells[width:]):
            problem = "it has more cells than the header; quote a cell that holds the delimiter"
            yield Record(f"line {line}", {}, problem)
        elif cells != header.cells:  # which repeats where files were joined end to end
            cells = cells + [""] * (width - len(cells))
            wanted = {role: cells[i] for role, i in columns.items()}
            yield Record(f"line {line}", wanted, None, is_singular(names))


def read_csv(
    text: str,
    source: str,
    is_header: Callable[[Row], bool],
    is_body: Callable[[Row], bool] = lambda row: False,
) -> tuple[list[Row], Row | None, Iterator[Row]]:
    """Return the titles, the header if there is one, and the other rows that are not blank.

    The header, which also tells the delimiter, is the widest row that `is_header` accepts, above
    any that `is_body` accepts: a title may use a column's name too, but is narrower.
    """
    text, delimiters = unfenced(text), _DELIMITERS
    # Further down, a comment may be a row, or a line of a quoted cell.
    first = next((n for n, line in filled_lines(text) if not COMMENT.match(line)), 1)
    text = "\n" * (first - 1) + text.split("\n", first - 1)[-1]
    if hint := _HINT.match(text):  # Excel's "sep=;"
        text, delimiters = "\n" * hint[0].count("\n") + text[hint.end() :], hint[1]
    filled = ((n, line) for n, line in filled_lines(text) if line.strip(_DELIMITERS + '" '))
    head = list(islice(filled, HEAD_LINES))
    splits = {d: [_split(number, line, d) for number, line in head] for d in delimiters}

    candidates = []
    for index in range(len(head)):
        if any(is_body(rows[index]) for rows in splits.values()):
            break
        for delimiter, rows in splits.items():
            row, below = rows[index], rows[index + 1 :]
            # Below the first line, "name, tag" is no header unless the rows under it split too.
            fits = index == 0 or len(row.cells) == 1 or 2 * _count_split(below) > len(below)
            if fits and not row.is_comment and is_header(row):
                candidates.append((len(row.filled), -index, len(row.cells), delimiter))
    if not candidates:
        if len(head) == 1 and sum(_count_split(splits[d]) for d in splits) > 1:
            raise UnghostError(
                f"{source} has one row, with more than one kind of delimiter; put each entry on "
                "its own line."
            )
        return [], None, _rows(text, 1, max(splits, key=lambda d: _count_split(splits[d])), source)

    _, earliness, width, delimiter = max(candidates)
    index = -earliness
    if width == 1:
        delimiter = _NO_DELIMITER  # under a lone header, a comma is part of the entry
    # Titles are parsed a line at a time, since their quotes need not pair up.
    titles = [_split(number, line, delimiter) for number, line in head[:index]]
    body = _rows(text, head[index][0], delimiter, source)
    return titles, next(body), body


def _split(number: int, line: str, delimiter: str) -> Row:
    (cells,) = csv.reader([line[:_HEAD_CHARACTERS]], delimiter=delimiter, skipinitialspace=True)
    return Row(number, [cell.strip() for cell in cells])


def _count_split(rows: list[Row]) -> int:
    return sum(len(row.cells) > 1 for row in rows)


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
