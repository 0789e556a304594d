"""The views of an image that the model is shown: the whole, and overlapping tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unghost.attribution.grids import regrid
from unghost.models.base import Features, Grid, ImageModel
from unghost.models.runtime import plain_computation, upload

MOST_TILES = 6
Box = tuple[float, float, float, float]  # left, top, right, bottom, as shares of the image
WHOLE: Box = (0, 0, 1, 1)


@dataclass(frozen=True)
class Layout:
    """The whole image and, if `tiles` > 1, that many half-overlapping tiles along each side."""

    grid: Grid
    tiles: int = 1

    @cached_property
    def merged(self) -> Grid:
        rows, columns = (side + (self.tiles - 1) * -(-side // 2) for side in self.grid)
        return rows, columns

    @cached_property
    def windows(self) -> list[tuple[slice, slice]]:
        """Each tile's rows and columns in the merged grid."""
        starts = [[i * -(-side // 2) for i in range(self.tiles)] for side in self.grid]
        corners = product(*starts) if self.tiles > 1 else []
        return [(slice(y, y + self.grid[0]), slice(x, x + self.grid[1])) for y, x in corners]

    @cached_property
    def boxes(self) -> tuple[Box, ...]:
        h, w = self.merged
        return WHOLE, *((x.start / w, y.start / h, x.stop / w, y.stop / h) for y, x in self.windows)

    def merge(self, maps: Tensor) -> Tensor:
        """Each cell's mean over the views that hold it: [images * views, ...] to [images, ...]."""
        if self.tiles == 1:
            return maps
        maps = maps.unflatten(0, (-1, len(self.boxes)))
        total, tiles = regrid(maps[:, 0], self.merged), regrid(maps[:, 1:], self.grid)
        for (rows, columns), tile in zip(self.windows, tiles.unbind(1), strict=True):
            total[..., rows, columns].add_(tile)
        return total.div_(_views_per_cell(self, total.device))


@lru_cache(16)
def _views_per_cell(layout: Layout, device: torch.device) -> Tensor:
    count = np.ones(layout.merged, np.float32)
    for window in layout.windows:
        count[window] += 1
    return torch.from_numpy(count).to(device)


@dataclass(frozen=True)
class Views:
    """An image, preprocessed. It does not keep the image, which may be huge."""

    pixels: list[np.ndarray]  # uint8, at the model's input size
    blank: bool  # of one colour


class Activations:
    """A batch of images after the forward pass. The features hold each one's views in turn."""

    def __init__(self, features: Features, boxes: tuple[Box, ...], blank: list[bool]) -> None:
        self.features, self.boxes, self.blank = features, boxes, blank
        self._selections: dict[tuple[Box, ...], Activations] = {}

    def __len__(self) -> int:
        return len(self.blank)

    def __getitem__(self, images: slice) -> "Activations":
        start, stop, _ = images.indices(len(self))
        if stop - start == len(self):
            return self  # with all that other plans have worked out
        views = slice(start * len(self.boxes), stop * len(self.boxes))
        return Activations(self.features[views], self.boxes, self.blank[images])

    def of(self, boxes: tuple[Box, ...]) -> "Activations":
        """Only these views of each image."""
        if boxes == self.boxes:
            return self
        if boxes not in self._selections:
            step, own = len(self.boxes), [self.boxes.index(box) for box in boxes]
            listed = [image * step + view for image in range(len(self)) for view in own]
            views = slice(own[0], None, step) if len(own) == 1 else listed  # a slice copies nothing
            self._selections[boxes] = Activations(self.features[views], boxes, self.blank)
        return self._selections[boxes]


class ViewEncoder:
    """From images to activations, for layouts on one grid. A view that they share is made once."""

    def __init__(
        self,
        model: ImageModel,
        layouts: Sequence[Layout],
        layers: int,
        half: bool = False,
        paper: bool = False,
    ) -> None:
        (grid,) = {layout.grid for layout in layouts}
        self._boxes = tuple(dict.fromkeys(box for layout in layouts for box in layout.boxes))
        self._model, self._size, self._device = model, model.input_size(grid), model.device
        self._forward = model.encoder(grid, layers, half, paper)

    def __call__(self, images: Sequence[Image.Image]) -> Activations:
        return self.encode([self.preprocess(image) for image in images])

    def preprocess(self, image: Image.Image) -> Views:
        """Threads can do this while `encode` has the model busy."""
        pixels = [self._model.preprocess(_crop(image, box), self._size) for box in self._boxes]
        return Views(pixels, blank=image.getcolors(maxcolors=1) is not None)

    def encode(self, batch: Sequence[Views]) -> Activations:
        """One upload and one forward pass."""
        with plain_computation(self._device):
            pixels = upload([view for views in batch for view in views.pixels], self._device)
            return Activations(self._forward(pixels), self._boxes, [each.blank for each in batch])


def _crop(image: Image.Image, box: Box) -> Image.Image:
    if box == WHOLE:
        return image
    # Rounded first, or an edge that falls on a whole pixel could be floored to the one before.
    left, top = int(round(box[0] * image.width, 6)), int(round(box[1] * image.height, 6))
    right, bottom = round(box[2] * image.width), round(box[3] * image.height)
    return image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
