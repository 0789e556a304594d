"""A ViT that an adapter described: it runs on borrowed weights, and has every method."""

from collections.abc import Callable
from fractions import Fraction

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost.models.base import Capability, Footprint, Grid
from unghost.models.runtime import plain_computation, require_finite
from unghost.models.vision import LibraryPass, Vision
from unghost.models.vit.tower import ForwardPass, VisionTower
from unghost.models.vit.trace import REGION_LAYERS, Trace

_QUICK_GRID = (3, 3)


class DescribedVit(Vision):
    capabilities = frozenset(Capability) - {Capability.KEY_PROJECTION, Capability.CLASSES}

    def __init__(self, library: LibraryPass, tower: VisionTower) -> None:
        self._library, self._tower = library, tower

    @property
    def family(self) -> str:
        return self._tower.head.family

    @property
    def depth(self) -> int:
        return len(self._tower.blocks)

    @property
    def trained_grid(self) -> Grid:
        return self._tower.stem.trained_grid

    @property
    def cell(self) -> tuple[Fraction, Fraction]:
        height, width = self._tower.stem.patch
        return Fraction(height), Fraction(width)

    @property
    def probe_size(self) -> tuple[int, int]:
        return self.input_size(_QUICK_GRID)

    def encoder(
        self, grid: Grid, layers: int, half: bool, paper: bool
    ) -> Callable[[Tensor], Trace]:
        tower, form = self._tower, self._library.form
        precision = torch.float16 if half else tower.stem.kernel.dtype
        with plain_computation(self._library.device):
            forward = ForwardPass(tower, grid, precision, form.mean, form.std, paper)
        keep = max(layers, REGION_LAYERS) + 1  # a block's input, and its output
        return lambda pixels: Trace(tower, forward(pixels, keep), grid, precision)

    def embed(self, pixels: Tensor) -> Tensor:
        height, width = self._tower.stem.patch
        rows, columns = pixels.shape[1] // height, pixels.shape[2] // width
        whole = pixels[:, : rows * height, : columns * width]  # as a convolution drops the rest
        return self.encoder((rows, columns), 0, False, False)(whole).embedding()

    def footprint(self, grid: Grid, layers: int, needs: Capability) -> Footprint:
        tower = self._tower
        (hidden, width), heads = tower.blocks[-1].mlp.up.weight.shape, tower.blocks[-1].heads
        tokens = len(tower.stem.prefix) + grid[0] * grid[1]
        forward = 4 * tokens * (2 * hidden + (layers + 8) * width)
        if needs is Capability.DENSE_FEATURES:
            return Footprint(forward, method=4 * tokens * (2 * hidden + 3 * width), prompt=0)
        if needs is Capability.HEAD_SHARES:
            return Footprint(forward, 4 * tokens * (layers + 16) * width, prompt=4 * 3 * width)
        method = 4 * tokens * (layers + 1) * (hidden + 4 * width + heads * tokens)
        return Footprint(forward, method, prompt=4 * 2 * (hidden + width))

    def agrees(self, size: tuple[int, int]) -> bool:
        """With the library's own forward pass."""
        library = self._library
        pixels = library.noise(size)
        ours = self.embed(pixels)
        require_finite(ours, f"The vision tower of {library.name}")
        theirs = F.normalize(library.embed(library.standardise(pixels)).to(ours), dim=-1)
        return ours.shape == theirs.shape and bool((ours - theirs).norm() <= library.tolerance)
