"""Manifests: files that list images, each with its own prompts and labels if wanted."""

import os
import re
import unicodedata
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from unghost._utils.errors import UnghostError, UnghostWarning
from unghost._utils.storage import is_url
from unghost.data.datasets.base import Skipped
from unghost.data.files import describe, open_file, suffix_of
from unghost.data.sources.base import Item, Source, distinct_labels, escaped, tidy
from unghost.data.sources.coco import is_coco, open_coco
from unghost.data.sources.columns import entries
from unghost.data.sources.rows import Record, json_line_rows, json_rows, parquet_rows, text_rows
from unghost.data.text import parse_json, read_text

SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".pq")
MAX_MANIFEST_BYTES = 2**30

_RECORD_A_LINE = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")
_WHOLE_DOCUMENT = re.compile(r"\s*(\[|\{[ \t]*\n)")


def open_manifest(path: str, image_root: str | None) -> Source:
    """Open a manifest, or a COCO file."""
    shown, suffix = describe(path), suffix_of(path)
    with open_file(path, regular=True) as stream:
        if os.fstat(stream.fileno()).st_size > MAX_MANIFEST_BYTES:
            raise UnghostError(
                f"{shown} is over the limit of {MAX_MANIFEST_BYTES >> 20} MiB for a manifest; "
                "split it, or drop the columns that are not needed."
            )
    rows: Iterable[Record]
    if suffix in (".parquet", ".pq"):
        rows = parquet_rows(path, shown)
    else:
        # Accents stay as they are, since file systems tell their two spellings apart.
        text = read_text(path, limit=MAX_MANIFEST_BYTES, compose=False)
        if "json" not in suffix:
            rows = text_rows(text, shown, is_table=suffix != ".txt")
        elif _is_json_lines(text, suffix):
            rows = json_line_rows(text, shown)
        elif is_coco(document := parse_json(text, shown)):
            del text
            return open_coco(Path(os.path.abspath(path)), document, image_root)
        else:
            rows = json_rows(document, shown)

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


def _merge(rows: Iterable[Record], name: str) -> tuple[list[Item], list[Skipped]]:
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


def _item(row: Record) -> Item:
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
