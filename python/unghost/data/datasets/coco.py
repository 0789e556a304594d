"""COCO instances: where the files are, their index by image, and their masks."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from unghost._utils.errors import UnghostError
from unghost.data.datasets.base import (
    Dataset,
    Sample,
    Skipped,
    folder_holding,
    inside,
    is_background,
    look_up,
)
from unghost.data.datasets.masks import Instance, UprightImage
from unghost.data.files import describe
from unghost.data.text import parse_json, read_text

UNKNOWN_CATEGORY = "its category_id is not among the categories"
_LISTS = ("images", "annotations", "categories")
# pycocotools takes about 80 bytes for each pixel of a polygon's outline.
_MAX_OUTLINE = 2_000_000


class Coco(Dataset):
    """An image's id is its ``file_name``."""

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
        self._images = image_folder(file, self.ids, images)

    @staticmethod
    def matches(path: Path) -> bool:
        return bool(annotation_files(path)) if path.is_dir() else path.suffix.lower() == ".json"

    def load(self, id: str) -> Sample:
        return self._instances.load(id, self._images)


def image_folder(file: Path, names: tuple[str, ...], images: Path | None) -> Path:
    """Find the folder that holds a COCO file's images: at `images`, or in the usual places."""
    root = _root_of(file)
    # test-dev2017 is a part of test2017, and has no folder of its own.
    part = re.sub("^(image_info|captions|person_keypoints)_|-dev(?=20)", "", _split_of(file))
    places = [root / part, root / "images" / part, root / "images", root]
    return folder_holding(names, [images, images / part] if images else places)


def _root_of(file: Path) -> Path:
    return file.parent.parent if file.parent.name == "annotations" else file.parent


def _split_of(file: Path) -> str:
    return file.stem.removeprefix("instances_")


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


@dataclass
class _CocoImage:
    """One image's record. An annotation is its name, its class if known, and its mask as JSON."""

    size: tuple[Any, Any]
    annotations: list[tuple[str, str | None, str]] = field(default_factory=list)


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
        entry = look_up(file_name, self.entries, describe(self.path))
        source = f"its record in {describe(self.path)}"
        photo = UprightImage.open(inside(folder, file_name))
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

        instances: list[Instance] = []
        for item, name, shape in entry.annotations:
            label = rename[name] if rename and name else name or ""
            instances.append((label, f"{item} ({file_name})", source, partial(read, name, shape)))
        return photo.sample(file_name, instances)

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

    def _index_images(self, records: list[dict[str, Any]]) -> dict[str, _CocoImage]:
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
            elif name in self.entries:
                # Dropping these annotations would make their classes look absent.
                by_id[key] = self.entries[name]
                reason = "its file is listed already; its annotations go to the first record"
            else:
                entry = _CocoImage((record.get("width"), record.get("height")))
                by_id[key] = self.entries[name] = entry
                continue
            item = self._item("image", record, number) + (f" ({name})" if name else "")
            self.skipped.append(Skipped(item, reason))
        return by_id

    def _item(self, kind: str, record: dict[str, Any], number: int) -> str:
        return f"{self.path.name}, {kind} {_key(record.get('id')) or f'at position {number}'}"


def read_json(path: Path) -> Any:
    """Parse a JSON file of any size."""
    return parse_json(read_text(path, limit=path.stat().st_size), describe(path))


def _key(value: Any) -> str:
    """Return an id as text, since exporters mix 7, 7.0 and "7"; or "" if it is no id."""
    if type(value) is float and value.is_integer():
        value = int(value)
    return str(value).strip() if type(value) in (int, str) else ""


def _file_name(record: dict[str, Any]) -> str:
    name = record.get("file_name")
    return name.replace("\\", "/").removeprefix("./") if isinstance(name, str) else ""


def decode_mask(segmentation: Any, height: int, width: int) -> np.ndarray:
    """Return a bool [height, width] mask, or raise with what is wrong with the annotation.

    pycocotools trusts its input: bad counts overrun its buffers and a far-off point exhausts
    memory. So it sees only polygons that were checked, and run lengths are expanded here.
    """
    if isinstance(segmentation, dict):
        return _from_runs(segmentation, height, width)
    if not isinstance(segmentation, list) or not segmentation:
        raise UnghostError("it has no polygons or run lengths")
    polygons = [_checked(polygon, height, width) for polygon in segmentation]
    merged = coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
    return _from_runs(merged, height, width)


def _checked(polygon: Any, height: int, width: int) -> list[float]:
    if not isinstance(polygon, list) or not set(map(type, polygon)) <= {int, float}:
        raise UnghostError("a polygon is not a list of numbers, as in [[x1, y1, x2, y2, ...]]")
    if len(polygon) < 6 or len(polygon) % 2:
        raise UnghostError(f"a polygon has {len(polygon)} numbers, not 3 or more x, y pairs")
    reach = max(height, width)
    if not all(-reach <= value <= 2 * reach for value in polygon):
        raise UnghostError("a polygon has a point that is not a number or is far off the image")
    points = np.array(polygon, float).reshape(-1, 2)
    if np.abs(points - np.roll(points, 1, axis=0)).max(axis=1).sum() > _MAX_OUTLINE:
        raise UnghostError(f"a polygon's outline is over {_MAX_OUTLINE:,} pixels long")
    return polygon


def _from_runs(rle: dict[str, Any], height: int, width: int) -> np.ndarray:
    if rle.get("size") != [height, width]:
        raise UnghostError(
            f"its run lengths have size {rle.get('size')!r:.40}, not [{height}, {width}]"
        )
    counts = rle.get("counts")
    if isinstance(counts, str | bytes):
        counts = _uncompress(counts.encode(errors="replace") if isinstance(counts, str) else counts)
    if not isinstance(counts, list) or not all(
        type(count) in (int, float) and count >= 0 and count % 1 == 0 for count in counts
    ):
        raise UnghostError("its run lengths are not whole numbers of 0 or more")
    if max(counts, default=0) > height * width or sum(counts) != height * width:
        raise UnghostError(f"its run lengths do not add up to {width} x {height} pixels")
    # Runs go down the columns, and start with background.
    values = np.arange(len(counts)) % 2 == 1
    return np.repeat(values, np.array(counts, np.int64)).reshape(width, height).T


def _uncompress(text: bytes) -> list[int]:
    """Read signed numbers of five bits a character. From the fourth on, they are differences."""
    counts: list[int] = []
    value = shift = 0
    for character in text:
        bits = character - 48
        if not 0 <= bits < 64 or shift > 35:
            raise UnghostError("its compressed run lengths are damaged")
        value |= (bits & 31) << shift
        shift += 5
        if not bits & 32:
            if bits & 16:
                value -= 1 << shift
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    if shift:
        raise UnghostError("its compressed run lengths are cut short")
    return counts
