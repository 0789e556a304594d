"""DAAM (Tang et al., 2023): Stable Diffusion's cross-attention to a word, with OSP on its keys."""

import copy
import math
from typing import Any

from PIL import Image
from torch import Tensor

from unghost.attribution.explanation import Explanation
from unghost.attribution.methods import DAAM
from unghost.attribution.plan import ALL, Rows
from unghost.attribution.projection import DEFAULT_ATOMS, warn_of_unchanged
from unghost.attribution.settings import OSP, Settings
from unghost.attribution.views import Layout, Scene
from unghost.data.labels import readable
from unghost.dictionary.distractors import PerPrompt
from unghost.dictionary.vocabulary import default_vocabulary
from unghost.models.diffusion import Diffusion, KeyProjection, Query

# The commonest of the OSP paper's tuned values, which run from 0.1 to 0.5.
DEFAULT_BETA = 0.1


class DaamPlan:
    """As `Plan`, except that each prompt takes a pass through the UNet."""

    method = DAAM

    def __init__(self, model: Diffusion, prompts: list[str], settings: Settings) -> None:
        self.prompts, self.settings, self._model = prompts, settings, model
        self.layout = Layout(model.size_for(settings.size))
        self.map_cells = math.prod(self.layout.grid) // model.pipeline.vae_scale_factor**2
        self.bytes_per_prompt = 4 * 4 * self.map_cells  # the UNet's passes have their own budget
        osp = settings.osp
        self.projection = _projection(osp, settings.paper) if osp else None
        words = [_distractors(osp, prompt) if osp else () for prompt in prompts]
        if osp:
            warn_of_unchanged(prompts, words, [None] * len(prompts), None)
        self._queries = [
            Query(readable(prompt), settings.template, own)
            for prompt, own in zip(prompts, words, strict=True)
        ]
        model.check(self._queries, self.projection)

    def on(self, model: Any) -> "DaamPlan":
        plan = copy.copy(self)
        plan._model = model
        return plan

    def explain(self, image: Image.Image, scene: Scene) -> Explanation:
        grids = DAAM.rescale(self.maps(scene), self.settings.scale, None)
        return Explanation(
            image, list(self.prompts), grids, self._model.name, self.settings, self.describe()
        )

    def describe(self) -> dict[str, Any]:
        described: dict[str, Any] = self.settings.describe()
        described |= {"size": list(self.layout.grid), "tiles": 1, "threshold": self.settings.cut}
        if self.projection:
            described["osp"] |= vars(self.projection)
        return described

    def maps(self, scene: Scene, rows: Rows = ALL) -> Tensor:
        queries = (
            self._queries[rows] if isinstance(rows, slice) else [self._queries[i] for i in rows]
        )
        heat = self._model.heat(scene.latents[self.layout.grid], queries, self.projection)
        # In an image of one colour, all that a map could show is the noise.
        return heat * 0 if scene.blank else heat

    def evidence(self, scene: Scene, rows: Rows = ALL) -> None:
        """There is none: attention to a word says where it would be drawn, not whether it is."""


def _projection(osp: OSP, paper: bool) -> KeyProjection:
    return KeyProjection(
        ("sequential" if paper else "omp") if osp.mode == "auto" else osp.mode,
        DEFAULT_BETA if isinstance(osp.beta, str) else osp.beta,
        DEFAULT_ATOMS if isinstance(osp.max_atoms, str) else osp.max_atoms,
        None if isinstance(osp.max_cosine, str) else osp.max_cosine,
    )


def _distractors(osp: OSP, prompt: str) -> tuple[str, ...]:
    listed = osp._distractors or default_vocabulary()
    words = listed.get(prompt) or () if isinstance(listed, PerPrompt) else listed
    itself = readable(prompt).casefold()
    return tuple(word for word in words if word.casefold() != itself)
