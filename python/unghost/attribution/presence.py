"""Whether the model sees a prompt anywhere in an image."""

import torch
from torch import Tensor

from unghost.attribution.smoothing import smooth
from unghost.attribution.views import Layout, Scene
from unghost.models.vit.heads import AttentionPoolHead
from unghost.models.vit.trace import Trace

# Presence is one half where a prompt stands this many standard deviations above everyday words.
MIDPOINT = 2.7
SLOPE = 4.0
_REGION_SIGMA = 0.7  # patches; there is a region for every 2 x 2 of them
_POOLER_LAYERS = 3


def evidence(scene: Scene, layout: Layout, targets: Tensor, vocabulary: Tensor) -> Tensor:
    """Each prompt's best standard score, over regions, against the vocabulary on that region.

    The whole image's embedding describes its main subject; regions also give the rest a voice.
    """
    scores = [_standard_scores(view, targets, vocabulary) for view in scene.views(layout)]
    return layout.merge(scores).amax((-2, -1))


def presence(evidence: Tensor, midpoint: float = MIDPOINT) -> Tensor:
    return torch.sigmoid(SLOPE * (evidence - midpoint))


def _standard_scores(trace: Trace, targets: Tensor, vocabulary: Tensor) -> Tensor:
    regions = (-(-trace.grid[0] // 2), -(-trace.grid[1] // 2))
    pooled = isinstance(trace.tower.head, AttentionPoolHead)
    layers = min(_POOLER_LAYERS, len(trace.tower.blocks)) if pooled else 1
    patches = trace.on_grid(trace.value_inputs(layers).T)
    embeddings = trace.through_values(smooth(patches, _REGION_SIGMA, regions).flatten(1).T).T
    spread, mean = torch.std_mean(vocabulary @ embeddings, dim=0)
    scores = (targets @ embeddings - mean) / spread.clamp_min(torch.finfo(spread.dtype).tiny)
    return scores.unflatten(1, regions)
