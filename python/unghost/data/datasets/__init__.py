"""Labelled datasets, read lazily."""

import inspect
import os
from pathlib import Path
from typing import Any

from unghost._utils.errors import UnghostError
from unghost.data.datasets.base import Dataset, Sample, Skipped
from unghost.data.datasets.coco import Coco
from unghost.data.datasets.folder import Folder
from unghost.data.datasets.imagenet_seg import ImageNetSeg
from unghost.data.datasets.partimagenet import PartImageNet
from unghost.data.datasets.voc import Voc
from unghost.data.files import describe, existing_folder, existing_path, reading
from unghost.data.labels import class_names

__all__ = ["FORMATS", "Dataset", "Sample", "Skipped", "detect", "open_dataset"]

# Detection goes in this order. COCO is last, since any layout may have a JSON file beside it.
_READERS: dict[str, tuple[Any, str]] = {
    "imagenet-seg": (ImageNetSeg, "gtsegs_ijcv.mat or its folder"),
    "partimagenet": (PartImageNet, "a folder with json/<WordNet id>.json, or one such file"),
    "voc": (Voc, "a folder with SegmentationClass/ and ImageSets/Segmentation/"),
    "folder": (Folder, "a folder with images/ and masks/"),
    "coco": (Coco, "a JSON file, or a folder with one in it or in annotations/"),
}
FORMATS = tuple(sorted(_READERS))
_OF_FILES = (Coco, ImageNetSeg)  # these take a file of any name


def open_dataset(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    images: str | os.PathLike[str] | None = None,
    split: str | None = None,
) -> Dataset:
    """Open a dataset in one of `FORMATS`, which is detected from the path unless given.

    `images` is the folder of the images, where that is not the layout's usual one.
    """
    if format is not None and format not in _READERS:
        raise UnghostError(f"{format!r} is not a dataset format; choose from {', '.join(FORMATS)}.")
    with reading(path):
        location = existing_path(path)
        if (format := format or detect(location)) is None:
            layouts = "; ".join(f"{name}: {layout}" for name, (_, layout) in _READERS.items())
            raise UnghostError(f"{describe(location)} is in no known layout. They are {layouts}.")
        reader, layout = _READERS[format]
        if not (reader.matches(location) or (location.is_file() and reader in _OF_FILES)):
            raise UnghostError(f"{describe(path)} is not in the {format} layout; pass {layout}.")
        options = {"images": images, "split": split}
        options = {name: value for name, value in options.items() if value is not None}
        if unused := sorted(options.keys() - inspect.signature(reader).parameters):
            raise UnghostError(f"The {format} format has no use for {unused[0]}; leave it out.")
        if images is not None:
            options["images"] = existing_folder(images)
        dataset: Dataset = reader(location, **options)
    if not (dataset.ids and dataset.classes):
        first = dataset.skipped[0] if dataset.skipped else None
        cause = f" ({first.item}: {first.reason})" if first else ""
        raise UnghostError(
            f"{describe(path)} has no labelled images{cause}; the {format} layout is {layout}."
        )
    dataset.classes = class_names(dataset.classes)
    folder = None if images is None else str(options["images"])
    dataset.origin = {"path": str(location), "format": format, "images": folder, "split": split}
    return dataset


def detect(path: Path) -> str | None:
    return next((name for name, (reader, _) in _READERS.items() if reader.matches(path)), None)
