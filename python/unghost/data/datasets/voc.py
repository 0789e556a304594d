"""Pascal VOC's class segmentation."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from unghost._utils.errors import UnghostError
from unghost.data.datasets.base import Dataset, Sample, Skipped, folder_holding, inside, look_up
from unghost.data.datasets.masks import indexed_sample
from unghost.data.files import describe, open_file
from unghost.data.text import read_text

# In the order of their values, from 1.
_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("dining table", "dog", "horse", "motorbike", "person", "potted plant", "sheep", "sofa"),
    *("train", "tv monitor"),
)


class Voc(Dataset):
    """An image's id is its line in the split's list."""

    classes = _CLASSES

    def __init__(self, path: Path, images: Path | None = None, split: str = "val") -> None:
        root, *others = _roots(path)
        if others:
            raise UnghostError(
                f"{describe(path)} holds both {root.name} and {others[0].name}; pass one of them."
            )
        folder = root / "ImageSets" / "Segmentation"
        lists = {file.stem: file for file in sorted(folder.glob("*.txt"))}
        if split not in lists:
            raise UnghostError(
                f"{describe(folder)} has no {split}.txt; add it, with one image's name a line"
                + (f", or choose a split from {', '.join(lists)}." if lists else ".")
            )
        lines = (line.strip() for line in read_text(lists[split]).split("\n"))
        counts = Counter(line for line in lines if line and not line.startswith("#"))
        self.name = f"{root.name}/{split}"
        self.ids = tuple(counts)
        self.skipped = tuple(
            Skipped(id, f"{split}.txt lists it {count} times; it is read once")
            for id, count in counts.items()
            if count > 1
        )
        self._files = {id: f"{id}.jpg" for id in counts}
        self._masks = root / "SegmentationClass"
        self._objects = root / "Annotations"
        places = [images or root / "JPEGImages"]
        self._images = folder_holding([*self._files.values()], places, given=images is not None)

    @staticmethod
    def matches(path: Path) -> bool:
        return bool(_roots(path))

    def load(self, id: str) -> Sample:
        image = inside(self._images, look_up(id, self._files, self.name))
        mask = inside(self._masks, f"{id}.png")
        sample = indexed_sample(id, image, mask, dict(enumerate(_CLASSES, 1)))
        if not (listed := inside(self._objects, f"{id}.xml")).is_file():
            return sample
        # A difficult object is void in the mask, and only this list has its class.
        try:
            with open_file(listed) as stream:
                objects = ElementTree.parse(stream).iterfind("object/name")
        except (ElementTree.ParseError, UnghostError, OSError, LookupError, ValueError) as error:
            reason = f"it cannot be read ({error}), so no class is known to be absent"
            return replace(sample, checked=frozenset(), skipped=(Skipped(listed.name, reason),))
        names = {"".join((each.text or "").split()) for each in objects}
        boxed = {name for name in _CLASSES if name.replace(" ", "") in names}
        return replace(sample, present=sample.present | boxed)


def _roots(path: Path) -> list[Path]:
    for pattern in ("", "VOC*/", "VOCdevkit/VOC*/"):
        if found := sorted(path.glob(f"{pattern}SegmentationClass")):
            return [folder.parent for folder in found]
    return []
