"""Manifests and COCO files: lists of images, each with its own prompts and labels if wanted."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

from unghost._utils.errors import UnghostError
from unghost._utils.storage import is_url
from unghost.data import tables
from unghost.data.datasets.base import Skipped
from unghost.data.files import address, describe, joined, open_file, size_of, suffix_of
from unghost.data.images import image_suffixes
from unghost.data.remote import is_store, public
from unghost.data.sources.cells import MAYBE_EMPTY, entries, warn_of_numbers
from unghost.data.sources.coco import is_coco, open_coco
from unghost.data.sources.items import Item, Source, distinct_labels, escaped, tidy
from unghost.data.sources.parquet import is_parquet, open_parquet
from unghost.data.sources.statements import TextColumns
from unghost.data.tables import Record, Roles, Row
from unghost.data.text import (
    COMMENT,
    filled_lines,
    parse_json,
    read_text,
    without_comments,
)

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".pq")
MAX_MANIFEST_BYTES = 2**30

_ROLES = ("image", "prompt", "label")
_RECORD_A_LINE = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")
_WHOLE_DOCUMENT = re.compile(r"\s*(\[|\{[ \t]*\n)")


def open_manifest(path: Path, image_root: str | None, texts: TextColumns | None = None) -> Source:
    """Open a manifest, or a COCO file."""
    shown, suffix = describe(path), suffix_of(path.name)
    roles = ("image", *texts.roles) if texts else _ROLES
    with open_file(path, regular=True):
        if size_of(path) > MAX_MANIFEST_BYTES:
            raise UnghostError(
                f"{shown} is over the limit of {MAX_MANIFEST_BYTES >> 20} MiB for a manifest; "
                "split it, or drop the columns that are not needed."
            )
    records: Iterable[Record]
    if is_parquet(path.name):
        records = _parquet_records(path, roles)
    else:
        # Accents stay as they are, since file systems tell their two spellings apart.
        text = read_text(path, limit=MAX_MANIFEST_BYTES, compose=False)
        if "json" not in suffix:
            records = _text_records(text, shown, roles, is_table=suffix != ".txt")
        # JSON and JSONL are often saved under each other's suffix.
        elif _RECORD_A_LINE.match(text) if suffix == ".json" else not _WHOLE_DOCUMENT.match(text):
            records = tables.json_line_records(text, roles, shown)
        elif is_coco(document := parse_json(text, shown)):
            del text
            return open_coco(path, document, image_root, texts)
        else:
            is_record = isinstance(document, dict) and any(
                _names_images(key) and isinstance(value, str) for key, value in document.items()
            )
            records = tables.json_records([document] if is_record else document, roles, shown)

    root = image_root or address(path.parent)
    items, skipped = _merge(records, escaped(path.name), root, texts)
    if image_root and items and all(joined(root, i.file) == i.file for i in items):
        raise UnghostError(
            f"{shown} has no relative paths, so it has no use for a folder of images "
            "(image_root, --images); leave that out."
        )
    classes = distinct_labels(items)
    warn_of_numbers(classes, shown)
    return Source(root, items, classes, skipped)


def _parquet_records(path: Path, roles: Roles) -> Iterator[Record]:
    with open_parquet(path) as file:
        yield from tables.parquet_records(file, roles, describe(path))


def _names_images(cell: str) -> bool:
    return "." not in cell and tables.header_rank(cell, "image") is not None


def _text_records(text: str, source: str, roles: Roles, *, is_table: bool) -> Iterable[Record]:
    """Read a table with a header, or else a list of paths. `is_table`: the file is named as one."""
    suffixes = image_suffixes()
    _, header, rows = tables.read_csv(
        text,
        source,
        is_header=lambda row: any(map(_names_images, row.cells)),
        is_body=lambda row: any(suffix_of(cell) in suffixes for cell in row.cells),
    )
    if header:
        return _table_records(header, rows, source, roles)
    # With no header, only a column of paths alone can be told for what it is.
    paths = [(number, line.strip()) for number, line in filled_lines(without_comments(text))]
    first = paths[0][1] if paths else ""
    cells = re.split(r"\s*[,;|\t]\s*| (?=\d+$)", first.replace('"', ""))
    is_image = [suffix_of(cell) in suffixes for cell in cells]
    if any(is_image[:-1]) or (is_table and paths and not is_image[-1]):
        raise tables.no_column(cells, "image", source)
    # Windows' "Copy as path" adds quotes.
    return (Record(f"line {n}", {"image": re.sub('^"(.*)"$', r"\1", path)}) for n, path in paths)


def _table_records(header: Row, rows: Iterable[Row], source: str, roles: Roles) -> Iterator[Record]:
    suffixes = image_suffixes()

    def is_note(row: Row) -> bool:
        noted = row.is_comment or row.is_total
        return noted and not any(suffix_of(cell) in suffixes for cell in row.cells)

    for record in tables.csv_records(header, filterfalse(is_note, rows), roles, source):
        image, *others = (record.cells.get(role, "") for role in roles)
        if doubtful := next(filter(MAYBE_EMPTY.__contains__, others), None):
            raise UnghostError(
                f"{source}, {record.place}: {doubtful!r} may be a word or a missing value; leave "
                f'such cells empty or, for the word, write ["{doubtful}"].'
            )
        if COMMENT.match(image):
            yield Record(record.place, {}, f"it is a comment; for an image, write ./{image:.60}")
        elif not _names_images(image):  # the header itself, under a title that reads as one
            yield record


def _merge(
    records: Iterable[Record], name: str, root: str, texts: TextColumns | None
) -> tuple[list[Item], list[Skipped]]:
    """Make one item of all the records that name an image, by a relative or an absolute path."""
    folder = public(root).partition("?")[0] if is_url(root) else root
    start = escaped(unicodedata.normalize("NFC", os.path.join(folder, "").replace(os.sep, "/")))
    groups: dict[str, list[Item]] = {}
    skipped = []
    for record in records:
        try:
            item = _item(record, texts)
            groups.setdefault(item.id.removeprefix(start), []).append(item)
        except UnghostError as error:
            skipped.append(Skipped(f"{name}, {record.place}", str(error)))
    return [group[0] if len(group) == 1 else _joined(group) for group in groups.values()], skipped


def _joined(items: list[Item]) -> Item:
    prompts = tuple(dict.fromkeys(prompt for item in items for prompt in item.prompts))
    labels = tuple(dict.fromkeys(label for item in items for label in item.labels or ()))
    labelled = any(item.labels is not None for item in items)
    said = tuple(dict.fromkeys(each for item in items for each in item.statements))
    return replace(items[0], prompts=prompts, labels=labels if labelled else None, statements=said)


def _item(record: Record, texts: TextColumns | None) -> Item:
    image, prompts, labels = map(record.cells.get, _ROLES)
    if not isinstance(image, str | None):
        raise UnghostError(f"{image!r:.60} is not a path; give the image's file name as text")
    if not (file := (image or "").strip()):
        raise UnghostError(record.problem or "it names no image")
    if not is_url(file):
        file = tidy(file.replace("\\", "/"))
    file = public(file) if is_store(file) else file
    id = escaped(unicodedata.normalize("NFC", file))
    file = os.path.expanduser(file) if file.startswith("~/") else file
    if texts:
        return Item(id, file, statements=texts.statements(record.cells))
    own = entries(prompts, whole=record.has_one_prompt) or ()
    return Item(id, file, None, own, entries(labels))
