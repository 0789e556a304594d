"""Labelled datasets, read lazily."""

import inspect
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unghost._utils.errors import UnghostError
from unghost.data.datasets.base import Dataset, Sample, Skipped
from unghost.data.datasets.coco import Coco
from unghost.data.datasets.folder import Folder
from unghost.data.datasets.imagenet_seg import ImageNetSeg
from unghost.data.datasets.partimagenet import PartImageNet
from unghost.data.datasets.voc import Voc
from unghost.data.files import address, describe, existing_folder, existing_path, reading
from unghost.data.labels import class_names

if TYPE_CHECKING:
    from unghost.data.sources.hugging_face import HuggingFaceDataset
    from unghost.data.sources.masked import Classes

__all__ = ["FORMATS", "Dataset", "Sample", "Skipped", "detect", "open_dataset"]

# Detection goes in this order. COCO is last, since any layout may have a JSON file beside it.
_LAYOUTS = {
    "imagenet-seg": "gtsegs_ijcv.mat or its folder",
    "partimagenet": "a folder with json/<WordNet id>.json, or one such file",
    "voc": "a folder with SegmentationClass/ and ImageSets/Segmentation/",
    "folder": "a folder with images/ and masks/",
    "parquet": "a Parquet file with images and masks, or a folder of them",
    "coco": "a JSON file, or a folder with one in it or in annotations/",
}
FORMATS = tuple(sorted(_LAYOUTS))
_OF_FILES = ("coco", "imagenet-seg")  # these take a file of any name


def _readers() -> dict[str, Any]:
    from unghost.data.sources.masked import Parquet  # the sources import this package

    readers = (ImageNetSeg, PartImageNet, Voc, Folder, Parquet, Coco)
    return dict(zip(_LAYOUTS, readers, strict=True))


def open_dataset(
    path: "str | os.PathLike[str] | HuggingFaceDataset",
    *,
    format: str | None = None,
    images: str | os.PathLike[str] | None = None,
    split: str | None = None,
    image_column: str | None = None,
    mask_column: str | None = None,
    label_column: str | None = None,
    classes: "Classes | None" = None,
) -> Dataset:
    """Open a dataset in one of `FORMATS`, which is detected from the path unless given.

    Args:
        path: A path, a URL, or an object of the datasets library.
        format: One of `FORMATS`.
        images: The folder of the images, where that is not the layout's usual one.
        split: Such as "val".
        image_column: For Parquet and objects, where the columns' names do not tell.
        mask_column: Likewise.
        label_column: Likewise, the class of each row's binary mask.
        classes: For Parquet and objects, the names of the numbers in their masks: a list from 0
            up, a mapping, or a file.
    """
    from unghost.data.sources.columns import Columns
    from unghost.data.sources.hugging_face import is_hugging_face
    from unghost.data.sources.masked import open_masked_object

    columns = Columns(image_column, label_column, mask_column)
    if is_hugging_face(path):
        if format is not None or split is not None:
            raise UnghostError(
                "An object of datasets has no use for format or split; leave it out."
            )
        folder = None if images is None else address(existing_folder(images))
        dataset = open_masked_object(path, folder, columns, classes)
        return _with_labels(dataset, f"The {type(path).__name__}", "")
    if not isinstance(path, str | os.PathLike):
        raise UnghostError(
            f"A {type(path).__name__} is no dataset; pass a path, a URL or an object of datasets."
        )
    if format is not None and format not in _LAYOUTS:
        raise UnghostError(f"{format!r} is not a dataset format; choose from {', '.join(FORMATS)}.")
    with reading(path):
        location = existing_path(path)
        if (format := format or ("parquet" if columns else detect(location))) is None:
            layouts = "; ".join(f"{name}: {layout}" for name, layout in _LAYOUTS.items())
            raise UnghostError(f"{describe(location)} is in no known layout. They are {layouts}.")
        reader, layout = _readers()[format], _LAYOUTS[format]
        is_named = (location.is_file() and format in _OF_FILES) or (columns and location.is_dir())
        if not (is_named or reader.matches(location)):
            raise UnghostError(f"{describe(path)} is not in the {format} layout; pass {layout}.")
        given = {"images": images, "split": split, "columns": columns or None, "classes": classes}
        options: dict[str, Any] = {name: v for name, v in given.items() if v is not None}
        if unused := sorted(options.keys() - inspect.signature(reader).parameters):
            raise UnghostError(f"The {format} format has no use for {unused[0]}; leave it out.")
        if images is not None:
            options["images"] = existing_folder(images)
        dataset = reader(location, **options)
    folder = None if images is None else str(options["images"])
    origin = {"path": str(location), "format": format, "images": folder, "split": split}
    dataset.origin = origin | ({"image_column": image_column} if image_column else {})
    return _with_labels(dataset, describe(path), f"; the {format} layout is {layout}")


def _with_labels(dataset: Dataset, shown: str, remedy: str) -> Dataset:
    if not (dataset.ids and dataset.classes):
        first = dataset.skipped[0] if dataset.skipped else None
        cause = f" ({first.item}: {first.reason})" if first else ""
        raise UnghostError(f"{shown} has no labelled images{cause}{remedy}.")
    dataset.classes = class_names(dataset.classes)
    return dataset


def detect(path: Path) -> str | None:
    return next((name for name, reader in _readers().items() if reader.matches(path)), None)
