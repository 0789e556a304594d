"""Masks kept as PNG files: binary, or with a class's number in each pixel."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from unghost._utils.errors import UnghostError
from unghost.data.datasets.alignment import Photo
from unghost.data.datasets.base import Sample, is_background
from unghost.data.files import describe, open_file
from unghost.data.images import check_size, decoding

IGNORED = 255


def read_binary(path: Path) -> np.ndarray:
    """Return the opaque pixels of a mask with transparency, and otherwise those not black."""
    image = _open(path)
    if image.has_transparency_data or image.mode in ("P", "RGB"):
        colours = np.asarray(image.convert("RGBA"))
        values = colours[..., 3] if colours[..., 3].min() < 255 else _packed(colours)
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
    photo, source = Photo.open(image), describe(mask)
    values = np.asarray(_open(mask))
    if values.ndim == 3:
        if values.shape[2] != 3 or (values != values[..., :1]).any():
            raise UnghostError(
                f"{source} has colours or alpha; save class numbers as a palette or grey PNG."
            )
        values = values[..., 0]
    values = photo.align(values.astype(np.int32), source)
    found = np.unique(values).tolist()
    if unknown := [value for value in found if value not in names and value not in (0, IGNORED)]:
        raise UnghostError(
            f"{source} holds the value {unknown[0]}, which is no class's number; "
            "check the class list, and resize masks only by nearest neighbour."
        )
    masks: dict[str, np.ndarray] = {}
    for value in found:
        if value in names and not is_background(names[value]):
            masks[names[value]] = masks.get(names[value], False) | (values == value)
    ignore = values == IGNORED if IGNORED in found and IGNORED not in names else None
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


def _packed(colours: np.ndarray) -> np.ndarray:
    return colours[..., :3] @ np.array([1 << 16, 1 << 8, 1], np.int32)
