"""Maps on a grid of cells: smoothed, resized and stretched. Any axes may come before the grid."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost.models.base import Grid

# A range below this share of the peak is rounding noise, which min-max would blow up.
_FLAT = 1e-6


def min_max(maps: Tensor, floor: float = 0) -> Tensor:
    """Stretch each map to 0..1. A flat map, or one with no value above `floor`, becomes zeros."""
    low, high = maps.amin((-2, -1), keepdim=True), maps.amax((-2, -1), keepdim=True)
    has_peak = (high > floor) & (high - low > _FLAT * high.abs())
    return (maps - low).div_(high - low).masked_fill_(~has_peak, 0)


def resize(maps: Tensor, size: Grid) -> Tensor:
    if maps.shape[-2:] == size:
        return maps
    flat = maps.reshape(1, -1, *maps.shape[-2:])
    resized = F.interpolate(flat, size, mode="bilinear", align_corners=False)
    return resized.view(*maps.shape[:-2], *size)


def smooth(maps: Tensor, sigma: float, size: Grid | None = None) -> Tensor:
    """Gaussian means around `size` evenly spread centres. `sigma` is in cells."""
    height, width = maps.shape[-2:]
    rows, columns = size or (height, width)
    down = _gaussian(height, rows, sigma, maps.dtype, maps.device)
    across = _gaussian(width, columns, sigma, maps.dtype, maps.device)
    return torch.einsum("yh,...hx->...yx", down, maps @ across.T)


@lru_cache(64)
def _gaussian(
    cells: int, centres: int, sigma: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    at, cell = (torch.arange(n, dtype=torch.float64, device="cpu") for n in (centres, cells))
    distances = (at[:, None] + 0.5) * (cells / centres) - 0.5 - cell
    return (-0.5 * (distances / sigma) ** 2).softmax(1).to(dtype).to(device)
