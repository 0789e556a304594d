"""The ids that a COCO file gives to an image and to a prompt, for results that refer to it."""

import difflib
import os
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from unghost._utils.errors import UnghostError
from unghost._utils.storage import Location, is_url
from unghost.data.datasets.coco import Instances
from unghost.data.datasets.masks import UprightImage
from unghost.data.files import describe
from unghost.data.images import turn_of
from unghost.data.text import read_json, visible
from unghost.data.truth import Classes

_UNDOING = {
    Image.Transpose.ROTATE_90: Image.Transpose.ROTATE_270,
    Image.Transpose.ROTATE_270: Image.Transpose.ROTATE_90,
}  # every other turn undoes itself


class Frame(NamedTuple):
    """An image as it was labelled."""

    id: Any
    file_name: str
    size: tuple[int, int]
    turn: Image.Transpose | None
    """What makes it upright, if it was labelled on its side."""

    def labelled(self, mask: np.ndarray) -> np.ndarray:
        """A mask of the upright photo, as it lies on this one."""
        if self.turn is None:
            return mask
        return np.asarray(Image.fromarray(mask).transpose(_UNDOING.get(self.turn, self.turn)))


class CocoIds:
    """Ids stay as the file has them, numbers or text, since pycocotools compares them so."""

    def __init__(self, annotations: Location) -> None:
        if not isinstance(annotations, str | os.PathLike):
            raise UnghostError(
                f"annotations is the path of a COCO file, not a {type(annotations).__name__}."
            )
        if is_url(annotations) or not (path := Path(annotations).expanduser()).is_file():
            raise UnghostError(
                "The annotations are no file on this machine: give a COCO file's path."
            )
        document, self._file = read_json(path), describe(path)
        if isinstance(document, dict):
            document.setdefault("annotations", [])  # a test set has none
        instances = Instances(path, document, masks=False)
        names = {id(entry): name for name, entry in instances.entries.items()}
        # By the last part of their names.
        self._images = defaultdict[str, dict[Any, tuple[str, tuple[Any, Any]]]](dict)
        for record in _records(document["images"]):
            if entry := instances.entry_of(record.get("id")):
                name = names[id(entry)]
                self._images[_parts(name)[-1]][record["id"]] = name, entry.size
        self._categories = defaultdict[str, list[Any]](list)
        for record in _records(document["categories"]):
            name = visible(record["name"]).strip() if isinstance(record.get("name"), str) else ""
            if name and isinstance(record.get("id"), int | float | str):
                self._categories[name].append(record["id"])
        self._used = {
            str(record.get("category_id")) for record in _records(document["annotations"])
        }
        self._classes = Classes(self._categories)

    def category(self, prompt: str, within: str | None = None) -> tuple[str, Any]:
        """Its name and id. A part may be called "cat head" or "head"."""
        fitting = self._classes.fitting(f"{within} {prompt}") if within else []
        names = [
            name for spellings in fitting or self._classes.fitting(prompt) for name in spellings
        ]
        if not names:
            near = difflib.get_close_matches(prompt.casefold(), self._categories, 3, 0.5)
            some = ", ".join(f"{name!r:.40}" for name in near or list(self._categories)[:8])
            raise UnghostError(
                f"The prompt {prompt!r:.60} is no category of {self._file}: leave it out, or spell "
                f"it as one, such as {some or 'those that you add to the file'}."
            )
        names = [prompt] if prompt in names else names
        found = list(dict.fromkeys((n, id) for n in names for id in self._categories[n]))
        # Roboflow's exports have a parent of the same name, which is never annotated.
        found = [each for each in found if str(each[1]) in self._used] or found
        if len(found) > 1:
            both = " and ".join(f"{name!r:.40} ({id})" for name, id in found[:2])
            raise UnghostError(
                f"The prompt {prompt!r:.60} fits the categories {both} of {self._file}: give each "
                "its own name there, and spell the prompt so."
            )
        return str(found[0][0]), found[0][1]

    def image(self, name: str, photo: Image.Image) -> Frame:
        """The record whose `file_name` is the end of this path, or ends with it."""
        own, fits = _parts(name), defaultdict[tuple[int, bool], list[Frame]](list)
        for id, (file_name, size) in self._images.get(own[-1], {}).items():
            listed = _parts(file_name)
            if listed[-(shared := min(len(own), len(listed))) :] == own[-shared:]:
                fits[shared, listed == own].append(Frame(id, file_name, size, turn_of(photo)))
        if not fits:
            raise UnghostError(
                f"{describe(name)} is not among the images of {self._file}: leave it out, or name "
                "it as its file_name there."
            )
        frame, *others = fits[max(fits)]
        if others:
            both = " and ".join(f"{each.file_name!r} ({each.id})" for each in (frame, others[0]))
            raise UnghostError(
                f"{describe(name)} fits the images {both} of {self._file}: name it in full, and "
                "list it only once there."
            )
        if frame.size == (None, None) and frame.turn is None:
            return frame._replace(size=photo.size)
        try:
            size = int(frame.size[0]), int(frame.size[1])
        except (TypeError, ValueError, OverflowError):
            raise UnghostError(
                f"{describe(name)} has no whole width and height in {self._file}; add those at "
                "which it was labelled."
            ) from None
        UprightImage(Path(name), photo, frame.turn).check(size, f"its record in {self._file}")
        return frame._replace(size=size, turn=None if size == photo.size else frame.turn)


def _records(listed: list[Any]) -> list[dict[str, Any]]:
    return [record for record in listed if isinstance(record, dict)]


def _parts(name: str) -> list[str]:
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    return [part for part in parts if part not in ("", ".")] or [""]
