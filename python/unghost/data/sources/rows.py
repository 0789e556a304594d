"""Tables that hold their images, as sources: an item for each row, and no image read."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

from unghost._utils.errors import UnghostError
from unghost.data import tables
from unghost.data.datasets.base import Skipped
from unghost.data.files import describe, on_disk
from unghost.data.remote import public
from unghost.data.sources.cells import entries, warn_of_numbers
from unghost.data.sources.columns import Columns, Picture, Table
from unghost.data.sources.items import Item, Source, distinct_labels, escaped, tidy
from unghost.data.sources.parquet import contents, open_parquet
from unghost.data.sources.statements import TextColumns

# As the hub lays shards out: data/train-00000-of-00002.parquet, or default/train/0000.parquet.
_SHARD = re.compile(r"(?:.*/)?([^/]+?)-\d{5}-of-\d{5}[^/]*|(?:.*/)?(train|val\w*|test\w*)[/.][^/]*")


class ParquetTable(Table):
    def __init__(self, root: str, file: str) -> None:
        self.file, self._path = file, on_disk(root, file)
        self.shown = describe(self._path)
        with open_parquet(self._path) as opened:
            schema = opened.schema_arrow
        self.describe_schema(schema)
        self._names = schema.names
        try:
            self.features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
        except (KeyError, TypeError, ValueError):  # another program wrote it
            self.features = {}

    def place(self, row: int) -> str:
        return f"{escaped(self.file)}/{row}"

    def rows(self, pictures: Sequence[str], others: Sequence[str]) -> Iterator[dict[str, Any]]:
        texts = [name for name in pictures if self.kinds[name] == "text"]
        paths = [f"{name}.path" for name in pictures if "path" in self.objects[name]]
        row = 0
        with open_parquet(self._path) as file:
            for group in range(file.num_row_groups):
                filled = {name: self._filled(file, group, name) for name in pictures}
                wanted = list(dict.fromkeys([*others, *texts, *paths]))
                records: Iterable[dict[str, Any]] = repeat(
                    {}, file.metadata.row_group(group).num_rows
                )
                if wanted:
                    batches = file.iter_batches(1024, [group], wanted, use_threads=False)
                    records = (record for batch in batches for record in batch.to_pylist())
                for record in records:
                    yield record | {
                        name: self._picture(name, row, record.get(name), next(filled[name]))
                        for name in pictures
                    }
                    row += 1

    def _filled(self, file: Any, group: int, name: str) -> Iterator[bool]:
        """Whether each row has bytes. The footer spares reading them, unless some have none."""
        if self.kinds[name] == "text":
            return repeat(False)
        facts = file.metadata.row_group(group)
        for column in map(facts.column, range(facts.num_columns)):
            if column.path_in_schema in (name, f"{name}.bytes"):
                counted = column.statistics is not None and column.statistics.has_null_count
                if counted and not column.statistics.null_count:
                    return repeat(True)
        return (cell.is_valid for cell in contents(file, group, name))

    def _picture(self, column: str, row: int, cell: Any, filled: bool) -> Picture | None:
        path = cell.get("path") if isinstance(cell, dict) else cell
        if filled:
            return Picture(self.file, (row, self._names.index(column)), path)
        if not path:
            return None
        is_whole = path.startswith("/") or "://" in path
        beside = "" if is_whole else self.file[: self.file.rfind("/") + 1]
        return Picture(beside + path, None, path)


def splits_of(files: Iterable[str]) -> dict[str, list[str]]:
    """The files of each split, and under "" those whose names give none."""
    found: dict[str, list[str]] = {}
    for file in files:
        match = _SHARD.fullmatch(file)
        found.setdefault((match[1] or match[2]) if match else "", []).append(file)
    return found


def listed_rows(
    parts: Sequence[Table], chosen: Columns, texts: TextColumns | None, taken: Iterable[str] = ()
) -> Source:
    """A source with no root yet. `taken` are the ids of the images beside the tables."""
    items, names, skipped, classes = [], [], [], dict[str, None]()
    for table in parts:
        image = table.image_column(chosen)
        label = None if texts else table.label_column(chosen)
        numbered = class_numbers(table, label)
        classes |= dict.fromkeys(entries(list(numbered.values())) or ())
        roles = texts.roles if texts else ("prompt",)
        if texts:
            tables.require_named(table.plain_columns, roles, table.shown)
        columns = tables.find_columns(table.plain_columns, roles, table.shown)
        others = [name for name in (label, *columns.values()) if name]
        for number, (name, row) in enumerate(named_rows(table, [image], others)):
            cells = {role: row[column] for role, column in columns.items()}
            try:
                if (picture := row[image]) is None:
                    raise UnghostError(f"it has no {image!r}")
                item = Item(table.place(number), picture.file, picture.span)
                if texts:
                    item = replace(item, statements=texts.statements(cells))
                else:
                    prompts = entries(cells.get("prompt"), tables.is_singular(columns)) or ()
                    labels = entries(table.labels(label, row[label], numbered)) if label else None
                    item = replace(item, prompts=prompts, labels=labels)
            except UnghostError as error:
                skipped.append(Skipped(table.place(number), str(error)))
            else:
                items.append(item)
                names.append(name)
    items = list(map(_called, items, unique_ids(names, [item.id for item in items], taken)))
    classes |= dict.fromkeys(distinct_labels(items))
    warn_of_numbers(tuple(classes), parts[0].shown)
    return Source("", items, tuple(classes), skipped, in_rows=True)


def _called(item: Item, id: str) -> Item:
    return replace(item, id=id)


def class_numbers(table: Table, column: str | None) -> dict[int, str]:
    return dict(enumerate(table.classes(column))) if column else {}


def named_rows(
    table: Table, pictures: Sequence[str], others: Sequence[str]
) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """Each row with its image's file name: that in a column of its own, or else in its cell."""
    column = None if table.kinds[pictures[0]] == "text" else table.name_column()
    for row in table.rows(pictures, list(dict.fromkeys([*others, *filter(None, [column])]))):
        name = (column and row[column]) or (row[pictures[0]] and row[pictures[0]].name)
        yield (escaped(public(name) if "://" in name else tidy(name)) if name else None), row


def unique_ids(
    names: Sequence[str | None], places: Sequence[str], taken: Iterable[str] = ()
) -> list[str]:
    """A row is called by its name, unless it has none or shares it."""
    counts = Counter([*names, *places, *taken])
    pairs = zip(names, places, strict=True)
    return [name if name and counts[name] == 1 else place for name, place in pairs]
