"""A plain folder of images/ and masks/."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from unghost._utils.errors import UnghostError
from unghost.data.datasets.base import Dataset, Sample, Skipped, is_background, look_up
from unghost.data.datasets.masks import (
    Instance,
    UprightImage,
    indexed_sample,
    read_binary,
    read_class_list,
)
from unghost.data.files import address, describe, existing_folder, scan
from unghost.data.images import image_suffixes
from unghost.data.words import read_words

_INDEXED = "masks/<stem>.png"
# From a mask's path, without its suffix, to its image's stem and its class.
_LAYOUTS = {
    "masks/<stem>/<class>.png": lambda name: name.rpartition("/")[::2],
    "masks/<class>/<stem>.png": lambda name: name.partition("/")[::-2],
    _INDEXED: lambda name: (name, ""),
}


class Folder(Dataset):
    """An image's id is its path under images/, and its stem is that without the suffix."""

    def __init__(self, path: Path, images: Path | None = None) -> None:
        self.name = path.name
        skipped: list[Skipped] = []
        self._images = _pictures(images or existing_folder(path / "images"), "", skipped)
        masks = _pictures(path / "masks", "masks/", skipped)
        stems: dict[str, list[str]] = {}
        for id in self._images:
            stems.setdefault(_stem(id), []).append(id)
        layout, matched = _match(path, list(masks), stems)

        labels: dict[str, list[tuple[str, Path]]] = {}
        for name, file in masks.items():
            if name in matched:
                labels.setdefault(matched[name][0], []).append((matched[name][1], file))
            else:
                skipped.append(Skipped(f"masks/{name}", f"no image fits it as {layout}"))
        strays = (s.item.removeprefix("masks/") for s in skipped if s.item.startswith("masks/"))
        self._unknown = _possible_classes(strays, layout)
        self._labels: dict[str, list[tuple[str, Path]]] = {}
        for id in self._images:
            stem = _stem(id)
            if stem not in labels:
                skipped.append(Skipped(id, "it has no mask"))
            elif len(stems[stem]) > 1 or (layout == _INDEXED and len(labels[stem]) > 1):
                skipped.append(Skipped(id, "two images or two masks differ only in their suffix"))
            else:
                self._labels[id] = labels[stem]
        self.ids = tuple(self._labels)
        self.skipped = tuple(skipped)

        listed = path / "classes.txt"
        if layout == _INDEXED and not listed.is_file():
            raise UnghostError(
                f"{describe(listed)} does not exist; write it to name the values of {layout}, "
                "with lines such as '1 cat', or move binary masks to masks/<class>/<stem>.png."
            )
        self._values = read_class_list(listed) if layout == _INDEXED else {}
        names = self._values.values() or _binary_classes({c for _, c in matched.values()}, listed)
        self.classes = tuple(name for name in dict.fromkeys(names) if not is_background(name))

    @staticmethod
    def matches(path: Path) -> bool:
        return (path / "masks").is_dir()

    def load(self, id: str) -> Sample:
        labels = look_up(id, self._labels, self.name)
        if self._values:
            return indexed_sample(id, self._images[id], labels[0][1], self._values)
        instances: list[Instance] = [
            (name, f"{id}, mask of {name}", describe(file), partial(read_binary, file))
            for name, file in labels
            if not is_background(name)
        ]
        sample = UprightImage.open(self._images[id]).sample(id, instances)
        unknown = frozenset(self._unknown.get(_stem(id).casefold(), ()))
        return replace(sample, unknown=unknown - sample.present)


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _possible_classes(strays: Iterable[str], layout: str) -> dict[str, set[str]]:
    """By stem, the classes of unused files that start as it does: 1.npy, 1_b.png, 1.jpg.png."""
    found: dict[str, set[str]] = {}
    for stray in strays:
        stem, name = _LAYOUTS[layout](_stem(stray) or stray)
        for end in re.finditer(r"[\W_]|$", stem):
            found.setdefault(stem[: end.start()].casefold(), set()).add(name)
    return found


def _pictures(folder: Path, prefix: str, skipped: list[Skipped]) -> dict[str, Path]:
    """Return the image files by relative path, and add the other files to `skipped`."""
    found: dict[str, Path] = {}
    suffixes = image_suffixes()
    for stored in scan(address(folder)):
        file, name = folder / stored, unicodedata.normalize("NFC", stored)
        if file.suffix.lower() not in suffixes:
            skipped.append(Skipped(prefix + name, "its suffix is not an image's"))
        elif found.setdefault(name, file) != file:
            skipped.append(Skipped(prefix + name, "another file's name differs only in encoding"))
    return found


def _match(
    path: Path, masks: list[str], stems: dict[str, list[str]]
) -> tuple[str, dict[str, tuple[str, str]]]:
    """Return the layout that gives the most masks an image, and each one's stem and class."""
    readings = []
    for layout, split in _LAYOUTS.items():
        pairs = {name: split(_stem(name)) for name in masks}
        readings.append((layout, {name: pair for name, pair in pairs.items() if pair[0] in stems}))
    best, *others = sorted(readings, key=lambda reading: -len(reading[1]))
    if not best[1]:
        raise UnghostError(
            f"No mask in {describe(path)} is named after an image; use {' or '.join(_LAYOUTS)}, "
            "where <stem> is the image's path under images/ without its suffix."
        )
    for layout, matched in others:
        if len(matched) == len(best[1]) and matched != best[1]:
            raise UnghostError(
                f"The masks in {describe(path)} fit both {best[0]} and {layout}; "
                "keep to one layout, and name no image after a class."
            )
    return best


def _binary_classes(found: set[str], listed: Path) -> list[str]:
    """Refuse two spellings of a class, since each would count as absent where the other is."""
    names = read_words(listed) if listed.is_file() else sorted(found)
    if missing := sorted(name for name in found.difference(names) if not is_background(name)):
        raise UnghostError(
            f"{describe(listed)} lacks {missing[0]!r}, which has masks; add it, spelt the same."
        )
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(name.lower().replace("_", " "), name)) != name:
            raise UnghostError(
                f"{describe(listed.parent)} has the classes {other!r} and {name!r}; "
                "spell them the same."
            )
    return names
