"""CHILI (Kazmierczak et al., 2025): the heads' own maps, filtered, and weighted as was fitted."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from unghost.attribution.grids import median
from unghost.attribution.methods.base import Method
from unghost.models.base import Capability
from unghost.models.vit.shares import shares
from unghost.models.vit.trace import Trace

Weights = Sequence[Sequence[float]]  # [layers, heads]


def chili(trace: Trace, queries: Tensor, layers: int, weights: Weights = ()) -> Tensor:
    """The object map."""
    total = queries.new_zeros(len(trace), *trace.grid, queries.shape[1])
    placed = torch.tensor(weights, dtype=total.dtype, device="cpu").to(total, non_blocking=True)
    for layer, some, of_tokens in shares(trace).of_tokens(queries):
        total[..., some] += weighted_sum(placed[layer], median(head_maps(trace, of_tokens)))
    return total.movedim(-1, 1).contiguous()


def weighted_sum(weights: Tensor, maps: Tensor) -> Tensor:
    """Over the heads of `head_maps`."""
    return (weights[None] @ maps.flatten(2)).view(len(maps), *maps.shape[2:])


def head_maps(trace: Trace, of_tokens: Tensor) -> Tensor:
    """[views, heads, rows, columns, queries], without the class and register tokens."""
    return of_tokens[:, :, len(trace.tower.stem.prefix) :].unflatten(2, trace.grid)


def with_weights(weights: Weights) -> Method:
    compute = partial(chili, weights=weights)
    return replace(CHILI, compute=compute, default_layers=partial(min, len(weights)))


CHILI = Method(
    "CHILI",
    chili,
    needs=Capability.HEAD_SHARES,
    fitted=True,
    signed=True,
    threshold=0.5,
    floor=-math.inf,
)
