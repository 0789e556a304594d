"""Insertion and deletion (Petsiuk et al., 2018): does the model use what the map lights up?"""

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor

from unghost._utils.loops import batched
from unghost.attribution.views import Grid, resize
from unghost.models.runtime import plain_computation
from unghost.models.vit.encoder import DualEncoder

_BLUR = 0.045  # of the input's side: 10 pixels at 224
_BATCH = 8


class Perturber:
    """Swaps pixels between an image and a blurred copy, at the model's trained size."""

    def __init__(self, encoder: DualEncoder, image: Image.Image, steps: int) -> None:
        self._encoder, self._steps = encoder, steps
        self._grid = encoder.grid_for(None)
        self._size: Grid = encoder.input_size(self._grid)
        sharp = image.resize(self._size[::-1], encoder.pixel_format.resample)
        blurred = sharp.filter(ImageFilter.GaussianBlur(_BLUR * max(self._size)))
        self._sharp, self._blurred = np.asarray(sharp), np.asarray(blurred)
        self._ends = self._embed([self._blurred, self._sharp])

    def areas(self, grid: Tensor, target: Tensor) -> tuple[float, float]:
        """The areas under the cosine with `target` as the hottest pixels are put in, and out."""
        heat = resize(grid[None], self._size)[0].flatten()
        ranks = heat.argsort(descending=True, stable=True).argsort().reshape(*self._size, 1).numpy()
        chosen = [ranks < round(len(heat) * step / self._steps) for step in range(1, self._steps)]
        inserted = self._embed([np.where(c, self._sharp, self._blurred) for c in chosen])
        deleted = self._embed([np.where(c, self._blurred, self._sharp) for c in chosen])
        blurred, sharp = self._ends.split(1)
        insertion, deletion = (
            float(torch.trapezoid(torch.cat(curve) @ target.float().cpu())) / self._steps
            for curve in ((blurred, inserted, sharp), (sharp, deleted, blurred))
        )
        return insertion, deletion

    def _embed(self, arrays: list[np.ndarray]) -> Tensor:
        embeddings = []
        with plain_computation(self._encoder.device):
            for images in batched(map(Image.fromarray, arrays), _BATCH):
                embeddings += [t.embedding for t in self._encoder.trace(images, self._grid)]
        return torch.stack(embeddings).float().cpu()
