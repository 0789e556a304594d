"""CAM: the query's product with each last-layer token, taken through the output head."""

from torch import Tensor

from unghost.attribution.methods.base import Method, Recipe
from unghost.models.vit.trace import Trace


def cam(trace: Trace, queries: Tensor, recipe: Recipe) -> Tensor:
    embeddings = trace.head(pooler_norm=not recipe.paper).each_token(trace.tokens(-1))
    return trace.on_grid(queries @ embeddings.T)


CAM = Method("CAM", cam, linear=True, threshold=0.6)
