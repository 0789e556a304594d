"""LeGrad (Bousselham et al., 2024): each layer's own score, differentiated by its attention."""

import torch
from torch import Tensor

from unghost.attribution.methods.base import Method, last_two
from unghost.models.vit.trace import Trace


def legrad(trace: Trace, queries: Tensor, layers: int) -> Tensor:
    def one(layer: int) -> Tensor:
        chunks = trace.layer_readout(layer).attention_gradients(trace, layer, queries)
        return torch.cat([gradient.relu_().mean((2, 3)) for _, gradient in chunks], 1)

    return trace.on_grid(sum(map(one, range(-layers, -1)), one(-1)))


LEGRAD = Method("LeGrad", legrad, default_layers=last_two)
