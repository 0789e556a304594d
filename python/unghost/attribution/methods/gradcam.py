"""GradCAM (Selvaraju et al., 2017) at one block's output, or at the last spatial features."""

from torch import Tensor

from unghost.attribution.methods.base import Method, last_two
from unghost.models.base import Capability, DifferentiableFeatures


def gradcam(features: DifferentiableFeatures, queries: Tensor, layers: int) -> Tensor:
    return features.weighted_channels(queries, layers).relu()


GRADCAM = Method(
    "GradCAM", gradcam, needs=Capability.FEATURE_GRADIENTS, default_layers=last_two, threshold=0.3
)
