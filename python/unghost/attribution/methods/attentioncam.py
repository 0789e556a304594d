"""AttentionCAM (Chefer et al., 2020): the last attention, weighted by its gradient."""

from torch import Tensor

from unghost.attribution.methods.base import Method, Recipe
from unghost.models.vit.heads import PooledReadout
from unghost.models.vit.trace import Trace


def attentioncam(trace: Trace, queries: Tensor, recipe: Recipe) -> Tensor:
    readout = trace.readout(pooler_norm=not recipe.paper)
    if isinstance(readout, PooledReadout):
        attention, gradient = readout.attention, readout.attention_gradient(queries)
    else:
        attention, gradient = next(trace.attention_gradients(readout, queries, 1))
        attention, gradient = attention[:, 0], gradient[:, :, 0]
        if recipe.paper:
            # The mean over the whole matrix, of which only the class row is not zero.
            gradient = gradient.mean(-1, keepdim=True) / gradient.shape[-1]
    weighted = gradient * attention
    return trace.on_grid(weighted.mean(1).relu() if recipe.paper else weighted.relu().mean(1))


ATTENTIONCAM = Method("AttentionCAM", attentioncam, threshold=0.15)
