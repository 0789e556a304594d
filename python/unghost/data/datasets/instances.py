"""A COCO-style JSON file, indexed by image."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from unghost._utils.errors import UnghostError
from unghost.data.datasets.alignment import Photo
from unghost.data.datasets.base import Sample, Skipped, is_background
from unghost.data.datasets.paths import inside
from unghost.data.datasets.segmentation import decode
from unghost.data.files import describe, open_file
from unghost.data.text import MAX_TEXT_BYTES, merged, parse_json, read_text

_LISTS = ("images", "annotations", "categories")


@dataclass
class Entry:
    """One image's record. An annotation is its name, its class if known, and its mask as JSON."""

    size: tuple[Any, Any]
    annotations: list[tuple[str, str | None, str]] = field(default_factory=list)


class Instances:
    """The classes of a file, and its images by file name. Masks are checked only when read."""

    def __init__(self, path: Path, document: Any = None, *, masks: bool = True) -> None:
        """`document` is the file, if it is parsed already. Without `masks`, `load` has no use."""
        self.path = path
        self.entries: dict[str, Entry] = {}
        self.skipped: list[Skipped] = []
        document = read_json(path) if document is None else document
        for key in _LISTS:
            if not isinstance(document, dict) or not isinstance(document.get(key), list):
                raise UnghostError(
                    f"{describe(path)} has no list of {key}; pass a COCO instances file, "
                    "which has images, annotations and categories."
                )
        images, annotations, categories = (
            [record if isinstance(record, dict) else {} for record in document[key]]
            for key in _LISTS
        )
        names = self._index_categories(categories)
        self.classes = tuple(
            name for name in dict.fromkeys(names.values()) if not is_background(name)
        )
        by_id = self._index_images(images)
        for number, record in enumerate(annotations, 1):
            item = self._item("annotation", record, number)
            name = names.get(_key(record.get("category_id")))
            if (entry := by_id.get(_key(record.get("image_id")))) is None:
                reason = f"its image_id {record.get('image_id')!r:.40} is not a usable image's"
                self.skipped.append(Skipped(item, reason))
            elif not (name and is_background(name)):
                # As text, polygons take a quarter of the memory that Python's floats do.
                shape = record.get("segmentation") if masks else None
                shape = json.dumps(shape, separators=(",", ":"))
                entry.annotations.append((item, name, shape))

    def load(self, file_name: str, folder: Path, rename: Mapping[str, str] | None = None) -> Sample:
        """Read one image. `rename` gives each of the file's classes another name."""
        entry, source = self.entries[file_name], f"its record in {describe(self.path)}"
        photo = Photo.open(inside(folder, file_name))
        if entry.size == (None, None) and photo.turn is None:
            width, height = photo.image.size
        elif all(_key(side).isdecimal() for side in entry.size):
            width, height = (int(side) for side in entry.size)
        else:
            raise UnghostError(
                f"{describe(photo.path)} has no whole width and height in {describe(self.path)}; "
                "add those at which it was labelled."
            )
        photo.check((width, height), source)

        annotations = [
            (item, rename[name] if rename and name else name, shape)
            for item, name, shape in entry.annotations
        ]
        masks: dict[str, np.ndarray] = {}
        skipped, incomplete = [], set()
        for item, name, shape in annotations:
            try:
                if name is None:
                    raise UnghostError("its category_id is not among the categories")
                mask = decode(json.loads(shape), height, width)
            except UnghostError as error:
                skipped.append(Skipped(f"{item} ({file_name})", str(error)))
                incomplete.add(name)
            else:
                masks.setdefault(name, np.zeros((height, width), bool))[mask] = True
        return Sample(
            file_name,
            photo.image,
            {name: photo.align(m, source) for name, m in masks.items() if name not in incomplete},
            frozenset(name for _, name, _ in annotations if name is not None),
            skipped=tuple(skipped),
        )

    def _index_categories(self, records: list[dict[str, Any]]) -> dict[str, str]:
        names: dict[str, str] = {}
        for number, record in enumerate(records, 1):
            key, name = _key(record.get("id")), record.get("name")
            if not (key and isinstance(name, str) and name.strip()):
                item = self._item("category", record, number)
                self.skipped.append(Skipped(item, "it lacks an id or a name"))
            elif names.setdefault(key, name.strip()) != name.strip():
                raise UnghostError(
                    f"{describe(self.path)}: category {key} is both {names[key]!r} and {name!r}; "
                    "give each its own id."
                )
        return names

    def _index_images(self, records: list[dict[str, Any]]) -> dict[str, Entry]:
        file_names: dict[str, set[str]] = {}
        for record in records:
            file_names.setdefault(_key(record.get("id")), set()).add(_file_name(record))
        by_id: dict[str, Entry] = {}
        for number, record in enumerate(records, 1):
            key, name = _key(record.get("id")), _file_name(record)
            if not (key and name):
                reason = "it lacks an id or a file_name"
            elif len(file_names[key]) > 1:
                reason = "another image has its id, so their annotations cannot be told apart"
            elif name in self.entries:
                # Dropping these annotations would make their classes look absent.
                by_id[key] = self.entries[name]
                reason = "its file is listed already; its annotations go to the first record"
            else:
                entry = Entry((record.get("width"), record.get("height")))
                by_id[key] = self.entries[name] = entry
                continue
            item = self._item("image", record, number) + (f" ({name})" if name else "")
            self.skipped.append(Skipped(item, reason))
        return by_id

    def _item(self, kind: str, record: dict[str, Any], number: int) -> str:
        return f"{self.path.name}, {kind} {_key(record.get('id')) or f'at position {number}'}"


def read_json(path: Path) -> Any:
    """Parse a JSON file of any size. One that is too large for `read_text` must be strict JSON."""
    with open_file(path) as stream:
        if os.fstat(stream.fileno()).st_size <= MAX_TEXT_BYTES:
            return parse_json(read_text(path), describe(path))
        try:
            return json.load(stream, object_pairs_hook=merged)
        except (ValueError, RecursionError) as error:
            raise UnghostError(
                f"{describe(path)} is not valid JSON ({error}); download or export it again."
            ) from None


def _key(value: Any) -> str:
    """Return an id as text, since exporters mix 7, 7.0 and "7"; or "" if it is no id."""
    if type(value) is float and value.is_integer():
        value = int(value)
    return str(value).strip() if type(value) in (int, str) else ""


def _file_name(record: dict[str, Any]) -> str:
    name = record.get("file_name")
    return name.replace("\\", "/").removeprefix("./") if isinstance(name, str) else ""
