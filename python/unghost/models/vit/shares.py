"""An image's cosine with a query, as a sum over heads and tokens, MLPs and a constant.

The embedding is read from one residual stream: the class token's, or the pooler's. With the final
norm's spread and the embedding's length held at their values, the reading is affine, so all that
is added to that stream has its own share (Gandelsman et al., 2024).
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost.models.base import memoised
from unghost.models.vit.heads import Step
from unghost.models.vit.layers import Linear, split_heads
from unghost.models.vit.tower import VisionTower
from unghost.models.vit.trace import Trace

_ROWS_OF_A_CHUNK = 8  # so that the several copies that a filter makes stay in cache


class _Layer(NamedTuple):
    """What an attention and its MLP add to the stream."""

    out: Linear
    values: Tensor  # [views, heads, tokens, head width], each times the attention that it gets
    bias: Tensor  # [views, width], as the MLP's is
    mlp: Tensor


def layers_and_heads(tower: VisionTower) -> tuple[int, int]:
    """Of the attentions that write to the stream: every block's, or the pooler's alone."""
    if len(set(heads := tower.head.stream_heads(tower.blocks))) > 1:
        raise UnghostError("CHILI needs as many heads in every block: use another method.")
    return len(heads), heads[0]


class Shares:
    """Queries are [views or 1, queries, width], and every share is linear in them."""

    def __init__(self, trace: Trace) -> None:
        steps, norm, self._projections = trace.tower.head.stream(trace)
        self._trace, self._start, self._layers = trace, steps[0].before, list(map(_layer, steps))
        length = trace.readout().embedding.norm(dim=-1, keepdim=True)
        self._scale, self._gain, offset = 1 / length, None, torch.zeros_like(self._start)
        if norm is not None:
            self._scale = self._scale * norm.standardise(trace.tokens(-1)[:, 0])[1]
            self._gain, offset = norm.like(offset)[0], norm(offset)
        for projection in self._projections:
            offset = projection(offset)
        self._offset = offset / length
        for layer in self._layers:  # here, so that all views can share a query's direction
            layer.values.mul_(self._scale[:, :, None, None])

    def of_tokens(self, queries: Tensor) -> Iterator[tuple[int, slice, Tensor]]:
        """A layer, some of the queries, and their shares: [views, heads, tokens, queries]."""
        direction = self._direction(queries)
        for index, layer in enumerate(self._layers):
            first, heads = 0, layer.values.shape[1]
            for chunk in self._trace.chunks(layer.out.pull_back(direction), _ROWS_OF_A_CHUNK):
                some = slice(first, first := first + chunk.shape[1])
                yield index, some, layer.values @ split_heads(chunk, heads).mT

    def of_mlps(self, queries: Tensor) -> Tensor:
        """[views, queries, layers]."""
        written = torch.stack([layer.mlp * self._scale for layer in self._layers], -1)
        return self._direction(queries) @ written

    def constant(self, queries: Tensor) -> Tensor:
        """[views, queries]: of the class embedding, and the biases that belong to no head."""
        written = sum((layer.bias for layer in self._layers), self._start) * self._scale
        shares = self._direction(queries) @ written[..., None] + queries @ self._offset[..., None]
        return shares[..., 0]

    def _direction(self, queries: Tensor) -> Tensor:
        for projection in reversed(self._projections):
            queries = projection.pull_back(queries)
        if self._gain is None:
            return queries
        scaled = queries * self._gain
        return scaled - scaled.mean(-1, keepdim=True)


@memoised
def shares(trace: Trace) -> Shares:
    """The trace must hold all the layers that `layers_and_heads` counts."""
    return Shares(trace[:])  # not the trace itself, whose memo would then be a cycle


def _layer(step: Step) -> _Layer:
    owner, normed, logits, stream = step
    values = split_heads(owner.value(normed), owner.heads).contiguous()
    mixed = values.mul_(logits.softmax(-1)[..., None]).sum(2).flatten(1)
    stream = stream + owner.out(mixed)
    return _Layer(owner.out, values, owner.out(torch.zeros_like(mixed)), owner.mlp(stream) - stream)
