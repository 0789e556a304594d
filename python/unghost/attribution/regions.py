"""The connected parts of a mask."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

SPECK = 0.001  # of the photo: about half a cell of the default grid


@dataclass(frozen=True)
class Region:
    """Connected pixels of one prompt."""

    prompt: str
    index: int
    box: tuple[int, int, int, int]
    """Left, top, right and bottom. The last two are just outside, as `Image.crop` takes them."""
    area: int
    """In pixels: the region's, not the box's."""
    score: float
    """It ranks, and is no probability."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"box": list(self.box)}


def regions(
    prompt: str, index: int, mask: np.ndarray, scores: np.ndarray
) -> Iterator[tuple[Region, np.ndarray]]:
    """Each with its pixels within its box, and the highest of `scores` among them."""
    from scipy import ndimage

    for extent in ndimage.find_objects(mask.view(np.uint8)):  # at most one
        numbers, _ = ndimage.label(mask[extent], np.ones((3, 3)))
        top, left = extent[0].start, extent[1].start
        for number, (rows, columns) in enumerate(ndimage.find_objects(numbers), 1):
            pixels = numbers[rows, columns] == number
            values = scores[extent][rows, columns][pixels]
            box = left + columns.start, top + rows.start, left + columns.stop, top + rows.stop
            yield Region(prompt, index, box, values.size, float(values.max())), pixels


def ranked(found: Iterator[tuple[Region, np.ndarray]], size: tuple[int, int]) -> list[Region]:
    """All but the specks of a photo of this size, the highest score first."""
    large = (region for region, _ in found if region.area >= SPECK * size[0] * size[1])
    return sorted(large, key=lambda region: -region.score)
