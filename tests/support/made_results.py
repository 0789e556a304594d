"""Results with chosen maps, made without a model."""

import numpy as np
import torch
from PIL import Image

from unghost import Explanation
from unghost.attribution.plan import Scores
from unghost.attribution.settings import Settings


def explanation(grids, presence=None, image=None, rival=None, **settings):
    """`grids` maps each prompt to its grid. The image is by default grey, with a pixel a cell."""
    prompts, grids = list(grids), torch.tensor(np.array(list(grids.values()), np.float32))
    image = image or Image.new("RGB", (grids.shape[2], grids.shape[1]), (120,) * 3)
    presence = torch.tensor(presence or [1.0] * len(prompts))
    scores = Scores(
        presence, presence, presence, torch.where(presence < 0.5, 0 if rival else -1, -1)
    )
    settings = Settings(osp=None, **settings)
    return Explanation(image, prompts, prompts, grids, "m", settings, None, scores, {}, [rival])
