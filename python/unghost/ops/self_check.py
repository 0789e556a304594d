"""Each kernel against its float64 twin, on a small seeded problem."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unghost.ops import cross_attention, omp, semi_nmf


def _normal(*shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


# Odd sizes reach the loops' tails. No OMP step has a near-tie that rounding could turn.
def _omp(move: Callable[[Tensor], Tensor], backend: str) -> Any:
    return omp(move(_normal(9, 70)), move(_normal(150, 70)), max_atoms=5, backend=backend)


def _semi_nmf(move: Callable[[Tensor], Tensor], backend: str) -> Any:
    bags = _normal(2, 75, 2).abs() @ _normal(2, 2, 70) + 0.1 * _normal(2, 75, 70)
    return semi_nmf(move(bags), max_iter=3, tol=0, backend=backend)


def _cross_attention(move: Callable[[Tensor], Tensor], backend: str) -> Any:
    q, distractors = move(_normal(1, 2, 53, 40)), move(_normal(1, 2, 11, 40))
    k, v = move(_normal(2, 1, 2, 77, 40))
    targets = torch.arange(77, device=q.device)[None] % 50 == 3
    return cross_attention(q, k, v, targets, distractors, max_atoms=3, backend=backend)


def _half_attention(move: Callable[[Tensor], Tensor], backend: str) -> Any:
    """On a GPU this is other code, for the tensor cores."""
    return _cross_attention(lambda tensor: move(tensor.half()), backend)


_CALLS = {
    "omp": _omp,
    "semi_nmf": _semi_nmf,
    "cross_attention": _cross_attention,
    "float16 attention": _half_attention,
}
TOLERANCES = dict.fromkeys(_CALLS, 1e-4) | {"float16 attention": 1e-2}


def error(kernel: str, backend: str, device: str) -> float:
    """Return the largest error in any field of the result, as a share of its largest value."""
    result = _CALLS[kernel](lambda tensor: tensor.to(device), backend)
    expected = _CALLS[kernel](Tensor.double, "torch")
    shares = [
        (getattr(result, field).cpu().double() - truth.double()).abs().max()
        / truth.double().abs().max().clamp_min(1e-30)
        for field, truth in vars(expected).items()
        if isinstance(truth, Tensor)
    ]
    return float(torch.stack(shares).max())  # unlike Python's max, this keeps a NaN
