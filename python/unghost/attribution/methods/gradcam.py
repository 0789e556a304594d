"""GradCAM (Selvaraju et al., 2017) at one block's output."""

from torch import Tensor

from unghost.attribution.methods.base import Method, Recipe, in_chunks
from unghost.models.vit.trace import Trace


def gradcam(trace: Trace, queries: Tensor, recipe: Recipe) -> Tensor:
    readout = trace.readout(from_mean=recipe.paper, pooler_norm=not recipe.paper)
    tokens = trace.tokens(-recipe.layers)

    def per_token(chunk: Tensor) -> Tensor:
        grad = readout.token_gradient(chunk).expand(-1, readout.rows, -1)
        for layer in range(-1, -recipe.layers, -1):
            block = trace.block(layer, grad.shape[1])
            grad = block.input_gradient(block.gradient(grad))
        weights = grad.sum(1) / len(tokens)  # rows that were cut have zero gradient
        return (weights @ tokens.T / tokens.shape[1]).relu()

    return in_chunks(trace, queries, per_token)


GRADCAM = Method("GradCAM", gradcam, lambda tower, paper: min(2, len(tower.blocks)), threshold=0.3)
