"""The rows of a manifest, from each of its formats."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from unghost._utils.errors import UnghostError
from unghost.data.delimited import DELIMITERS, NO_DELIMITER, is_total, lines, read_rows, take_hint
from unghost.data.files import open_file, suffix_of
from unghost.data.images import image_suffixes
from unghost.data.sources.columns import Columns, find_columns, names_images, no_image_column

_MAX_TITLE_LINES = 30
_COMMENT = re.compile(r"(#|//)(\s|$)|```\w*$")


class Row(NamedTuple):
    """Cells as the file has them, or the problem that keeps the row from being read."""

    place: str
    image: Any = None
    prompts: Any = None
    labels: Any = None
    problem: str | None = None


def text_rows(text: str, source: str, *, is_table: bool) -> Iterator[Row]:
    """Read a table with a header, or else a list of paths. `is_table`: the file is named as one."""
    text, hinted = take_hint(text)
    head = list(islice(_filled_lines(text), _MAX_TITLE_LINES))
    suffixes = image_suffixes()
    if header := _find_header(head, hinted or DELIMITERS, suffixes):
        number, delimiter = header
        # A title's quotes need not pair up.
        body = "\n" * (number - 1) + text.split("\n", number - 1)[-1]
        return _table_rows(read_rows(body, delimiter, source), source)
    # With no header, only a column of paths alone can be told for what it is.
    first = head[0][1] if head else ""
    cells = re.split(r"\s*[,;|\t]\s*| (?=\d+$)", first.replace('"', ""))
    is_image = [suffix_of(cell) in suffixes for cell in cells]
    if any(is_image[:-1]) or (is_table and head and not is_image[-1]):
        raise no_image_column(cells, source)
    # Windows' "Copy as path" adds quotes.
    return (Row(f"line {n}", re.sub('^"(.*)"$', r"\1", line)) for n, line in _filled_lines(text))


def _filled_lines(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines(text), 1):
        if (line := line.strip()) and not _COMMENT.match(line):
            yield number, line


def _find_header(
    head: list[tuple[int, str]], delimiters: str, suffixes: frozenset[str]
) -> tuple[int, str] | None:
    """The header's line and the delimiter. A title may say "Images" too, but is narrower."""
    best, best_width = None, 0
    for number, line in head:
        splits = {delimiter: _cells(line, delimiter) for delimiter in delimiters}
        if any(suffix_of(cell) in suffixes for cells in splits.values() for cell in cells):
            break  # the body has begun
        for delimiter, cells in splits.items():
            width = sum(map(bool, cells))
            if (width > best_width or best_width == 1) and any(map(names_images, cells)):
                # Under a one-column header, a comma is part of the path.
                splitting = any(d in line for d in delimiters)
                best, best_width = (number, delimiter if splitting else NO_DELIMITER), width
    return best


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip().strip('"').strip() for cell in line.split(delimiter)]


def _table_rows(rows: Iterator[tuple[int, list[str]]], source: str) -> Iterator[Row]:
    _, header = next(rows)
    columns = find_columns(header, source)
    if columns.image is None:
        raise no_image_column(header, source)
    width = max(i for i, name in enumerate(header, 1) if name)
    for number, cells in rows:
        if cells == header or (_COMMENT.match(cells[0]) and not any(cells[1:])):
            continue  # a header repeats where files were joined end to end
        if is_total(cells):
            continue
        if any(cells[width:]):
            problem = "it has more cells than the header; quote a cell that holds the delimiter"
            yield Row(f"line {number}", problem=problem)
        else:
            yield _row(f"line {number}", cells, columns)


def _row(place: str, cells: Sequence[Any], columns: Columns) -> Row:
    return Row(place, *(cells[i] if i is not None and i < len(cells) else None for i in columns))


def json_line_rows(text: str, source: str) -> Iterator[Row]:
    for number, line in _filled_lines(text):
        try:
            record = json.loads(line.removesuffix(","))
        except (ValueError, RecursionError) as error:
            problem = f"it is not valid JSON ({getattr(error, 'msg', 'too deep or too long')})"
            yield Row(f"line {number}", problem=f"{problem}; write one whole record a line")
        else:
            yield _record_row(f"line {number}", record, source)


def json_rows(document: Any, source: str) -> Iterable[Row]:
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        if any(names_images(key) and isinstance(v, str) for key, v in document.items()):
            document = [document]
        elif len(lists) == 1:
            document = lists[0]
    if not isinstance(document, list):
        raise UnghostError(
            f"{source} is neither a COCO file nor one list of images; "
            'write it as [{"image": "a.jpg"}].'
        )
    return (_record_row(f"item {n}", record, source) for n, record in enumerate(document, 1))


def _record_row(place: str, record: Any, source: str) -> Row:
    if not isinstance(record, dict):
        return Row(place, record)
    columns = find_columns(record, source)
    if columns.image is None:
        return Row(place, problem=f"it has no key 'image' among {list(record)!r:.200}")
    return _row(place, list(record.values()), columns)


def parquet_rows(path: str, source: str) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with open_file(path) as stream, pq.ParquetFile(stream) as file:
            names = file.schema_arrow.names
            columns = find_columns(names, source)
            if columns.image is None:
                raise no_image_column(names, source)
            kind = file.schema_arrow.field(columns.image).type
            if pa.types.is_struct(kind) or pa.types.is_binary(kind):
                raise UnghostError(
                    f"{source}: column {names[columns.image]!r} holds images, not their paths; "
                    "save them as files or tar shards, and pass those."
                )
            wanted = [names[i] for i in columns if i is not None]
            columns, number = find_columns(wanted, source), 0
            for batch in file.iter_batches(columns=wanted):
                for cells in zip(*(batch[name].to_pylist() for name in wanted), strict=True):
                    number += 1
                    yield _row(f"row {number}", cells, columns)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = " ".join(str(error).split())
        raise UnghostError(
            f"{source} is not a readable Parquet file ({reason}); copy or export it again."
        ) from error
