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
from unghost.data.files import describe, existing_path, unreadable

__all__ = ["FORMATS", "Dataset", "Sample", "Skipped", "open_dataset"]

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
    try:
        location = existing_path(path)
        format = format or _detect(location)
        reader, layout = _READERS[format]
        if not (reader.matches(location) or (location.is_file() and reader in _OF_FILES)):
            raise UnghostError(f"{describe(path)} is not in the {format} layout; pass {layout}.")
        options = {"images": None if images is None else existing_path(images), "split": split}
        options = {name: value for name, value in options.items() if value is not None}
        for name in options:
            if name not in inspect.signature(reader).parameters:
                raise UnghostError(f"The {format} format has no use for {name}; leave it out.")
        if images is not None and not existing_path(images).is_dir():
            raise UnghostError(f"{describe(images)} is a file; pass the folder of the images.")
        dataset: Dataset = reader(location, **options)
    except OSError as error:
        raise unreadable(error, path) from error
    if not (dataset.ids and dataset.classes):
        first = dataset.skipped[0] if dataset.skipped else None
        cause = f" ({first.item}: {first.reason})" if first else ""
        raise UnghostError(
            f"{describe(path)} has no labelled images{cause}; the {format} layout is {layout}."
        )
    folder = None if images is None else str(options["images"])
    dataset._source = {"path": str(location), "format": format, "images": folder, "split": split}
    return dataset


def _detect(path: Path) -> str:
    for format, (reader, _) in _READERS.items():
        if reader.matches(path):
            return format
    layouts = "; ".join(f"{format}: {layout}" for format, (_, layout) in _READERS.items())
    raise UnghostError(f"{describe(path)} is in no known layout. They are {layouts}.")
