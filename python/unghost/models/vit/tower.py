"""A vision transformer, whichever library its weights came from, and its forward pass."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost.models.base import Grid
from unghost.models.vit.heads import Head
from unghost.models.vit.layers import Block, Linear, Norm


@dataclass(frozen=True)
class Stem:
    """The weights that turn pixels into tokens."""

    kernel: Tensor  # [width, 3, patch height, patch width]
    bias: Tensor | None
    positions: Tensor  # [rows, columns, width], for the trained size
    prefix: Tensor  # [class and register tokens, width], their positions included
    norm: Norm | None

    @property
    def patch(self) -> tuple[int, int]:
        return self.kernel.shape[2], self.kernel.shape[3]

    @property
    def trained_grid(self) -> Grid:
        return self.positions.shape[0], self.positions.shape[1]

    def positions_on(self, grid: Grid, antialias: bool = False) -> Tensor:
        """[patches, width], for any grid. Even to enlarge, `antialias` takes another cubic."""
        if grid == self.trained_grid:
            return self.positions.flatten(0, 1)
        wide = self.positions.permute(2, 0, 1)[None].to(working_dtype(self.positions))
        resized = F.interpolate(wide, grid, mode="bicubic", antialias=antialias)
        return resized[0].flatten(1).T


@dataclass(frozen=True)
class VisionTower:
    stem: Stem
    blocks: tuple[Block, ...]
    head: Head


class ForwardPass:
    """A tower at one input size, with its constants made once.

    `precision` is that of the blocks' products. All else is in the dtype of the weights.
    """

    def __init__(
        self,
        tower: VisionTower,
        grid: Grid,
        precision: torch.dtype,
        mean: Sequence[float],
        std: Sequence[float],
        antialias: bool = False,
    ) -> None:
        stem, self._tower, self._precision = tower.stem, tower, precision
        wide, device = working_dtype(stem.kernel), stem.kernel.device
        self._mean, self._std = (torch.tensor(x, dtype=wide, device=device) for x in (mean, std))
        # Not a convolution, which cuDNN would round to TF32.
        self._embed = Linear(stem.kernel.permute(0, 2, 3, 1).flatten(1), stem.bias)
        self._positions = stem.positions_on(grid, antialias).to(stem.kernel.dtype)
        self._prefix = stem.prefix.to(stem.kernel.dtype)

    def standardise(self, pixels: Tensor) -> Tensor:
        """uint8 [..., 3] to the values that the model takes."""
        standard = pixels.to(self._mean.dtype).div_(255).sub_(self._mean).div_(self._std)
        return standard.to(self._positions.dtype)

    def __call__(self, pixels: Tensor, keep: int) -> list[Tensor]:
        """The last `keep` of: the first block's input, then each block's output."""
        states = deque([self._tokens(pixels)], keep)
        shape = (*states[-1].shape[:2], len(self._tower.blocks[-1].mlp.up.weight))
        scratch = states[-1].new_empty(shape, dtype=self._precision) if pixels.is_cpu else None
        for block in self._tower.blocks:
            fits = len(block.mlp.up.weight) == shape[-1]  # a pruned model's blocks may differ
            states.append(block(states[-1], self._precision, scratch if fits else None))
        return list(states)

    def _tokens(self, pixels: Tensor) -> Tensor:
        stem, (height, width) = self._tower.stem, self._tower.stem.patch
        patches = pixels.unflatten(2, (-1, width)).unflatten(1, (-1, height)).transpose(2, 3)
        standard = self.standardise(patches.contiguous()).flatten(3).flatten(1, 2)
        tokens = self._embed(standard).add_(self._positions)
        tokens = torch.cat([self._prefix.expand(len(tokens), -1, -1), tokens], 1)
        return tokens if stem.norm is None else stem.norm(tokens)


def working_dtype(tensor: Tensor) -> torch.dtype:
    """At least float32: the gradient of a cosine underflows in half precision."""
    return torch.promote_types(tensor.dtype, torch.float32)
