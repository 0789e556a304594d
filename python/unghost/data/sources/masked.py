"""Tables of images as labelled datasets: with a column of masks, or of COCO's objects."""

import io
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias, cast

import numpy as np
from PIL import Image

from unghost._utils.errors import UnghostError
from unghost.data.datasets.base import Dataset, Sample, Skipped, is_background, look_up
from unghost.data.datasets.coco import annotation_files
from unghost.data.datasets.masks import (
    Instance,
    UprightImage,
    indexed_sample,
    read_binary,
    read_class_list,
    without_ignored,
)
from unghost.data.datasets.shapes import decode_mask
from unghost.data.files import address, describe, existing_path, scan
from unghost.data.images import decode
from unghost.data.remote import Virtual
from unghost.data.sources.cells import entries
from unghost.data.sources.columns import Columns, Picture, Table, field_of
from unghost.data.sources.hugging_face import keep, open_object
from unghost.data.sources.items import Item
from unghost.data.sources.parquet import is_parquet
from unghost.data.sources.rows import (
    ParquetTable,
    class_numbers,
    named_rows,
    splits_of,
    unique_ids,
)
from unghost.data.sources.shuffled import Shuffled
from unghost.data.text import read_json

Classes: TypeAlias = Sequence[str] | Mapping[int, str] | str | os.PathLike[str]
_CLASS_FILES = ("classes.txt", "id2label.json")
_HUB_FILES = (*_CLASS_FILES, "dataset_info.json", "dataset_infos.json")


class _Row(NamedTuple):
    image: Picture
    mask: Picture | None
    labels: Sequence[str]  # that of a binary mask, or one for each shape
    shapes: str | None  # as JSON, which takes a quarter of the memory


@dataclass(frozen=True)
class _Cell(Virtual):
    name: str
    read: Callable[[], bytes]

    def __fspath__(self) -> str:
        return self.name

    def open(self) -> BinaryIO:
        return io.BytesIO(self.read())


class Masked(Dataset):
    """An image's id is that which a run gives it."""

    def __init__(
        self, name: str, root: str, parts: Sequence[Table], chosen: Columns, classes: Classes | None
    ) -> None:
        self.name, self._root = name, root
        self._values = _class_values(classes)
        self._listed: dict[str, None] = dict.fromkeys(self._values.values())
        rows, names, places, skipped = [], [], [], []
        for table in parts:
            pictures, label, read = self._reader(table, chosen)
            for number, (own, row) in enumerate(named_rows(table, pictures, label)):
                try:
                    if lacking := [column for column in pictures if row[column] is None]:
                        raise UnghostError(f"it has no {lacking[0]!r}")
                    rows.append(read(row))
                except UnghostError as error:
                    skipped.append(Skipped(table.place(number), str(error)))
                else:
                    names.append(own)
                    places.append(table.place(number))
        self._rows = dict(zip(unique_ids(names, places), rows, strict=True))
        self.ids, self.skipped = tuple(self._rows), tuple(skipped)
        self._listed |= dict.fromkeys(sorted({label for row in rows for label in row.labels}))
        self.classes = tuple(name for name in self._listed if not is_background(name))

    def _reader(
        self, table: Table, chosen: Columns
    ) -> tuple[list[str], list[str], Callable[[dict[str, Any]], _Row]]:
        """The columns of pictures, the others, and what makes a `_Row` of their cells."""
        image = table.image_column(chosen)
        mask, shapes = table.mask_column(chosen, image), table.shapes_column()
        if mask and shapes and not chosen.mask:
            if chosen.label != shapes:
                raise UnghostError(
                    f"{table.shown} has masks in both {mask!r} and {shapes!r}; choose with "
                    f"mask_column={mask!r} or label_column={shapes!r}."
                )
            mask = None
        if not (mask or shapes):
            raise UnghostError(
                f"{table.shown} has no column of masks among {list(table.kinds)!r:.200}; name it "
                "with mask_column (--mask-column). Labels alone are enough for a run."
            )
        if mask and self._values and not chosen.label:
            return [image, mask], [], lambda row: _Row(row[image], row[mask], (), None)
        if (label := table.label_column(chosen) if mask else shapes) is None:
            raise UnghostError(
                f"{table.shown} does not say which classes the values of {mask!r} stand for; give "
                "their names to open_dataset as classes (--classes FILE)."
            )
        numbered = self._values or class_numbers(table, label)
        self._listed |= dict.fromkeys(entries(list(numbered.values())) or ())

        def read(row: dict[str, Any]) -> _Row:
            cell = table.labels(label, row[label], numbered)
            values = cell if isinstance(cell, list) else [cell]
            if any(type(value) is int for value in values):
                raise UnghostError("its classes are numbers; give their names as classes")
            labels = [name for value in values for name in entries([value]) or ()]
            if len(labels) != len(values):
                raise UnghostError("it is not labelled")
            if mask:
                if len(labels) != 1:
                    raise UnghostError("it has one mask, and not one label; give classes")
                return _Row(row[image], row[mask], labels, None)
            outlines = field_of(row[label], "segmentation")
            if not isinstance(outlines, list) or len(outlines) != len(labels):
                raise UnghostError("its objects do not each have a class and a segmentation")
            return _Row(row[image], None, labels, json.dumps(outlines, default=bytes.decode))

        return [image, *filter(None, [mask])], [label], read

    def load(self, id: str) -> Sample:
        row = look_up(id, self._rows, self.name)
        image, instances = self._file(id, row.image), list[Instance]()
        if row.mask:
            mask = self._file(f"{id}, mask", row.mask)
            if not row.labels:
                return indexed_sample(id, image, mask, self._values)
            instances.append(
                (row.labels[0], f"{id}, mask", describe(mask), partial(read_binary, mask))
            )
        photo = UprightImage.open(image)
        for number, shape in enumerate(json.loads(row.shapes or "[]")):
            read = partial(_drawn, shape, photo)
            instances.append((row.labels[number], f"{id}, object {number}", "its outline", read))
        return photo.sample(id, [each for each in instances if not is_background(each[0])])

    def photos(self) -> dict[str, Picture]:
        return {id: row.image for id, row in self._rows.items()}

    def _file(self, name: str, picture: Picture) -> Path:
        item = Item(name, picture.file, picture.span)
        return cast(Path, _Cell(name, partial(self._shuffled.read, item)))

    @cached_property
    def _shuffled(self) -> Shuffled:
        return Shuffled(self._root, lambda file: (), at_once=False)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_shuffled"}


def _drawn(shape: Any, photo: UprightImage) -> np.ndarray:
    if photo.turn is not None:
        raise UnghostError("the image has an EXIF orientation, so it could be for either way up")
    return decode_mask(shape, photo.image.height, photo.image.width)


def _class_values(classes: Classes | None) -> dict[int, str]:
    given: Any = {} if classes is None else classes
    if isinstance(classes, str | os.PathLike):
        path = existing_path(classes)
        given = read_json(path) if path.suffix.lower() == ".json" else read_class_list(path)
    if isinstance(given, Sequence):
        given = dict(enumerate(given))
    if not isinstance(given, Mapping) or not all(
        str(value).isdecimal() and isinstance(name, str) and name.strip()
        for value, name in given.items()
    ):
        raise UnghostError(
            'classes must name the numbers from 0 up: ["background", "cat"], {1: "cat"}, or a '
            "file of either."
        )
    return without_ignored({int(value): (entries([n]) or (n,))[0] for value, n in given.items()})


class Parquet(Masked):
    def __init__(
        self,
        path: Path,
        split: str | None = None,
        columns: Columns | None = None,
        classes: Classes | None = None,
    ) -> None:
        root, split, parts = _shards(path, split)
        if classes is None and not (columns and columns.label):
            near = [root, root.parent] if root.name == "data" else [root]
            beside = (folder / name for folder in near for name in _CLASS_FILES)
            classes = next((file for file in beside if file.is_file()), None)
        name = f"{path.stem}/{split}" if split else path.stem
        super().__init__(name, address(root), parts, columns or Columns(), classes)

    @staticmethod
    def matches(path: Path) -> bool:
        if not path.is_dir():
            return is_parquet(path.name)
        # The hub's folders have JSON files of their own. Any other is taken for COCO's.
        if any(file.name not in _HUB_FILES for file in annotation_files(path)):
            return False
        files = (f for depth in range(3) for f in path.glob("*/" * depth + "*.parquet"))
        return any(ParquetTable(address(f.parent), f.name).holds_images(Columns()) for f in files)


def _shards(path: Path, split: str | None) -> tuple[Path, str | None, list[ParquetTable]]:
    if not path.is_dir():
        if split is not None:
            raise UnghostError(f"{describe(path)} is one split already; leave the split out.")
        return path.parent, None, [ParquetTable(address(path.parent), path.name)]
    splits = splits_of(filter(is_parquet, scan(address(path))))
    if not splits:
        raise UnghostError(f"{describe(path)} has no Parquet files, and so no columns.")
    if split is None and len(splits) == 1:
        (split,) = splits
    if split not in splits:
        raise UnghostError(
            f"{describe(path)} holds the splits {', '.join(map(repr, splits))}; choose one with "
            "split (--split), or pass one Parquet file."
        )
    return path, split, [ParquetTable(address(path), file) for file in splits[split]]


def open_masked_object(
    data: Any, image_root: str | None, columns: Columns, classes: Classes | None
) -> Dataset:
    """Its origin is a list, in the cache, of where each photo's bytes are."""
    table = open_object(data, image_root)
    dataset = Masked(table.name or "dataset", table.root, [table], columns, classes)
    places = {id: picture[:2] for id, picture in dataset.photos().items()}
    listing = keep(json.dumps(places).encode())
    dataset.origin = {"path": listing, "format": "datasets", "images": address(table.root, True)}
    return dataset


def photos_of(origin: Mapping[str, Any]) -> Callable[[str], Image.Image]:
    """From an id to the photo, for a dataset of this module. It needs no masks and no classes."""
    path = existing_path(origin["path"])
    if origin["format"] == "datasets":
        root, places = origin["images"], read_json(path)
    else:
        folder, _, parts = _shards(path, origin.get("split"))
        root, places, chosen = address(folder), {}, Columns(origin.get("image_column"))
        for table in parts:
            image = table.image_column(chosen)
            for number, (name, row) in enumerate(named_rows(table, [image], [])):
                if row[image]:
                    places[table.place(number)] = places[name] = row[image][:2]
    shuffled = Shuffled(root, lambda file: (), at_once=False)

    def load(id: str) -> Image.Image:
        file, span = look_up(id, places, "The dataset")
        return decode(shuffled.read(Item(id, file, span and tuple(span))), id)

    return load
