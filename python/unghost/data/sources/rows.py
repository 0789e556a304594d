"""The rows of a manifest, from each of its formats."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from unghost._utils.errors import UnghostError
from unghost.data.files import open_file, suffix_of
from unghost.data.images import image_suffixes
from unghost.data.sources.columns import Columns, find_columns, names_images, no_image_column
from unghost.data.tables import Row, read_table
from unghost.data.text import filled_lines, merged, without_comments


class Record(NamedTuple):
    """Cells as the file has them, or the problem that keeps the row from being read."""

    place: str
    image: Any = None
    prompts: Any = None
    labels: Any = None
    problem: str | None = None


def text_rows(text: str, source: str, *, is_table: bool) -> Iterator[Record]:
    """Read a table with a header, or else a list of paths. `is_table`: the file is named as one."""
    suffixes = image_suffixes()
    _, header, rows = read_table(
        text,
        source,
        is_header=lambda row: any(map(names_images, row.cells)),
        is_body=lambda row: any(suffix_of(cell) in suffixes for cell in row.cells),
    )
    if header:
        return _table_rows(header.cells, rows, source)
    # With no header, only a column of paths alone can be told for what it is.
    paths = [(number, line.strip()) for number, line in filled_lines(without_comments(text))]
    first = paths[0][1] if paths else ""
    cells = re.split(r"\s*[,;|\t]\s*| (?=\d+$)", first.replace('"', ""))
    is_image = [suffix_of(cell) in suffixes for cell in cells]
    if any(is_image[:-1]) or (is_table and paths and not is_image[-1]):
        raise no_image_column(cells, source)
    # Windows' "Copy as path" adds quotes.
    return (Record(f"line {n}", re.sub('^"(.*)"$', r"\1", path)) for n, path in paths)


def _table_rows(header: list[str], rows: Iterator[Row], source: str) -> Iterator[Record]:
    columns = find_columns(header, source)
    if columns.image is None:
        raise no_image_column(header, source)
    width = max(i for i, name in enumerate(header, 1) if name)
    for row in rows:
        # A header repeats where files were joined end to end, or under a title that reads as one.
        if row.is_total or ("." not in (image := row.cell(columns.image)) and names_images(image)):
            continue
        if any(row.cells[width:]):
            problem = "it has more cells than the header; quote a cell that holds the delimiter"
            yield Record(f"line {row.line}", problem=problem)
        else:
            yield _row(f"line {row.line}", row.cells, columns)


def _row(place: str, cells: Sequence[Any], columns: Columns) -> Record:
    return Record(place, *(cells[i] if i is not None and i < len(cells) else None for i in columns))


def json_line_rows(text: str, source: str) -> Iterator[Record]:
    for number, line in filled_lines(without_comments(text)):
        try:
            record = json.loads(line.strip().removesuffix(","), object_pairs_hook=merged)
        except UnghostError as error:
            yield Record(f"line {number}", problem=str(error))
        except (ValueError, RecursionError) as error:
            problem = f"it is not valid JSON ({getattr(error, 'msg', 'too deep or too long')})"
            yield Record(f"line {number}", problem=f"{problem}; write one whole record a line")
        else:
            yield _record_row(f"line {number}", record, source)


def json_rows(document: Any, source: str) -> Iterable[Record]:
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


def _record_row(place: str, record: Any, source: str) -> Record:
    if not isinstance(record, dict):
        return Record(place, record)
    columns = find_columns(record, source)
    if columns.image is None:
        return Record(place, problem=f"it has no key 'image' among {list(record)!r:.200}")
    return _row(place, list(record.values()), columns)


def parquet_rows(path: str, source: str) -> Iterator[Record]:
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
