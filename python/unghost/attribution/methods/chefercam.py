"""CheferCAM (Chefer et al., 2021): attention rollout, weighted by its gradients."""

from collections.abc import Iterator

import torch
from torch import Tensor

from unghost.attribution.methods.base import Method, in_chunks
from unghost.models.vit.trace import Trace


def chefercam(trace: Trace, queries: Tensor, layers: int) -> Tensor:
    def rollout(chunk: Tensor) -> Tensor:
        # One row of the product is wanted, and it starts from the last layer, as gradients do.
        row = trace.readout().relevance(chunk)
        for relevance in relevances(trace, chunk, layers):
            row = row + torch.einsum("vqr,vqrn->vqn", row[..., : relevance.shape[2]], relevance)
        return row

    return in_chunks(trace, queries, rollout)


def relevances(trace: Trace, queries: Tensor, layers: int) -> Iterator[Tensor]:
    """[views, queries, rows, tokens] for each block, last first."""
    for attention, gradient in trace.attention_gradients(queries, layers):
        yield gradient.relu().mul_(attention).mean(2)


CHEFERCAM = Method("CheferCAM", chefercam, default_layers=lambda blocks: blocks, threshold=0.15)
