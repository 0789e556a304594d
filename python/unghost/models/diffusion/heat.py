"""The mean of cross-attention maps over layers, heads and steps."""

import torch.nn.functional as F
from torch import Tensor

from unghost._utils.errors import UnghostError


class HeatMean:
    """Sums at each layer's own resolution: upsampling is linear, so it can wait until the end."""

    def __init__(self, size: tuple[int, int]) -> None:
        self._size = size
        self._sums: dict[int, Tensor] = {}
        self._heads = 0

    def add(self, heat: Tensor, heads: int) -> None:
        """`heat` is [..., pixels], a mean over `heads`."""
        pixels = heat.shape[-1]
        self._sums[pixels] = heads * heat.detach().float() + self._sums.get(pixels, 0)
        self._heads += heads

    @property
    def empty(self) -> bool:
        return not self._heads

    def maps(self, index: tuple[int | list[int], ...] = ()) -> Tensor:
        """Float32 [..., latent height, latent width] on the CPU, for `index` into the `...`."""
        first, *rest = (self._upsampled(total[index].cpu()) for total in self._sums.values())
        return sum(rest, first) / self._heads

    def _upsampled(self, total: Tensor) -> Tensor:
        height, width = self._size
        while height * width > total.shape[-1]:
            height, width = (height + 1) // 2, (width + 1) // 2  # as the UNet's strided convolution
        if height * width != total.shape[-1]:
            raise UnghostError(
                f"A layer's {total.shape[-1]} positions do not form a grid of the {self._size} "
                "latent: turn off token merging or tiling, or choose a rounder size."
            )
        grids = total.reshape(1, -1, height, width)
        return F.interpolate(grids, self._size, mode="bilinear").reshape(
            *total.shape[:-1], *self._size
        )
