"""How a pinned case is computed, by the release and by today's code alike."""

from pathlib import Path

import numpy as np
import skimage.data

import unghost
from support import tiny_diffusion
from support.tiny_models import photo

FILE = Path(__file__).with_name("maps.npz")


def photos():
    """A small, smooth landscape, and a portrait with detail that resizing has to filter."""
    return [photo(), skimage.data.astronaut()[:400, 100:330]]


def pipeline_explainer(name, folder):
    return unghost.Explainer.from_model(tiny_diffusion.BUILDERS[name](folder))


def explain(explainer, prompts, options):
    """Arrays [photos, prompts, ...]: the grids, similarity, and any presence that scaled them."""
    if isinstance(options.get("osp"), dict):
        options = options | {"osp": unghost.OSP(**options["osp"])}
    if isinstance(options.get("size"), list):
        options = options | {"size": tuple(options["size"])}
    results = list(explainer.explain_many(photos(), prompts, **options))
    fields = ["grids"] if options["method"] == "daam" else ["grids", "similarity"]
    fields += ["presence"] if options.get("scale") == "calibrated" else []
    return {name: np.stack([getattr(each, name).numpy() for each in results]) for name in fields}
