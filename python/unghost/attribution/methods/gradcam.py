"""GradCAM (Selvaraju et al., 2017) at one block's output."""

from torch import Tensor

from unghost.attribution.methods.base import Method, in_chunks, last_two
from unghost.models.vit.heads import Readout
from unghost.models.vit.trace import Trace


def gradcam(trace: Trace, queries: Tensor, layers: int) -> Tensor:
    return gradcam_of(trace.readout(), trace, queries, layers)


def gradcam_of(readout: Readout, trace: Trace, queries: Tensor, layers: int) -> Tensor:
    tokens = trace.tokens(-layers)
    _, count, width = tokens.shape

    def per_token(chunk: Tensor) -> Tensor:
        grad = readout.token_gradient(chunk).expand(-1, -1, readout.rows, -1)
        for layer in range(-1, -layers, -1):
            block = trace.block(layer, grad.shape[2])
            grad = block.input_gradient(block.gradient(grad))
        weights = grad.sum(2) / count  # rows that were cut have zero gradient
        return (weights @ tokens.mT / width).relu()

    return in_chunks(trace, queries, per_token)


GRADCAM = Method("GradCAM", gradcam, default_layers=last_two, threshold=0.3)
