"""AttentionCAM (Chefer et al., 2020): the last attention, weighted by its gradient."""

import torch
from torch import Tensor

from unghost.attribution.methods.base import Method
from unghost.models.vit.trace import Trace


def attentioncam(trace: Trace, queries: Tensor, layers: int) -> Tensor:
    chunks = trace.readout().attention_gradients(trace, -1, queries)
    maps = [(gradient * attention).relu_().mean((2, 3)) for attention, gradient in chunks]
    return trace.on_grid(torch.cat(maps, 1))


ATTENTIONCAM = Method("AttentionCAM", attentioncam, threshold=0.15)
