"""The methods as the OSP authors' code has them, where it departs from their text."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from unghost.attribution.grids import min_max
from unghost.attribution.methods import METHODS
from unghost.attribution.methods.base import Method, in_chunks
from unghost.attribution.methods.cam import cam
from unghost.attribution.methods.chefercam import relevances
from unghost.attribution.methods.legrad import legrad
from unghost.models.vit.trace import Trace

Compute = Callable[[Trace, Tensor, int], Tensor]
_EMPTY_PROMPT_CUT = 0.8


def paper_variant(name: str, family: str, empty_query: Tensor) -> Method:
    """`empty_query` is the embedding of the template with nothing in it."""
    siglip = family == "siglip"
    variants: dict[str, Compute] = {
        "cam": cam,
        "gradcam": _gradcam_from_all_tokens,
        "legrad": partial(_legrad_less_the_empty_prompt, empty_query) if siglip else legrad,
        "chefercam": _chefercam_without_rollout,
        "attentioncam": partial(_attentioncam_rectified_last, not siglip),
    }
    method = replace(METHODS[name], compute=partial(_without_pooler_norm, variants[name]))
    return replace(method, default_layers=_all_but_the_first) if name == "chefercam" else method


def _without_pooler_norm(compute: Compute, trace: Trace, queries: Tensor, layers: int) -> Tensor:
    return compute(trace.without_pooler_norm(), queries, layers)


def _gradcam_from_all_tokens(trace: Trace, queries: Tensor, layers: int) -> Tensor:
    return trace.weighted_channels(queries, layers, trace.layer_readout(-1)).relu()


def _legrad_less_the_empty_prompt(
    empty: Tensor, trace: Trace, queries: Tensor, layers: int
) -> Tensor:
    first = empty.to(queries, non_blocking=True).expand(len(queries), 1, -1)
    maps = legrad(trace, torch.cat([first, queries], 1), layers)
    return maps[:, 1:] * (min_max(maps[:, :1]) <= _EMPTY_PROMPT_CUT)


def _chefercam_without_rollout(trace: Trace, queries: Tensor, layers: int) -> Tensor:
    def layer_sum(chunk: Tensor) -> Tensor:
        each = (r[:, :, : trace.readout().rows] for r in relevances(trace, chunk, layers))
        return sum(each, next(each)).amax(2)  # a class token's readout has one row

    return in_chunks(trace, queries, layer_sum)


def _all_but_the_first(blocks: int) -> int:
    return max(1, blocks - 1)


def _attentioncam_rectified_last(
    mean_gradient: bool, trace: Trace, queries: Tensor, layers: int
) -> Tensor:
    maps = []
    for attention, gradient in trace.readout().attention_gradients(trace, -1, queries):
        if mean_gradient:  # over the whole matrix, of which only the class row is not zero
            gradient = gradient.mean(-1, keepdim=True) / gradient.shape[-1]
        maps.append((gradient * attention).mean((2, 3)).relu())
    return trace.on_grid(torch.cat(maps, 1))
