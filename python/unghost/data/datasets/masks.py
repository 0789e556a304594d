"""Masks kept as PNG files, binary or indexed, and lining masks up with a turned photo."""

import io
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from unghost._utils.errors import UnghostError
from unghost.data.datasets.base import Sample, Skipped, is_background
from unghost.data.files import describe, open_file, reading
from unghost.data.images import check_size, decode, decoding, upright_turn
from unghost.data.text import read_text

_IGNORED = 255
_IGNORED_NAMES = re.compile(r"_*(void|ignored?|unlabell?ed)_*", re.IGNORECASE)
_NUMBERED = re.compile(r"(\d{1,5})(?:\s*[,;:=]\s*|[.)]?\s+)(\S.*)")
_COMMENT = re.compile(r"^\s*#.*|\s#\s.*")
_SIDEWAYS = [Image.Transpose[n] for n in ("ROTATE_90", "ROTATE_270", "TRANSPOSE", "TRANSVERSE")]
_HOW = "write a value and a name on every line, as in '1 cat'"

Instance = tuple[str, str, str, Callable[[], np.ndarray]]
"""A mask's class, its name when skipped, its name in errors, and the function that reads it."""


@dataclass(frozen=True)
class UprightImage:
    """An upright image, and the turn that made it so."""

    path: Path
    image: Image.Image
    turn: Image.Transpose | None

    @classmethod
    def open(cls, path: Path) -> "UprightImage":
        with reading(path), open_file(path) as stream:
            content = stream.read()
        image = decode(content, os.fspath(path))
        try:
            with Image.open(io.BytesIO(content)) as stored:
                return cls(path, image, upright_turn(stored))
        except UnidentifiedImageError:  # a TIFF that only load_image reads
            return cls(path, image, None)

    def check(self, size: tuple[int, int], source: str) -> None:
        """Refuse labels of (width, height) unless they fit the image in exactly one way.

        Some labelling tools obey the EXIF tag and some do not, and only the size tells which.
        """
        width, height = self.image.size
        sideways = self.turn in _SIDEWAYS
        if size != (width, height) and not (sideways and size == (height, width)):
            raise UnghostError(
                f"{describe(self.path)} is {width} x {height}, but {source} is for "
                f"{size[0]} x {size[1]}; use the image at the size at which it was labelled."
            )
        if self.turn is not None and (width == height or not sideways):
            raise UnghostError(
                f"{describe(self.path)} has an EXIF orientation that keeps its size, so {source} "
                "could be for either way up; save it without the tag, as it was labelled."
            )

    def align(self, mask: np.ndarray, source: str) -> np.ndarray:
        """Return a mask as it lies on the upright image."""
        size = (mask.shape[1], mask.shape[0])
        self.check(size, source)
        if self.turn is None or size == self.image.size:
            return mask
        return np.array(Image.fromarray(mask).transpose(self.turn))

    def sample(self, id: str, instances: list[Instance]) -> Sample:
        """Unite each class's masks. One that cannot be read costs its class, and no more."""
        masks: dict[str, np.ndarray] = {}
        skipped, incomplete = [], set()
        for name, item, source, read in instances:
            try:
                mask = read()
            except UnghostError as error:
                skipped.append(Skipped(item, str(error)))
                incomplete.add(name)
            else:
                masks[name] = masks.get(name, False) | self.align(mask, source)
        masks = {name: mask for name, mask in masks.items() if name not in incomplete}
        present = frozenset(name for name, *_ in instances if name)
        return Sample(id, self.image, masks, present, skipped=tuple(skipped))


def read_binary(path: Path) -> np.ndarray:
    """Return the opaque pixels of a mask with transparency, and otherwise those not black."""
    image = _open(path)
    if image.has_transparency_data or image.mode in ("P", "RGB"):
        colours = np.asarray(image.convert("RGBA"))
        alpha, packed = colours[..., 3], colours.view("<u4")[..., 0] & 0xFFFFFF
        values = alpha if alpha.min() < 255 else packed
    else:
        values = np.asarray(image)
    mask = values != 0
    if np.unique(values[mask]).size > 1:
        raise UnghostError(
            f"{describe(path)} has several colours or soft edges; save it in black and white."
        )
    return mask


def indexed_sample(id: str, image: Path, mask: Path, names: Mapping[int, str]) -> Sample:
    """Read an image and its mask of numbers. Unless named, 0 is background and 255 ignored."""
    photo, source = UprightImage.open(image), describe(mask)
    values = np.asarray(_open(mask))
    if values.ndim == 3:
        if values.shape[2] != 3 or (values != values[..., :1]).any():
            raise UnghostError(
                f"{source} has colours or alpha; save class numbers as a palette or grey PNG."
            )
        values = values[..., 0]
    values = photo.align(values.astype(np.int32), source)
    found = np.unique(values).tolist()
    if unknown := [value for value in found if value not in names and value not in (0, _IGNORED)]:
        raise UnghostError(
            f"{source} holds the value {unknown[0]}, which is no class's number; "
            "check the class list, and resize masks only by nearest neighbour."
        )
    masks: dict[str, np.ndarray] = {}
    for value in found:
        if value in names and not is_background(names[value]):
            masks[names[value]] = masks.get(names[value], False) | (values == value)
    ignore = values == _IGNORED if _IGNORED in found and _IGNORED not in names else None
    return Sample(id, photo.image, masks, frozenset(masks), ignore)


def _open(path: Path) -> Image.Image:
    """Decode a PNG to its stored values, which `load_image` would turn into colours."""
    with open_file(path) as stream, decoding(describe(path)):
        if stream.read(4) != b"\x89PNG":
            raise UnghostError(f"{describe(path)} is not a PNG file; save masks as PNG.")
        image = Image.open(stream, formats=["PNG"])
        check_size(*image.size, describe(path))
        image.load()
        return image


def read_class_list(path: Path) -> dict[int, str]:
    """Read lines such as ``1 cat``, or bare names from 0 up of which the first is background.

    `read_words` drops repeats, which here would shift every later class.
    """
    source = describe(path)
    lines = [
        (number, text)
        for number, line in enumerate(read_text(path).split("\n"), 1)
        if (text := " ".join(_COMMENT.sub("", line).split()).rstrip(",; "))
    ]
    if not lines:
        raise UnghostError(f"{source} names no classes; {_HOW}.")
    if is_background(_unquoted(lines[0][1])):
        return {value: _unquoted(text) for value, (_, text) in enumerate(lines)}

    names: dict[int, str] = {}
    for number, text in lines:
        if not (match := _NUMBERED.fullmatch(text)):
            raise UnghostError(
                f"{source}, line {number}: cannot tell which value is {text[:60]!r}; "
                f"{_HOW}, or start a list of bare names with 'background' for 0."
            )
        value, name = int(match[1]), _unquoted(match[2])
        if names.setdefault(value, name) != name:
            raise UnghostError(
                f"{source}, line {number}: {value} is both {names[value]!r} and {name!r}; keep one."
            )
    if 0 not in names and is_background(names.get(1, "")):
        raise UnghostError(
            f"{source} starts at 1 with background; number it as the masks do, from 0."
        )
    return without_ignored(names)


def without_ignored(names: dict[int, str]) -> dict[int, str]:
    if len(names) > 1 and _IGNORED_NAMES.fullmatch(names.get(_IGNORED, "")):
        del names[_IGNORED]
    return names


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 2 and text[0] == text[-1] in "\"'" else text
