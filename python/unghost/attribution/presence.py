"""Whether the model sees a prompt anywhere in an image.

Runs and presets record a definition by its name, so one that is released never changes: a better
one gets a new name.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from unghost.attribution.grids import smooth
from unghost.attribution.views import Layout
from unghost.models.base import DenseFeatures, memoised

SEEN = 0.5  # the least presence that counts as seen
REGION_SIGMA = 0.7  # cells; there is a region for every 2 x 2 of them


@dataclass(frozen=True)
class Presence:
    # From features, their layout, the unprojected prompts and the vocabulary: [images, prompts].
    evidence: Callable[[DenseFeatures, Layout, Tensor, Tensor], Tensor]
    midpoint: float  # the evidence at which presence is one half
    slope: float

    def __call__(self, evidence: Tensor) -> Tensor:
        return torch.sigmoid(self.slope * (evidence - self.midpoint))


def best_standard_score(
    features: DenseFeatures, layout: Layout, targets: Tensor, vocabulary: Tensor
) -> Tensor:
    """Each prompt's best standard score, over regions, against the vocabulary on that region.

    The whole image's embedding describes its main subject; regions also give the rest a voice.
    """
    embeddings, mean, spread = _regions(features, vocabulary)
    scores = (targets @ embeddings.flatten(1, 2).mT).sub_(mean).div_(spread)
    return layout.merge(scores.unflatten(-1, embeddings.shape[1:3])).amax((-2, -1))


@memoised
def _regions(features: DenseFeatures, vocabulary: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Their embeddings, and the mean and the spread of the vocabulary's scores on each."""
    regions = (-(-features.grid[0] // 2), -(-features.grid[1] // 2))
    channels = features.cells(features.region_layers).movedim(-1, 1)
    embeddings = features.embed(smooth(channels, REGION_SIGMA, regions).movedim(1, -1))
    spread, mean = torch.std_mean(embeddings @ vocabulary.T, dim=-1)
    spread = spread.clamp_min(torch.finfo(spread.dtype).tiny)
    return embeddings.unflatten(1, regions), mean[:, None], spread[:, None]


FIRST_PRESENCE = "standard-score-v1"  # what is meant by a run or a preset that names none
DEFAULT_PRESENCE = FIRST_PRESENCE
PRESENCES = {FIRST_PRESENCE: Presence(best_standard_score, midpoint=2.7, slope=4.0)}
