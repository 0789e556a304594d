"""CheferCAM (Chefer et al., 2021): attention rollout, weighted by its gradients."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost.attribution.methods.base import Method, Recipe, in_chunks
from unghost.models.vit.heads import PooledReadout
from unghost.models.vit.trace import Trace


def chefercam(trace: Trace, queries: Tensor, recipe: Recipe) -> Tensor:
    readout = trace.readout(pooler_norm=not recipe.paper)
    count = len(trace.tokens(-1))

    def relevances(chunk: Tensor) -> Iterator[Tensor]:
        for attention, gradient in trace.attention_gradients(readout, chunk, recipe.layers):
            yield gradient.relu().mul_(attention).mean(1)

    def rollout(chunk: Tensor) -> Tensor:
        # One row of the product is wanted, and it starts from the last layer, as gradients do.
        if isinstance(readout, PooledReadout):
            row = (readout.attention_gradient(chunk).relu() * readout.attention).mean(1)
        else:
            row = F.pad(chunk.new_ones(len(chunk), 1), (0, count - 1))
        for relevance in relevances(chunk):
            row = row + torch.einsum("qr,qrn->qn", row[:, : relevance.shape[1]], relevance)
        return row

    def layer_sum(chunk: Tensor) -> Tensor:
        total = chunk.new_zeros(len(chunk), readout.rows, count)
        for relevance in relevances(chunk):
            total += relevance[:, : readout.rows]
        return total.amax(1)  # a class-token readout has one row

    return in_chunks(trace, queries, layer_sum if recipe.paper else rollout)


CHEFERCAM = Method(
    "CheferCAM", chefercam, lambda tower, paper: max(1, len(tower.blocks) - paper), threshold=0.15
)
