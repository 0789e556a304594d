"""A checked, possibly ragged batch of bags for Semi-NMF, read a chunk at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost.ops import capture, checks

# On a CPU, a chunk should stay in cache; on a GPU, it should fill the device.
_CPU_CHUNK_FLOATS = 1 << 22
_CUDA_CHUNK_FLOATS = 1 << 27

_PLAIN_PEAKS = (2.0**-12, 2.0**20)  # a bag outside is rescaled, or its squares could leave float32
_MOST_L1 = 1e18  # far beyond any rescaled bag, and still finite in float32


@dataclass(frozen=True, eq=False)
class Chunk:
    """Consecutive bags, finite and of moderate size. In a CUDA graph, that is taken on trust."""

    span: slice
    """Which bags."""
    rows: Tensor
    """[sum(sizes), p], contiguous. It may be the caller's memory."""
    sizes: list[int]
    scales: list[float]
    """The power of two that each bag was divided by."""
    l1: list[float]
    """Each bag's penalty, in the units of its rescaled rows."""


class Bags:
    """A [B, M, p] tensor, or a list of B tensors [M_i, p], and the penalty on their codes."""

    def __init__(self, bags: object, l1: object = 0.0) -> None:
        self._stacked: Tensor | None = None
        if isinstance(bags, list | tuple):
            if not bags:
                raise UnghostError("bags is an empty list; pass at least one [M, d] tensor.")
            given = [
                checks.float_tensor(bag, f"bags[{i}]", "[M, d]", (2,)) for i, bag in enumerate(bags)
            ]
        else:
            self._stacked = checks.float_tensor(bags, "bags", "[B, M, d] (or a list)", (3,))
            given = [self._stacked]
        self.dim, self.device = given[0].shape[-1], given[0].device
        for bag in given:
            checks.has_memory(bag, "bags")
            if bag.shape[-1] != self.dim:
                raise UnghostError(f"bags have d={self.dim} and d={bag.shape[-1]}; use one d.")
            if bag.device != self.device:
                raise UnghostError(
                    f"bags are on {self.device} and {bag.device}; move them to one device."
                )
        self.dtype = checks.compute_dtype(*given)
        self._items = given if self._stacked is None else list(self._stacked)
        self.sizes = [len(bag) for bag in self._items]
        self._l1 = _penalties(l1, len(self))

    def __len__(self) -> int:
        return len(self.sizes)

    def chunks(self, dtype: torch.dtype, rank: int) -> Iterator[Chunk]:
        """Give the bags in order, as many at a time as fit a budget that counts their factors."""
        budget = _CUDA_CHUNK_FLOATS if self.device.type == "cuda" else _CPU_CHUNK_FLOATS
        first, used = 0, 0
        for index, size in enumerate(self.sizes):
            floats = (size + rank) * (self.dim + rank)
            if used and used + floats > budget:
                yield self._chunk(slice(first, index), dtype)
                first, used = index, 0
            used += floats
        if used:
            yield self._chunk(slice(first, len(self)), dtype)

    def like_input(self, codes: Tensor) -> Tensor | list[Tensor]:
        """Lay out one row of `codes` per row of the bags, the way that the bags came."""
        if self._stacked is None:
            return list(codes.split(self.sizes))
        return codes.view(*self._stacked.shape[:2], codes.shape[1])

    def _chunk(self, span: slice, dtype: torch.dtype) -> Chunk:
        items, sizes = self._items[span], self.sizes[span]
        if self._stacked is not None:
            rows = self._stacked[span].flatten(0, 1)
        else:
            rows = items[0] if len(items) == 1 else torch.cat([bag.to(dtype) for bag in items])
        rows = rows.to(dtype).resolve_neg().contiguous()
        scales = [1.0] * len(sizes)
        if not capture.is_capturing(self.device):
            peaks = torch.maximum(rows.amax(1), -rows.amin(1)).cpu().split(sizes)
            scales = [_scale(own, index) for index, own in enumerate(peaks, span.start)]
        if set(scales) != {1.0}:
            rows = torch.cat([bag / s for bag, s in zip(rows.split(sizes), scales, strict=True)])
        l1 = [min(own / s, _MOST_L1) for own, s in zip(self._l1[span], scales, strict=True)]
        return Chunk(span, rows, sizes, scales, l1)


def _scale(row_peaks: Tensor, index: int) -> float:
    """Return the power of two to divide a bag by."""
    peak = float(row_peaks.max()) if len(row_peaks) else 0.0
    if not math.isfinite(peak):
        raise UnghostError(f"bags[{index}] holds NaN or infinity; pass finite values.")
    if peak == 0 or _PLAIN_PEAKS[0] <= peak <= _PLAIN_PEAKS[1]:
        return 1.0
    peak = max(peak, torch.finfo(row_peaks.dtype).tiny)  # a GPU divides by way of the reciprocal
    return 2.0 ** (math.frexp(peak)[1] - 1)


def _penalties(l1: object, count: int) -> list[float]:
    """Return `l1` as one number for each of `count` bags."""
    if isinstance(l1, Tensor):
        checks.has_memory(l1, "l1")
        capture.refuse_read(l1, "l1")
    values = l1.tolist() if hasattr(l1, "tolist") else l1
    if not isinstance(values, list | tuple):
        return [checks.non_negative(values, "l1")] * count
    if len(values) != count:
        raise UnghostError(f"l1 has {len(values)} values for {count} bags; pass one, or one each.")
    return [checks.non_negative(value, f"l1[{i}]") for i, value in enumerate(values)]
