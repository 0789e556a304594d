"""Manifests and COCO files: lists of images, each with its own prompts and labels if wanted."""

import json
import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from unghost._utils.errors import UnghostError, UnghostWarning
from unghost._utils.storage import is_url
from unghost.data.datasets.base import Skipped
from unghost.data.datasets.coco import Instances, image_folder
from unghost.data.files import describe, open_file, suffix_of
from unghost.data.images import image_suffixes
from unghost.data.sources.base import Item, Source, distinct_labels, escaped, tidy
from unghost.data.sources.columns import (
    Columns,
    entries,
    find_columns,
    names_images,
    no_image_column,
)
from unghost.data.tables import Row, read_table
from unghost.data.text import filled_lines, merged, parse_json, read_text, without_comments

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".pq")
MAX_MANIFEST_BYTES = 2**30

_RECORD_A_LINE = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")
_WHOLE_DOCUMENT = re.compile(r"\s*(\[|\{[ \t]*\n)")


class _Record(NamedTuple):
    """Cells as the file has them, or the problem that keeps the row from being read."""

    place: str
    image: Any = None
    prompts: Any = None
    labels: Any = None
    problem: str | None = None


def open_manifest(path: str, image_root: str | None) -> Source:
    """Open a manifest, or a COCO file."""
    shown, suffix = describe(path), suffix_of(path)
    with open_file(path, regular=True) as stream:
        if os.fstat(stream.fileno()).st_size > MAX_MANIFEST_BYTES:
            raise UnghostError(
                f"{shown} is over the limit of {MAX_MANIFEST_BYTES >> 20} MiB for a manifest; "
                "split it, or drop the columns that are not needed."
            )
    rows: Iterable[_Record]
    if suffix in (".parquet", ".pq"):
        rows = _parquet_rows(path, shown)
    else:
        # Accents stay as they are, since file systems tell their two spellings apart.
        text = read_text(path, limit=MAX_MANIFEST_BYTES, compose=False)
        if "json" not in suffix:
            rows = _text_rows(text, shown, is_table=suffix != ".txt")
        elif _is_json_lines(text, suffix):
            rows = _json_line_rows(text, shown)
        elif _is_coco(document := parse_json(text, shown)):
            del text
            return _open_coco(Path(os.path.abspath(path)), document, image_root)
        else:
            rows = _json_rows(document, shown)

    items, skipped = _merge(rows, escaped(os.path.basename(path)))
    if image_root and items and all(os.path.isabs(i.file) or is_url(i.file) for i in items):
        raise UnghostError(
            f"{shown} has no relative paths, so it has no use for a folder of images "
            "(image_root, --images); leave that out."
        )
    classes = distinct_labels(items)
    _warn_of_odd_labels(classes, shown)
    return Source(image_root or os.path.dirname(os.path.abspath(path)), items, classes, skipped)


def _is_json_lines(text: str, suffix: str) -> bool:
    """Each of the two is often saved under the other's suffix."""
    if suffix == ".json":
        return _RECORD_A_LINE.match(text) is not None
    return _WHOLE_DOCUMENT.match(text) is None


def _merge(rows: Iterable[_Record], name: str) -> tuple[list[Item], list[Skipped]]:
    """Make one item of all the rows that name an image."""
    items: dict[str, Item] = {}
    skipped = []
    # Gathered apart, since a new tuple for each of an image's 1,000 rows would be quadratic.
    more_prompts: dict[str, list[str]] = {}
    for row in rows:
        try:
            item = _item(row)
        except UnghostError as error:
            skipped.append(Skipped(f"{name}, {row.place}", str(error)))
            continue
        first = items.setdefault(item.id, item)
        if first is not item:
            if item.prompts:
                more_prompts.setdefault(item.id, []).extend(item.prompts)
            if item.labels not in (None, first.labels):
                labels = tuple(dict.fromkeys((*(first.labels or ()), *(item.labels or ()))))
                items[item.id] = replace(first, labels=labels)
    for id, more in more_prompts.items():
        items[id] = replace(items[id], prompts=tuple(dict.fromkeys((*items[id].prompts, *more))))
    return list(items.values()), skipped


def _item(row: _Record) -> Item:
    if row.problem:
        raise UnghostError(row.problem)
    if not isinstance(row.image, str | None):
        raise UnghostError(f"{row.image!r:.60} is not a path; give the image's file name as text")
    if not (file := (row.image or "").strip()):
        raise UnghostError("it names no image")
    if not is_url(file):
        file = tidy(file.replace("\\", "/"))
    id = escaped(unicodedata.normalize("NFC", file))
    file = os.path.expanduser(file) if file.startswith("~/") else file
    return Item(id, file, None, entries(row.prompts) or (), entries(row.labels))


def _warn_of_odd_labels(classes: tuple[str, ...], shown: str) -> None:
    names = set(classes)
    if classes and all(name.lstrip("-").isdecimal() for name in classes):
        doubt = "its labels are numbers, which match no prompt; write the classes' names"
    elif joined := next(
        (c for c in classes if "," in c and any(p.strip() in names for p in c.split(","))), None
    ):
        doubt = f"{joined!r} is read as one label; if it is several, put ; between them"
    else:
        return
    warnings.warn(f"{shown}: {doubt}.", UnghostWarning, stacklevel=4)


def _text_rows(text: str, source: str, *, is_table: bool) -> Iterator[_Record]:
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
    return (_Record(f"line {n}", re.sub('^"(.*)"$', r"\1", path)) for n, path in paths)


def _table_rows(header: list[str], rows: Iterator[Row], source: str) -> Iterator[_Record]:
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
            yield _Record(f"line {row.line}", problem=problem)
        else:
            yield _row(f"line {row.line}", row.cells, columns)


def _row(place: str, cells: Sequence[Any], columns: Columns) -> _Record:
    return _Record(
        place, *(cells[i] if i is not None and i < len(cells) else None for i in columns)
    )


def _json_line_rows(text: str, source: str) -> Iterator[_Record]:
    for number, line in filled_lines(without_comments(text)):
        try:
            record = json.loads(line.strip().removesuffix(","), object_pairs_hook=merged)
        except UnghostError as error:
            yield _Record(f"line {number}", problem=str(error))
        except (ValueError, RecursionError) as error:
            problem = f"it is not valid JSON ({getattr(error, 'msg', 'too deep or too long')})"
            yield _Record(f"line {number}", problem=f"{problem}; write one whole record a line")
        else:
            yield _record_row(f"line {number}", record, source)


def _json_rows(document: Any, source: str) -> Iterable[_Record]:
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


def _record_row(place: str, record: Any, source: str) -> _Record:
    if not isinstance(record, dict):
        return _Record(place, record)
    columns = find_columns(record, source)
    if columns.image is None:
        return _Record(place, problem=f"it has no key 'image' among {list(record)!r:.200}")
    return _row(place, list(record.values()), columns)


def _parquet_rows(path: str, source: str) -> Iterator[_Record]:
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


def _is_coco(document: Any) -> bool:
    if not (isinstance(document, dict) and isinstance(document.get("images"), list)):
        return False
    if "annotations" in document or "categories" in document:
        return True
    records = (record for record in document["images"][:1] if isinstance(record, dict))
    return any({"id", "file_name", "width", "height"} <= record.keys() for record in records)


def _open_coco(path: Path, document: dict[str, Any], image_root: str | None) -> Source:
    annotations = document.get("annotations") or []
    # Image-info and caption files do not say what is absent.
    labelled = not isinstance(annotations, list) or any(
        isinstance(record, dict) and "category_id" in record for record in annotations
    )
    if not labelled:
        document = {**document, "annotations": [], "categories": document.get("categories") or []}
    instances = Instances(path, document, masks=False)
    skipped = [Skipped(escaped(s.item), s.reason) for s in instances.skipped]
    items = []
    for file, entry in instances.entries.items():
        labels = set()
        for annotation, name, _ in entry.annotations:
            if name is None:
                reason = "its category_id is not among the categories"
                skipped.append(Skipped(escaped(f"{annotation} ({file})"), reason))
            else:
                labels.add(escaped(name))
        items.append(Item(escaped(file), file, labels=tuple(sorted(labels)) if labelled else None))
    root = image_folder(path, tuple(instances.entries), Path(image_root) if image_root else None)
    return Source(str(root), items, tuple(map(escaped, instances.classes)), skipped)
