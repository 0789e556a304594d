"""A vision transformer, whichever library its weights came from."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost.models.vit.heads import Head
from unghost.models.vit.layers import Block, Norm


@dataclass(frozen=True)
class Stem:
    """Pixels to tokens, at any size that is a whole number of patches."""

    kernel: Tensor  # [width, 3, patch height, patch width]
    bias: Tensor | None
    positions: Tensor  # [rows, columns, width], for the trained size
    prefix: Tensor  # [class and register tokens, width], their positions included
    norm: Norm | None

    @property
    def patch(self) -> tuple[int, int]:
        return self.kernel.shape[2], self.kernel.shape[3]

    @property
    def trained_grid(self) -> tuple[int, int]:
        return self.positions.shape[0], self.positions.shape[1]

    def __call__(self, pixels: Tensor) -> Tensor:
        patches = F.conv2d(pixels.to(self.kernel), self.kernel, self.bias, stride=self.patch)
        positions = self.positions.permute(2, 0, 1)[None]
        if patches.shape[2:] != self.trained_grid:
            wide = positions.to(working_dtype(positions))
            positions = F.interpolate(wide, patches.shape[2:], mode="bicubic", align_corners=False)
        tokens = (patches + positions.to(patches.dtype)).flatten(2).mT
        tokens = torch.cat([self.prefix.to(tokens.dtype).expand(len(tokens), -1, -1), tokens], 1)
        return tokens if self.norm is None else self.norm(tokens)


@dataclass(frozen=True)
class VisionTower:
    stem: Stem
    blocks: tuple[Block, ...]
    head: Head

    def states(self, pixels: Tensor) -> list[Tensor]:
        """The forward pass: the first block's input, then each block's output, all [B, N, W]."""
        states = [self.stem(pixels)]
        for block in self.blocks:
            states.append(block(states[-1]))
        return states


def working_dtype(tensor: Tensor) -> torch.dtype:
    """At least float32: the gradient of a cosine underflows in half precision."""
    return torch.promote_types(tensor.dtype, torch.float32)
