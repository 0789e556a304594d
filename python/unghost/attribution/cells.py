"""The places in an image, each as a vector in the text space: [images, width, ...].

Every one is scaled so that the vocabulary's scores on it have a spread of 1. Its product with a
word, less the vocabulary's mean, is then that word's standard score there. The scaling also takes
the sting out of the few high-norm tokens that hold global information.
"""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost.attribution.grids import smooth, smooth_to_mean
from unghost.attribution.views import Layout
from unghost.models.base import DenseFeatures, Grid, memoised

# Gaussians, in cells: within a view, after views are merged, and for a region of 2 x 2 cells.
VIEW_SIGMA, MERGED_SIGMA, REGION_SIGMA = 0.6, 0.7, 0.7
AFFINITY_SIGMA, AFFINITY_TEMPERATURE = 3.0, 0.2
_FARTHEST = -40.0  # of a logit: less would make subnormal weights, which a CPU is slow at


@memoised
def cell_embeddings(
    features: DenseFeatures, layout: Layout, layers: int, vocabulary: Tensor
) -> Tensor:
    """On the merged grid. Each is a mean over the nearby cells that the model finds alike."""
    cells = features.cells(layers)
    embeddings = standardised(features.embed(cells).mT, vocabulary).unflatten(-1, features.grid)
    embeddings = smooth(embeddings, VIEW_SIGMA).flatten(2) @ _affinities(cells.to(embeddings)).mT
    return smooth_to_mean(layout.merge(embeddings.unflatten(-1, features.grid)), MERGED_SIGMA)


def region_embeddings(features: DenseFeatures, layout: Layout, vocabulary: Tensor) -> Tensor:
    """Coarser than cells, and pooled before the head, as the model itself pools."""
    regions = (-(-features.grid[0] // 2), -(-features.grid[1] // 2))
    depths = [features.cells(layers) for layers in sorted({1, features.region_layers})]
    pooled = smooth(torch.cat(depths).movedim(-1, 1), REGION_SIGMA, regions).movedim(1, -1)
    embeddings = standardised(features.embed(pooled).mT, vocabulary)
    summed = embeddings.unflatten(0, (len(depths), -1)).sum(0).unflatten(-1, regions)
    return standardised(layout.merge(summed).flatten(2), vocabulary)


def view_embeddings(features: DenseFeatures, layout: Layout, vocabulary: Tensor) -> Tensor:
    """The model's own embedding of each view."""
    return standardised(features.embedding().unflatten(0, (-1, len(layout.boxes))).mT, vocabulary)


def standardised(embeddings: Tensor, vocabulary: Tensor) -> Tensor:
    """[..., width, places], against the centred vocabulary."""
    spread = torch.linalg.vector_norm(embeddings.mT @ vocabulary.T, dim=-1)[..., None, :]
    return embeddings / spread.mul_(len(vocabulary) ** -0.5).clamp_min_(1e-12)


def _affinities(cells: Tensor) -> Tensor:
    """[views, cells, cells]: each cell's weights for the others."""
    unit = F.normalize(cells.flatten(1, 2), dim=-1)
    centred = F.normalize(unit - unit.mean(1, keepdim=True), dim=-1)
    nearness = _nearness((cells.shape[1], cells.shape[2]), cells.dtype, cells.device)
    return nearness.baddbmm(centred, centred.mT, alpha=1 / AFFINITY_TEMPERATURE).softmax(-1)


@lru_cache(4)
def _nearness(grid: Grid, dtype: torch.dtype, device: torch.device) -> Tensor:
    at = torch.cartesian_prod(*(torch.arange(side, dtype=dtype, device="cpu") for side in grid))
    return (-0.5 * (torch.cdist(at, at) / AFFINITY_SIGMA) ** 2).clamp_min(_FARTHEST).to(device)
