"""DenseCAM, the default: the query's product with an embedding of each cell."""

import math

from torch import Tensor

from unghost.attribution.methods.base import Method
from unghost.models.base import Capability


def densecam(cells: Tensor, queries: Tensor, layers: int) -> Tensor:
    """`cells` are from `cell_embeddings`, so an image's views are already merged."""
    return (queries @ cells.flatten(2)).unflatten(-1, cells.shape[2:])


DENSECAM = Method(
    "DenseCAM",
    densecam,
    needs=Capability.DENSE_FEATURES,
    default_layers=lambda blocks: min(3, blocks),
    revision=2,
    tiles=2,
    bears_half=True,
    signed=True,
    contrast=2,
    floor=-math.inf,  # zero is no landmark: SigLIP's cosines are often negative all over a match
)
