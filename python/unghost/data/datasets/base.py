"""What every labelled dataset offers, whatever its layout on disk."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import TypeVar

import numpy as np
from PIL import Image

from unghost._utils.errors import UnghostError
from unghost.data.files import describe, on_disk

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
    """The union of each class's instances. A class with a malformed annotation has none."""
    present: frozenset[str]
    """Every class with any annotation, even a malformed or empty one: none of these is absent."""
    ignore: np.ndarray | None = None
    """Pixels to leave out of metrics."""
    skipped: tuple[Skipped, ...] = ()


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
    return Path(on_disk(folder, file_name))


def folder_holding(names: tuple[str, ...], places: list[Path]) -> Path:
    """Return the first of the places that holds any of the files."""
    for place in places:
        if not names or any(os.path.isfile(on_disk(place, name)) for name in names):
            return place
    raise UnghostError(
        f"None of the images, such as {describe(names[0])}, is in "
        f"{' or '.join(map(describe, dict.fromkeys(places)))}; pass the folder of the images."
    )
