"""DenseCAM, the default: the query's cosine with an embedding of each patch, smoothed."""

import torch.nn.functional as F
from torch import Tensor

from unghost.attribution.grids import smooth
from unghost.attribution.methods.base import Method
from unghost.models.base import Capability, DenseFeatures, memoised

SIGMA = 1.1  # cells


def densecam(features: DenseFeatures, queries: Tensor, layers: int) -> Tensor:
    cosines = queries @ _unit_embeddings(features, layers).mT
    return smooth(cosines.unflatten(-1, features.grid), SIGMA)


@memoised
def _unit_embeddings(features: DenseFeatures, layers: int) -> Tensor:
    # Unit length takes the sting out of the few high-norm tokens that hold global information.
    return F.normalize(features.embed(features.cells(layers)), dim=-1)


DENSECAM = Method(
    "DenseCAM",
    densecam,
    needs=Capability.DENSE_FEATURES,
    default_layers=lambda blocks: 1,
    tiles=2,
    bears_half=True,
    linear=True,
    contrast=2,
    floor=-1,  # zero is no landmark: SigLIP's cosines are often negative all over a true match
)
