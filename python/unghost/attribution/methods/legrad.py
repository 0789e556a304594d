"""LeGrad (Bousselham et al., 2024): each layer's own score, differentiated by its attention."""

from functools import partial

import torch
from torch import Tensor

from unghost.attribution.methods.base import Method, Recipe, in_chunks
from unghost.attribution.scales import min_max
from unghost.models.vit.heads import PooledReadout
from unghost.models.vit.trace import Trace

_EMPTY_PROMPT_CUT = 0.8


def legrad(trace: Trace, queries: Tensor, recipe: Recipe) -> Tensor:
    if not (recipe.paper and isinstance(trace.readout(), PooledReadout)):
        return _sum_over_layers(trace, queries, recipe)
    assert recipe.empty_query is not None
    maps = _sum_over_layers(trace, torch.cat([recipe.empty_query[None], queries]), recipe)
    return maps[1:] * (min_max(maps[:1]) <= _EMPTY_PROMPT_CUT)


def _sum_over_layers(trace: Trace, queries: Tensor, recipe: Recipe) -> Tensor:
    total = queries.new_zeros(len(queries), *trace.grid)
    for layer in range(-recipe.layers, 0):
        readout = trace.readout(layer, from_mean=True, pooler_norm=not recipe.paper)
        if isinstance(readout, PooledReadout):
            total += trace.on_grid(readout.attention_gradient(queries).relu_().mean(1))
        else:
            total += in_chunks(trace, queries, partial(_through_block, trace, layer))
    return total


def _through_block(trace: Trace, layer: int, queries: Tensor) -> Tensor:
    readout = trace.readout(layer, from_mean=True)
    gradient = trace.block(layer, readout.rows).gradient(readout.token_gradient(queries))
    return gradient.attention.relu_().mean(2).mean(1)


LEGRAD = Method("LeGrad", legrad, lambda tower, paper: min(2, len(tower.blocks)))
