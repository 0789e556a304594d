"""The views of an image that the model is shown: the whole, and overlapping tiles."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product

import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from unghost.models.diffusion import Diffusion, Latent
from unghost.models.runtime import plain_computation
from unghost.models.vit.encoder import DualEncoder
from unghost.models.vit.trace import Trace

MOST_TILES = 6
Grid = tuple[int, int]
Box = tuple[float, float, float, float]  # left, top, right, bottom, as shares of the image


@dataclass(frozen=True)
class Layout:
    """The whole image and, if `tiles` > 1, that many half-overlapping tiles along each side."""

    grid: Grid
    tiles: int = 1

    @property
    def boxes(self) -> list[Box]:
        (height, width), (rows, columns) = self.grid, self.merged
        tiles = [
            (x / columns, y / rows, (x + width) / columns, (y + height) / rows)
            for y, x in self._corners
        ]
        return [(0.0, 0.0, 1.0, 1.0), *tiles]

    def merge(self, maps: Sequence[Tensor]) -> Tensor:
        """Each cell's mean over the views that hold it, from [queries, ...] in `boxes`' order."""
        if self.tiles == 1:
            return maps[0]
        total = resize(maps[0], self.merged)
        count = total.new_ones(self.merged)
        for (y, x), tile in zip(self._corners, maps[1:], strict=True):
            window = (..., slice(y, y + self.grid[0]), slice(x, x + self.grid[1]))
            total[window] += resize(tile, self.grid)
            count[window] += 1
        return total / count

    @property
    def _offsets(self) -> list[list[int]]:
        return [[i * -(-side // 2) for i in range(self.tiles)] for side in self.grid]

    @property
    def _corners(self) -> list[tuple[int, ...]]:
        return list(product(*self._offsets)) if self.tiles > 1 else []

    @property
    def merged(self) -> Grid:
        return self._offsets[0][-1] + self.grid[0], self._offsets[1][-1] + self.grid[1]


@dataclass(frozen=True)
class Shot:
    """An image's views at the model's input size. It does not keep the image, which may be huge."""

    views: dict[tuple[Grid, Box], Tensor]
    blank: bool  # of one colour
    resized: dict[Grid, Image.Image] = field(default_factory=dict)  # for a diffusion model


@dataclass(frozen=True)
class Scene:
    """The forward passes of an image's views."""

    blank: bool
    _traces: dict[tuple[Grid, Box], Trace]
    latents: dict[Grid, Latent] = field(default_factory=dict)  # a diffusion model's, by input size

    def views(self, layout: Layout) -> list[Trace]:
        return [self._traces[layout.grid, box] for box in layout.boxes]


class Camera:
    """`shoot` needs no model, so threads can run it while `encode` has the model busy."""

    def __init__(self, encoder: DualEncoder | Diffusion, layouts: Iterable[Layout]) -> None:
        self._encoder = encoder
        self._boxes: dict[Grid, dict[Box, None]] = {}  # layouts that share a view encode it once
        for layout in layouts:
            self._boxes.setdefault(layout.grid, {}).update(dict.fromkeys(layout.boxes))
        if not isinstance(encoder, Diffusion):
            self._sizes = {grid: encoder.input_size(grid) for grid in self._boxes}

    def shoot(self, image: Image.Image) -> Shot:
        blank = image.getcolors(maxcolors=1) is not None
        if isinstance(self._encoder, Diffusion):
            return Shot({}, blank, {size: self._encoder.fit(image, size) for size in self._boxes})
        views = {
            (grid, box): self._encoder.pixels(_crop(image, box), self._sizes[grid])
            for grid, boxes in self._boxes.items()
            for box in boxes
        }
        return Shot(views, blank)

    def encode(self, shots: Sequence[Shot]) -> list[Scene]:
        """One batched pass per input size."""
        encoder, scenes = self._encoder, [Scene(shot.blank, {}) for shot in shots]
        if isinstance(encoder, Diffusion):
            for shot, scene in zip(shots, scenes, strict=True):
                scene.latents.update({s: encoder.encode(i, s) for s, i in shot.resized.items()})
            return scenes
        for grid, boxes in self._boxes.items():
            _trace(encoder, shots, scenes, grid, list(boxes))
        return scenes

    def complete(self, scene: Scene, shot: Shot, layout: Layout) -> None:
        """Encode those of a layout's views that `scene` lacks."""
        if isinstance(self._encoder, Diffusion):
            if not scene.latents:
                scene.latents.update(self.encode([shot])[0].latents)
        elif new := [box for box in layout.boxes if (layout.grid, box) not in scene._traces]:
            _trace(self._encoder, [shot], [scene], layout.grid, new)


def _trace(
    encoder: DualEncoder, shots: Sequence[Shot], scenes: list[Scene], grid: Grid, boxes: list[Box]
) -> None:
    with plain_computation(encoder.device):
        pixels = [shot.views[grid, box] for shot, box in product(shots, boxes)]
        traces = encoder.trace_pixels(pixels, grid)
    for (scene, box), trace in zip(product(scenes, boxes), traces, strict=True):
        scene._traces[grid, box] = trace


def encode(
    encoder: DualEncoder | Diffusion, images: Sequence[Image.Image], layouts: Iterable[Layout]
) -> list[Scene]:
    camera = Camera(encoder, layouts)
    return camera.encode([camera.shoot(image) for image in images])


def resize(maps: Tensor, size: Grid) -> Tensor:
    return F.interpolate(maps[None], size, mode="bilinear", align_corners=False)[0]


def _crop(image: Image.Image, box: Box) -> Image.Image:
    if box == (0, 0, 1, 1):
        return image
    # Rounded first, or an edge that falls on a whole pixel could be floored to the one before.
    left, top = int(round(box[0] * image.width, 6)), int(round(box[1] * image.height, 6))
    right, bottom = round(box[2] * image.width), round(box[3] * image.height)
    return image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
