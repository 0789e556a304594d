"""Images with one main label each, from any source that has labels."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from unghost._utils.checks import fraction
from unghost._utils.errors import UnghostError
from unghost.data.datasets import Dataset, Skipped, detect, open_dataset
from unghost.data.datasets.base import look_up
from unghost.data.datasets.coco import annotation_files
from unghost.data.files import address, describe, existing_path, open_file, reading
from unghost.data.sources.images import Images
from unghost.data.sources.items import Source
from unghost.data.sources.manifest import MANIFEST_SUFFIXES
from unghost.data.sources.opening import PathLike, is_pattern, labelled_by_folder, open_source

_HELD_OUT = ("val", "valid", "validation", "test")  # in order of preference
_SPLITS = {*_HELD_OUT, "train", "training"}


@dataclass(frozen=True)
class Labelled:
    """Images with one main label each, spelt as the dataset spells it."""

    name: str
    classes: tuple[str, ...]
    ids: Sequence[str]
    skipped: list[Skipped]
    load: Callable[[str], tuple[Image.Image, str | None]]
    """From an id to the image, and its label if it has a main subject."""


def open_labelled(
    path: PathLike,
    *,
    images: PathLike | None = None,
    split: str | None = None,
    least_share: float = 0.05,
) -> Labelled:
    """Open class folders or a glob of them, a manifest with labels, or any dataset with masks.

    With masks, the label is the class that covers most, if that is `least_share` of the image.
    In a manifest, an image with several labels has no main one.
    """
    least_share = fraction(least_share, "least_share")
    with reading(path):
        if is_pattern(os.path.expanduser(path)) or _is_manifest(location := existing_path(path)):
            return _open_listed(address(path), images, split)
        if not location.is_dir() or _has_masks(location, images is not None):
            return _by_largest_mask(open_dataset(path, images=images, split=split), least_share)
        if images is not None:
            raise UnghostError(
                f"{describe(path)} holds no annotations, and class folders have no use for "
                "images; leave it out."
            )
        return _open_class_folders(location, split)


def _is_manifest(path: Path) -> bool:
    if path.is_dir() or (suffix := path.suffix.lower()) not in MANIFEST_SUFFIXES:
        return False
    return suffix != ".json" or not _has_annotations(path)


def _open_listed(path: str, images: PathLike | None, split: str | None) -> Labelled:
    if split is not None:
        raise UnghostError(f"{describe(path)} is one split already; leave the split out.")
    is_glob = is_pattern(os.path.expanduser(path))
    source = open_source(path, image_root=images, folder_labels=is_glob)
    if not source.classes:
        raise UnghostError(f"{describe(path)} has no labels; add a column called 'label'.")
    return _by_only_label(
        existing_path(source.root if is_glob else path).name, source, "it has no label"
    )


def _open_class_folders(path: Path, split: str | None) -> Labelled:
    """An image's id is its path from its class's folder on."""
    root = _below_images(path)
    split = _choose_split(root, split)
    root = root if split is None else _below_images(root / split)
    if not (source := open_source(root)).in_rows:
        source = labelled_by_folder(source)
    if not source.classes:
        raise UnghostError(
            f"{describe(root)} has no labelled images; put each in a folder named after its "
            "class, or pass a manifest with labels or a dataset with masks, such as COCO."
        )
    name = path.name if split is None else f"{path.name}/{split}"
    return _by_only_label(name, source, "it is in no class folder")


def _has_masks(folder: Path, images_elsewhere: bool) -> bool:
    format = detect(folder)
    # Without images/ beside it, masks/ is a class like any other.
    if format == "folder" and (images_elsewhere or (folder / "images").is_dir()):
        return True
    return format not in (None, "folder", "coco", "parquet") or any(
        map(_is_coco, annotation_files(folder))
    )


def _is_coco(file: Path) -> bool:
    """Class folders often come with a JSON file of their own, such as a class index."""
    if file.name.startswith("instances") or "annotations" in (file.stem, file.parent.name):
        return True
    return _has_annotations(file)


def _has_annotations(file: Path) -> bool:
    """Without parsing what may be 500 MB. The zeros are those of UTF-16 and UTF-32."""
    with open_file(file) as stream:
        return b'"annotations"' in stream.read().replace(b"\0", b"")


def _by_largest_mask(dataset: Dataset, least_share: float) -> Labelled:
    def load(id: str) -> tuple[Image.Image, str | None]:
        sample = dataset.load(id)
        shares = {name: float(mask.mean()) for name, mask in sorted(sample.masks.items())}
        # A class without a mask may be the largest, unless another has most of the image.
        least = max(least_share, 0.5 * bool(sample.present - shares.keys()))
        large = (name for name, share in shares.items() if share > 0 and share >= least)
        return sample.image, max(large, key=shares.__getitem__, default=None)

    return Labelled(dataset.name, dataset.classes, dataset.ids, list(dataset.skipped), load)


def _by_only_label(name: str, source: Source, why_unlabelled: str) -> Labelled:
    images = Images(source.root, source.items, [])
    positions = {item.id: i for i, item in enumerate(source.items) if item.labels is not None}
    unlabelled = [Skipped(item.id, why_unlabelled) for item in source.items if item.labels is None]

    def load(id: str) -> tuple[Image.Image, str | None]:
        image = images[look_up(id, positions, name)]
        return image.load(), image.labels[0] if image.labels and len(image.labels) == 1 else None

    return Labelled(name, source.classes, sorted(positions), unlabelled + source.skipped, load)


def _folders(folder: Path) -> list[str]:
    return sorted(p.name for p in folder.iterdir() if p.is_dir() and not p.name.startswith("."))


def _below_images(folder: Path) -> Path:
    """DTD keeps its classes in images/."""
    return folder / "images" if "images" in _folders(folder) else folder


def _choose_split(root: Path, split: str | None) -> str | None:
    folders = _folders(root)
    splits = [name for name in folders if name.lower() in _SPLITS]
    if split is None:
        # A lone train/ among other folders is CIFAR-100's class of that name.
        if not splits or (len(splits) == 1 and len(folders) > 1):
            return None
        # Like COCO, prefer the images that are held out.
        return next((s for name in _HELD_OUT for s in splits if s.lower() == name), splits[0])
    if split not in folders or not _folders(root / split):
        remedy = f"choose from {', '.join(splits)}" if splits else "leave the split out"
        raise UnghostError(
            f"{describe(root)} has no split {split!r} with class folders in it; {remedy}."
        )
    return split
