"""What every labelled dataset offers, whatever its layout on disk."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from types import MappingProxyType
from typing import TypeVar, cast

import numpy as np
from PIL import Image

from unghost._utils.errors import UnghostError
from unghost.data.files import describe, is_file, on_disk

_T = TypeVar("_T")


@dataclass(frozen=True)
class Skipped:
    """An image or an annotation that was left out, and why."""

    item: str
    reason: str


@dataclass(frozen=True)
class Sample:
    """One upright RGB image and its labels. Every array is bool [H, W]."""

    id: str
    image: Image.Image
    masks: Mapping[str, np.ndarray]
    """The union of each class's instances. A class has none if that would be incomplete."""
    present: frozenset[str]
    """Every class with any annotation, even a malformed or empty one: none of these is absent."""
    ignore: np.ndarray | None = None
    """Pixels to leave out of metrics."""
    skipped: tuple[Skipped, ...] = ()
    checked: frozenset[str] | None = None
    """The only classes that are known to be absent. None if every class was looked for."""
    unknown: frozenset[str] = frozenset()
    """Classes that may be in the image, though they have no annotation."""


class Dataset(ABC):
    """Images with masks, read one at a time. It can be pickled, and holds no pixels."""

    name: str
    classes: tuple[str, ...]
    """Unique, and without a background class."""
    ids: Sequence[str]
    """Unique, in a stable order, and the same wherever the dataset is kept."""
    skipped: tuple[Skipped, ...] = ()
    """Problems found on opening that belong to none of `ids`."""
    distractors: Mapping[str, tuple[str, ...]] | None = None
    """The dataset's own dictionary for each class, if it has one."""
    descendants: Mapping[str, frozenset[str]] = MappingProxyType({})
    """For a class that is a parent, the classes whose pixels are its own too."""
    supercategories: Mapping[str, str] = MappingProxyType({})
    """For a class that has one, the group that it belongs to: "animal" for "cat"."""
    origin: Mapping[str, str | None] | None = None  # what `open_dataset` needs to open it again

    @abstractmethod
    def load(self, id: str) -> Sample:
        """Read one image. A missing or broken file, or a mask of the wrong size, is an error."""

    def __len__(self) -> int:
        return len(self.ids)


def look_up(id: str, known: Mapping[str, _T], dataset: str) -> _T:
    if id not in known:
        raise UnghostError(f"{dataset} has no image {id!r}; pass one of its ids.")
    return known[id]


def is_background(name: str) -> bool:
    """Tell whether a class name is ``background``, as labelling tools spell it."""
    return name.strip("_ ").lower() == "background"


def inside(folder: Path, file_name: str) -> Path:
    """Join a listed name to its folder. Links are followed: they are the user's own."""
    name = PureWindowsPath(file_name)
    if name.anchor or ".." in name.parts:
        raise UnghostError(
            f"{describe(file_name)} points outside {describe(folder)}; "
            "make the name relative to that folder."
        )
    path = on_disk(folder, file_name)
    return Path(path) if isinstance(path, str) else cast(Path, path)


def folder_holding(names: Sequence[str], places: list[Path], *, given: bool) -> Path:
    """Return the first of the places that holds any of the files."""
    for place in places:
        if not names or any(is_file(on_disk(place, name)) for name in names):
            return place
    raise no_images(names, places, given)


def no_images(names: Sequence[str], places: list[Path], given: bool) -> UnghostError:
    """`given`: the user named the places."""
    shown = " or ".join(map(describe, dict.fromkeys(places[:1] if given else places)))
    remedy = "pass the folder of the images"
    if given:
        remedy = "make the listed names relative to that folder, or give the one that they start in"
    return UnghostError(
        f"None of the images, such as {describe(names[0])}, is in {shown}; {remedy}."
    )
