"""DenseCAM, the default: the query's cosine with an embedding of each patch, smoothed."""

import torch.nn.functional as F
from torch import Tensor

from unghost.attribution.methods.base import Method, Recipe
from unghost.attribution.smoothing import smooth
from unghost.models.vit.trace import Trace

_SIGMA = 1.1  # patches


def densecam(trace: Trace, queries: Tensor, recipe: Recipe) -> Tensor:
    # Unit length takes the sting out of the few high-norm tokens that hold global information.
    embeddings = F.normalize(trace.patch_embeddings(recipe.layers), dim=-1)
    return smooth(trace.on_grid(queries @ embeddings.T), _SIGMA)


# Zero is no landmark for a cosine: SigLIP's are often negative all over a true match.
DENSECAM = Method(
    "DenseCAM", densecam, lambda tower, paper: 1, linear=True, tiles=2, contrast=2, floor=-1
)
