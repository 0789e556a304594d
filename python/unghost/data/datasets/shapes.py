"""From a COCO annotation's polygons or run lengths to a mask."""

from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from unghost._utils.errors import UnghostError

# pycocotools takes about 80 bytes for each pixel of a polygon's outline.
_MAX_OUTLINE = 2_000_000


def decode_mask(segmentation: Any, height: int, width: int) -> np.ndarray:
    """Return a bool [height, width] mask, or raise with what is wrong with the annotation.

    pycocotools trusts its input: bad counts overrun its buffers and a far-off point exhausts
    memory. So it sees only polygons that were checked, and run lengths are expanded here.
    """
    if isinstance(segmentation, dict):
        return _from_runs(segmentation, height, width)
    if not isinstance(segmentation, list) or not segmentation:
        raise UnghostError("it has no polygons or run lengths")
    polygons = [_checked(polygon, height, width) for polygon in segmentation]
    merged = coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
    return _from_runs(merged, height, width)


def _checked(polygon: Any, height: int, width: int) -> list[float]:
    if not isinstance(polygon, list) or not set(map(type, polygon)) <= {int, float}:
        raise UnghostError("a polygon is not a list of numbers, as in [[x1, y1, x2, y2, ...]]")
    if len(polygon) < 6 or len(polygon) % 2:
        raise UnghostError(f"a polygon has {len(polygon)} numbers, not 3 or more x, y pairs")
    reach = max(height, width)
    if not all(-reach <= value <= 2 * reach for value in polygon):
        raise UnghostError("a polygon has a point that is not a number or is far off the image")
    points = np.array(polygon, float).reshape(-1, 2)
    if np.abs(points - np.roll(points, 1, axis=0)).max(axis=1).sum() > _MAX_OUTLINE:
        raise UnghostError(f"a polygon's outline is over {_MAX_OUTLINE:,} pixels long")
    return polygon


def _from_runs(rle: dict[str, Any], height: int, width: int) -> np.ndarray:
    if rle.get("size") != [height, width]:
        raise UnghostError(
            f"its run lengths have size {rle.get('size')!r:.40}, not [{height}, {width}]"
        )
    counts = rle.get("counts")
    if isinstance(counts, str | bytes):
        counts = _uncompress(counts.encode(errors="replace") if isinstance(counts, str) else counts)
    if not isinstance(counts, list) or not all(
        type(count) in (int, float) and count >= 0 and count % 1 == 0 for count in counts
    ):
        raise UnghostError("its run lengths are not whole numbers of 0 or more")
    if max(counts, default=0) > height * width or sum(counts) != height * width:
        raise UnghostError(f"its run lengths do not add up to {width} x {height} pixels")
    # Runs go down the columns, and start with background.
    values = np.arange(len(counts)) % 2 == 1
    return np.repeat(values, np.array(counts, np.int64)).reshape(width, height).T


def _uncompress(text: bytes) -> list[int]:
    """Read signed numbers of five bits a character. From the fourth on, they are differences."""
    counts: list[int] = []
    value = shift = 0
    for character in text:
        bits = character - 48
        if not 0 <= bits < 64 or shift > 35:
            raise UnghostError("its compressed run lengths are damaged")
        value |= (bits & 31) << shift
        shift += 5
        if not bits & 32:
            if bits & 16:
                value -= 1 << shift
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    if shift:
        raise UnghostError("its compressed run lengths are cut short")
    return counts
