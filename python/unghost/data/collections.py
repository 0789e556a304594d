"""Collections of images: unlabelled, or with one label each."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from unghost._utils.checks import fraction
from unghost._utils.errors import UnghostError
from unghost.data.datasets import Dataset, Skipped, open_dataset
from unghost.data.datasets.coco import annotation_files
from unghost.data.datasets.folder import Folder
from unghost.data.datasets.imagenet_seg import ImageNetSeg
from unghost.data.datasets.partimagenet import PartImageNet
from unghost.data.datasets.paths import walk
from unghost.data.datasets.voc import Voc
from unghost.data.files import describe, existing_path, open_file, unreadable
from unghost.data.images import image_suffixes, load_image

_HELD_OUT = ("val", "valid", "validation", "test")  # in order of preference
_SPLITS = {*_HELD_OUT, "train", "training"}


def find_images(path: str | os.PathLike[str]) -> list[tuple[str, Path]]:
    """The image files at any depth in a folder, or the one file, by relative name."""
    location = existing_path(path)
    if not location.is_dir():
        return [(location.name, location)]
    found, _ = _list_files(location)
    if not found:
        raise UnghostError(f"{describe(path)} holds no image files; pass a folder of images.")
    return found


def _list_files(folder: Path) -> tuple[list[tuple[str, Path]], list[str]]:
    """The images, and the names of the other files."""
    try:
        files = sorted((file.relative_to(folder).as_posix(), file) for file in walk(folder))
    except OSError as error:
        raise unreadable(error, folder) from error
    suffixes = image_suffixes()
    images = [(name, file) for name, file in files if file.suffix.lower() in suffixes]
    return images, [name for name, file in files if file.suffix.lower() not in suffixes]


class Labelled(ABC):
    """Images with one main label each, spelt as the dataset spells it."""

    name: str
    classes: tuple[str, ...]
    ids: Sequence[str]
    skipped: list[Skipped]

    @abstractmethod
    def load(self, id: str) -> tuple[Image.Image, str | None]:
        """The image, and its label if it has a main subject."""


def open_labelled(
    path: str | os.PathLike[str],
    *,
    images: str | os.PathLike[str] | None = None,
    split: str | None = None,
    least_share: float = 0.05,
) -> Labelled:
    """Open a folder of class folders, or any dataset with masks.

    With masks, the label is the class that covers most, if that is `least_share` of the image.
    """
    least_share = fraction(least_share, "least_share")
    location = existing_path(path)
    try:
        if not location.is_dir() or _has_masks(location, images is not None):
            return _LargestMask(open_dataset(path, images=images, split=split), least_share)
        if images is not None:
            raise UnghostError(
                f"{describe(path)} holds no annotations, and class folders have no use for "
                "images; leave it out."
            )
        return _ClassFolders(location, split)
    except OSError as error:
        raise unreadable(error, location) from error


def _has_masks(folder: Path, images_elsewhere: bool) -> bool:
    if any(reader.matches(folder) for reader in (ImageNetSeg, PartImageNet, Voc)):
        return True
    # Without images/ beside it, masks/ is a class like any other.
    if Folder.matches(folder) and (images_elsewhere or (folder / "images").is_dir()):
        return True
    return any(map(_is_coco, annotation_files(folder)))


def _is_coco(file: Path) -> bool:
    """Class folders often come with a JSON file of their own, such as a class index."""
    if file.name.startswith("instances") or "annotations" in (file.stem, file.parent.name):
        return True
    with open_file(file) as stream:
        return b'"annotations"' in stream.read()


class _LargestMask(Labelled):
    def __init__(self, dataset: Dataset, least_share: float) -> None:
        self._dataset, self._least_share = dataset, least_share
        self.name, self.classes, self.ids = dataset.name, dataset.classes, dataset.ids
        self.skipped = list(dataset.skipped)

    def load(self, id: str) -> tuple[Image.Image, str | None]:
        sample = self._dataset.load(id)
        shares = {name: float(mask.mean()) for name, mask in sorted(sample.masks.items())}
        label = max(shares, key=shares.__getitem__, default=None)
        if label is None or shares[label] == 0 or shares[label] < self._least_share:
            return sample.image, None
        return sample.image, label


class _ClassFolders(Labelled):
    """An image's id is its path from its class's folder on."""

    def __init__(self, path: Path, split: str | None) -> None:
        root = _below_images(path)
        split = _choose_split(root, split)
        root = root if split is None else _below_images(root / split)
        self.name = path.name if split is None else f"{path.name}/{split}"
        files, others = _list_files(root)
        self._files = {name: file for name, file in files if "/" in name}
        if not self._files:
            raise UnghostError(
                f"{describe(root)} has no labelled images; put each in a folder named after its "
                "class, or pass a dataset with masks, such as COCO."
            )
        self.ids = tuple(self._files)
        self.classes = tuple(sorted({name.partition("/")[0] for name in self.ids}))
        self.skipped = [
            *(Skipped(name, "it is in no class folder") for name, _ in files if "/" not in name),
            *(Skipped(name, "its suffix is not an image's") for name in others if "/" in name),
        ]

    def load(self, id: str) -> tuple[Image.Image, str | None]:
        if id not in self._files:
            raise UnghostError(f"{self.name} has no image {id!r}; pass one of its ids.")
        return load_image(self._files[id]), id.partition("/")[0]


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
