"""COCO and LVIS instances: where the files are, and what they say of each image."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unghost._utils.errors import UnghostError
from unghost._utils.storage import is_url
from unghost.data.datasets.base import Dataset, Sample, Skipped, inside, is_background, look_up
from unghost.data.datasets.masks import Instance, UprightImage
from unghost.data.datasets.parents import descendants, parent_key
from unghost.data.datasets.places import ImageFolder, find_images
from unghost.data.datasets.shapes import decode_mask
from unghost.data.files import describe, warn
from unghost.data.text import read_json, visible

UNKNOWN_CATEGORY = "its category_id is not among the categories, so no class is known to be absent"
_LISTS = ("images", "annotations", "categories")
_NEGATIVES, _PARTIAL = "neg_category_ids", "not_exhaustive_category_ids"  # LVIS's


class Coco(Dataset):
    """An image's id is its ``file_name``, or else the end of its ``coco_url``."""

    def __init__(self, path: Path, images: Path | None = None, split: str | None = None) -> None:
        if path.is_file() and split is not None:
            raise UnghostError(
                f"{describe(path)} is one split already; drop the split, or pass its folder."
            )
        self._instances = Instances(path if path.is_file() else _choose(path, split))
        file = self._instances.path
        root, part = _root_of(file), _split_of(file)
        self.name = root.name if part in ("instances", "annotations") else f"{root.name}/{part}"
        self.classes = self._instances.classes
        self.ids = tuple(self._instances.entries)
        self.skipped = tuple(self._instances.skipped)
        self.descendants = self._instances.descendants
        self.supercategories = self._instances.supercategories
        self._images = image_folder(self._instances, images)
        self._instances.warn_if_mostly_empty()

    @staticmethod
    def matches(path: Path) -> bool:
        return bool(annotation_files(path)) if path.is_dir() else path.suffix.lower() == ".json"

    def load(self, id: str) -> Sample:
        return self._instances.load(id, self._images)


def image_folder(instances: "Instances", images: Path | None) -> ImageFolder:
    """Find the folder that holds a COCO file's images: at `images`, or in the usual places."""
    root = _root_of(file := instances.path)
    # test-dev2017 is a part of test2017, and has no folder of its own.
    part = re.sub("^(image_info|captions|person_keypoints)_|-dev(?=20)", "", _split_of(file))
    places = [root / part, root / "images" / part, root / "images", root]
    places = [images, images / part] if images else places
    urls = {name: entry.url for name, entry in instances.entries.items()}
    return find_images(urls, places, None if images else file)


def _root_of(file: Path) -> Path:
    return file.parent.parent if file.parent.name == "annotations" else file.parent


def _split_of(file: Path) -> str:
    return re.sub(r"^(instances|lvis_v[\d.]+)_", "", file.stem)


def annotation_files(folder: Path) -> list[Path]:
    files = sorted([*folder.glob("*.json"), *folder.glob("annotations/*.json")])
    files = [file for file in files if not file.name.startswith("._")]
    # The official folder also holds captions and key points.
    return [file for file in files if file.name.startswith("instances")] or files


def _choose(folder: Path, split: str | None) -> Path:
    files = annotation_files(folder)
    if split is None and len(files) == 1:
        return files[0]
    wanted = split or "val"
    chosen = [file for file in files if _split_of(file) == wanted] or [
        file for file in files if _split_of(file).rstrip("0123456789") == wanted
    ]
    if len(chosen) == 1:
        return chosen[0]
    raise UnghostError(
        f"{describe(folder)} has no single COCO file for the split {wanted!r}; pass the JSON file"
        + (f", or one of the splits {', '.join(map(_split_of, files[:10]))}." if files else ".")
    )


@dataclass(slots=True)
class _CocoImage:
    """One image's record. An annotation is its name, its class if known, and its mask as JSON."""

    size: tuple[Any, Any]
    url: str | None
    negatives: tuple[str, ...] = ()
    partial: tuple[str, ...] = ()  # classes of which only some instances are annotated
    annotations: list[tuple[str, str | None, str]] = field(default_factory=list)


class Known(NamedTuple):
    """The fields of these names in a `Sample`, sorted."""

    present: tuple[str, ...]
    checked: tuple[str, ...] | None
    unknown: tuple[str, ...]


class Instances:
    """The classes of a file, and its images by file name. Masks are checked only when read."""

    def __init__(self, path: Path, document: Any = None, *, masks: bool = True) -> None:
        """`document` is the file, if it is parsed already. Without `masks`, `load` has no use."""
        self.path = path
        self.entries: dict[str, _CocoImage] = {}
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
        by_id = self._by_id = self._index_images(images, names)
        used = {names.get(_key(record.get("category_id"))) for record in annotations}
        parents = [
            (names[key], record.get("supercategory"))
            for record in categories
            if (key := _key(record.get("id"))) in names
        ]
        under = descendants(parents)
        # A parent that was never annotated only groups the classes, as in Roboflow's exports.
        self.classes = tuple(
            name
            for name in dict.fromkeys(names.values())
            if not is_background(name) and (name in used or name not in under)
        )
        self._classes = frozenset(self.classes)
        self.descendants = {n: under[n] & self._classes for n in self.classes if n in under}
        self.supercategories = {
            name: group for name, p in parents if name in self._classes and (group := parent_key(p))
        }
        self._federated = any(_NEGATIVES in record for record in images)
        # Image-info and caption files do not say what is there.
        self.labelled = self._federated or any("category_id" in record for record in annotations)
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

    def entry_of(self, image_id: Any) -> _CocoImage | None:
        return self._by_id.get(_key(image_id))

    def known(self, file_name: str) -> Known:
        entry = self.entries[file_name]
        annotated = {name for _, name, _ in entry.annotations}
        present = self._classes & {*annotated, *entry.partial}
        # An image with a cat is not free of pets, and its "pet" may be a cat.
        related = {parent for parent, below in self.descendants.items() if below & present}
        related.update(*(self.descendants.get(name, ()) for name in present))
        checked: tuple[str, ...] | None = None
        if self._federated:
            checked = tuple(sorted(self._classes.intersection(entry.negatives) - present))
        elif None in annotated or not self.labelled:
            checked = ()
        return Known(tuple(sorted(present)), checked, tuple(sorted(related - present)))

    def warn_if_mostly_empty(self) -> None:
        """COCO lists a background photo just as an export lists one that awaits its labels."""
        empty = sum(not entry.annotations for entry in self.entries.values())
        if self.labelled and not self._federated and 2 * empty > len(self.entries):
            warn(
                f"{describe(self.path)}: {empty:,} of {len(self.entries):,} images have no "
                "annotation, which says that no class is in them; if they are not labelled yet, "
                "take them out of the file."
            )

    def load(
        self, file_name: str, folder: ImageFolder, rename: Mapping[str, str] | None = None
    ) -> Sample:
        """Read one image. `rename` gives each of the file's classes another name."""
        entry = look_up(file_name, self.entries, describe(self.path))
        source = f"its record in {describe(self.path)}"
        photo = UprightImage.open(inside(folder.path, folder.file(file_name)))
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

        def read(name: str | None, shape: str) -> np.ndarray:
            if name is None:
                raise UnghostError(UNKNOWN_CATEGORY)
            return decode_mask(json.loads(shape), height, width)

        instances: list[Instance] = [
            (name or "", f"{item} ({file_name})", source, partial(read, name, shape))
            for item, name, shape in entry.annotations
        ]
        sample, (present, checked, unknown) = (
            photo.sample(file_name, instances),
            self.known(file_name),
        )
        complete = {name: mask for name, mask in sample.masks.items() if name not in entry.partial}
        masks = {}
        for name, mask in complete.items():
            if (below := self.descendants.get(name, frozenset()) & {*present}) <= complete.keys():
                masks[name] = np.logical_or.reduce([mask, *(complete[each] for each in below)])

        def called(name: str) -> str:
            return rename[name] if rename else name

        return replace(
            sample,
            masks={called(name): mask for name, mask in masks.items()},
            present=frozenset(map(called, present)),
            checked=None if checked is None else frozenset(map(called, checked)),
            unknown=frozenset(map(called, unknown)),
        )

    def _index_categories(self, records: list[dict[str, Any]]) -> dict[str, str]:
        names: dict[str, str] = {}
        for number, record in enumerate(records, 1):
            key, name = _key(record.get("id")), record.get("name")
            if not (key and isinstance(name, str) and (name := visible(name).strip())):
                item = self._item("category", record, number)
                self.skipped.append(Skipped(item, "it lacks an id or a name"))
            elif names.setdefault(key, name) != name:
                raise UnghostError(
                    f"{describe(self.path)}: category {key} is both {names[key]!r} and {name!r}; "
                    "give each its own id."
                )
        return names

    def _index_images(
        self, records: list[dict[str, Any]], names: Mapping[str, str]
    ) -> dict[str, _CocoImage]:
        file_names: dict[str, set[str]] = {}
        for record in records:
            file_names.setdefault(_key(record.get("id")), set()).add(_file_name(record))
        by_id: dict[str, _CocoImage] = {}
        for number, record in enumerate(records, 1):
            key, name = _key(record.get("id")), _file_name(record)
            if not (key and name):
                reason = "it lacks an id or a file_name"
            elif len(file_names[key]) > 1:
                reason = "another image has its id, so their annotations cannot be told apart"
            else:
                # Dropping a repeat's annotations would make their classes look absent.
                new = _CocoImage((record.get("width"), record.get("height")), _coco_url(record))
                by_id[key] = entry = self.entries.setdefault(name, new)
                entry.negatives += _named(record.get(_NEGATIVES), names)
                entry.partial += _named(record.get(_PARTIAL), names)
                if entry is new:
                    continue
                reason = "its file is listed already; its annotations go to the first record"
            item = self._item("image", record, number) + (f" ({name})" if name else "")
            self.skipped.append(Skipped(item, reason))
        return by_id

    def _item(self, kind: str, record: dict[str, Any], number: int) -> str:
        return f"{self.path.name}, {kind} {_key(record.get('id')) or f'at position {number}'}"


def _key(value: Any) -> str:
    """Return an id as text, since exporters mix 7, 7.0 and "7"; or "" if it is no id."""
    if type(value) is float and value.is_integer():
        value = int(value)
    return str(value).strip() if type(value) in (int, str) else ""


def _file_name(record: dict[str, Any]) -> str:
    name = record.get("file_name")
    if isinstance(name, str) and name:
        return name.replace("\\", "/").removeprefix("./")
    return "/".join((_coco_url(record) or "").split("/")[-2:])


def _coco_url(record: dict[str, Any]) -> str | None:
    """LVIS mixes COCO's splits, and only the URL has an image's folder. It is never fetched."""
    url = record.get("coco_url")
    needed = _NEGATIVES in record or not record.get("file_name")
    return url if needed and isinstance(url, str) and is_url(url) else None


def _named(ids: Any, names: Mapping[str, str]) -> tuple[str, ...]:
    keys = map(_key, ids if isinstance(ids, list) else ())
    return tuple(names[key] for key in keys if key in names)
