"""Maps on a grid of cells: smoothed, resized and stretched. Any axes may come before the grid."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost.models.base import Grid

# A range below this share of the peak is rounding noise, which min-max would blow up.
_FLAT = 1e-6
_NEGLIGIBLE = 1e-12  # smaller weights make subnormal products, which a CPU is slow at


def min_max(maps: Tensor, floor: float = 0) -> Tensor:
    """Stretch each map to 0..1. A flat map, or one with no value above `floor`, becomes zeros."""
    low, high = maps.amin((-2, -1), keepdim=True), maps.amax((-2, -1), keepdim=True)
    has_peak = (high > floor) & (high - low > _FLAT * high.abs())
    return (maps - low).div_(high - low).masked_fill_(~has_peak, 0)


def resize(maps: Tensor, size: Grid) -> Tensor:
    """Bilinearly, for a few maps and a large size."""
    flat = maps.reshape(1, -1, *maps.shape[-2:])
    resized = F.interpolate(flat, size, mode="bilinear", align_corners=False)
    return resized.view(*maps.shape[:-2], *size)


def regrid(maps: Tensor, size: Grid) -> Tensor:
    """As `resize`, for many small maps, which torch's CUDA kernel would take one after another."""
    return maps if maps.shape[-2:] == size else _separably(maps, size, None)


def smooth(maps: Tensor, sigma: float, size: Grid | None = None) -> Tensor:
    """Gaussian means around `size` evenly spread centres. `sigma` is in cells."""
    return _separably(maps, size or (maps.shape[-2], maps.shape[-1]), sigma)


def smooth_to_mean(maps: Tensor, sigma: float) -> Tensor:
    """As `smooth`, with the map's mean beyond its edges.

    An edge would otherwise be the mean of fewer cells, so noisier, and hold too many of the peaks.
    """
    mean, (rows, columns) = maps.mean((-2, -1), keepdim=True), maps.shape[-2:]
    down, across = (_padded_weights(n, sigma, maps.dtype, maps.device) for n in (rows, columns))
    return torch.einsum("yh,...hx->...yx", down, (maps - mean) @ across.T).add_(mean)


def median(maps: Tensor) -> Tensor:
    """Over 3 x 3 cells of [..., rows, columns, maps], with the edges repeated.

    Each column of three is sorted once, for the three windows that hold it. A window's median is
    then that of its highest low, its middle middle and its lowest high.
    """
    above, here, below = _neighbours(maps, -3)
    low, high = above.minimum(here), above.maximum(here)
    middle = high.minimum(below).clamp_min_(low)
    left, here, right = _neighbours(low.clamp_max_(below), -2)
    low = left.maximum(here).clamp_min_(right)
    left, here, right = _neighbours(high.clamp_min_(below), -2)
    high = left.minimum(here).clamp_max_(right)
    return _middle(low, _middle(*_neighbours(middle, -2)), high)


def _neighbours(maps: Tensor, axis: int) -> list[Tensor]:
    count = maps.shape[axis]
    padded = torch.cat([maps.narrow(axis, 0, 1), maps, maps.narrow(axis, count - 1, 1)], axis)
    return [padded.narrow(axis, start, count) for start in range(3)]


def _middle(first: Tensor, second: Tensor, third: Tensor) -> Tensor:
    return first.maximum(second).clamp_max_(third).clamp_min_(first.minimum(second))


@lru_cache(64)
def _padded_weights(cells: int, sigma: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    cell = torch.arange(cells, dtype=torch.float64, device="cpu")
    weights = (-0.5 * ((cell[:, None] - cell) / sigma) ** 2).exp()
    return F.threshold(weights / weights.sum(1).max(), _NEGLIGIBLE, 0).to(dtype).to(device)


def _separably(maps: Tensor, size: Grid, sigma: float | None) -> Tensor:
    sides = zip(maps.shape[-2:], size, strict=True)
    down, across = (_weights(*side, sigma, maps.dtype, maps.device) for side in sides)
    return torch.einsum("yh,...hx->...yx", down, maps @ across.T)


@lru_cache(64)
def _weights(
    cells: int, centres: int, sigma: float | None, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """[centres, cells]: Gaussian or, without `sigma`, linear."""
    at, cell = (torch.arange(n, dtype=torch.float64, device="cpu") for n in (centres, cells))
    at = (at[:, None] + 0.5) * (cells / centres) - 0.5
    if sigma is None:
        weights = (1 - (at.clamp(0, cells - 1) - cell).abs()).relu()
    else:
        weights = F.threshold((-0.5 * ((at - cell) / sigma) ** 2).softmax(1), _NEGLIGIBLE, 0)
    return weights.to(dtype).to(device)
