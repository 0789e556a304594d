"""An image as a chat model was shown it, with the place in the photo of each patch and token."""

from dataclasses import dataclass

from torch import Tensor

# Left, top, right and bottom, as shares of the upright photo. Padding lies beyond 0 to 1.
Box = tuple[float, float, float, float]
WHOLE: Box = (0.0, 0.0, 1.0, 1.0)


@dataclass(frozen=True, eq=False)
class Tile:
    """One view of the photo, or of a part. Each of its two grids divides the box evenly."""

    box: Box
    tokens: Tensor  # long [rows, columns] on the CPU: each cell's row in `EncodedImage.features`
    patches: Tensor  # likewise, and usually finer: each cell's row in `EncodedImage.patches`


@dataclass(frozen=True, eq=False)
class EncodedImage:
    """All that the language model needs of an image. The floats are on the model's device."""

    tiles: list[Tile]  # class and newline tokens, and patches that are dropped, are in none
    patches: Tensor  # [patches, vision width]: the vision tower's output, before the connector
    features: Tensor  # [image tokens, width]: what stands in the place of the image tokens
    # [layers, image tokens, width]: what Qwen3-VL adds after its first layers; no layers elsewhere.
    # It comes from the middle of the tower, so neither `patches` nor `features` has a say in it.
    deepstack: Tensor
    ids: list[int]  # the prompt, up to the end of the image
    positions: Tensor  # [..., ids]
    slots: Tensor  # long [image tokens] on the CPU: where each is in `ids`
    pictures: int  # how many the tower was shown; `patches` has as many rows for each
    size: tuple[int, int]  # the photo's width and height, as the family was given it


def within(outer: Box, inner: Box) -> Box:
    """The part of `outer` that `inner` names in shares of it."""
    left, top, right, bottom = outer
    width, height = right - left, bottom - top
    x0, y0, x1, y1 = inner
    return left + x0 * width, top + y0 * height, left + x1 * width, top + y1 * height


def grid_boxes(rows: int, columns: int) -> list[Box]:
    """The photo in equal parts, in reading order."""
    return [
        (column / columns, row / rows, (column + 1) / columns, (row + 1) / rows)
        for row in range(rows)
        for column in range(columns)
    ]


def padded_box(size: tuple[int, int], canvas: tuple[int, int] = (1, 1)) -> Box:
    """A canvas of that shape, when the photo is as large as fits in the middle of it."""
    wider = canvas[0] * size[1] / (canvas[1] * size[0])
    x, y = max(wider - 1, 0) / 2, max(1 / wider - 1, 0) / 2
    return -x, -y, 1 + x, 1 + y
