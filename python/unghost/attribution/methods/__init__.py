"""The attribution methods. Each maps a batch of features and queries to raw maps."""

from unghost.attribution.methods.attentioncam import ATTENTIONCAM
from unghost.attribution.methods.base import SCALES, Method
from unghost.attribution.methods.cam import CAM
from unghost.attribution.methods.chefercam import CHEFERCAM
from unghost.attribution.methods.chili import CHILI
from unghost.attribution.methods.daam import DAAM
from unghost.attribution.methods.densecam import DENSECAM
from unghost.attribution.methods.gradcam import GRADCAM
from unghost.attribution.methods.legrad import LEGRAD

__all__ = ["DEFINITIONS", "METHODS", "SCALES", "Method"]

# A model's default is the first that it can do.
METHODS: dict[str, Method] = {
    "densecam": DENSECAM,
    "cam": CAM,
    "gradcam": GRADCAM,
    "legrad": LEGRAD,
    "chefercam": CHEFERCAM,
    "attentioncam": ATTENTIONCAM,
    "chili": CHILI,
    "daam": DAAM,
}
DEFINITIONS = {name: f"{name}-v{method.revision}" for name, method in METHODS.items()}
