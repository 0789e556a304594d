"""The text side of a call, worked out once and then applied to any number of images."""

import copy
import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost.attribution.explanation import Explanation
from unghost.attribution.methods import METHODS
from unghost.attribution.methods.base import Recipe
from unghost.attribution.presence import evidence, presence
from unghost.attribution.projection import project
from unghost.attribution.settings import KEY_SPACE, Settings
from unghost.attribution.text_space import TextSpace
from unghost.attribution.views import Layout, Scene
from unghost.data.labels import check_prompt, readable
from unghost.models.runtime import plain_computation
from unghost.models.vit.encoder import DualEncoder
from unghost.models.vit.tower import VisionTower, working_dtype

MAX_PROMPTS = 100_000  # for one image; WordNet has 82,115 noun senses
# A plan holds about 15 KB for each prompt at a width of 768, so this many take 30 GB.
MAX_RUN_PROMPTS = 2_000_000

Rows = slice | list[int]
ALL = slice(None)
_CHUNK_BYTES = 2**28


class Plan:
    def __init__(
        self, encoder: DualEncoder, space: TextSpace, prompts: list[str], settings: Settings
    ) -> None:
        if settings.osp and settings.osp._chosen(*KEY_SPACE):
            raise UnghostError("beta and mode are for DAAM on Stable Diffusion: leave them out.")
        tower, self.method = encoder.tower(), METHODS[settings.method]
        self.prompts, self.settings = prompts, settings
        self.layout = Layout(encoder.grid_for(settings.size), settings.tiles or self.method.tiles)
        self._model, self._device = encoder.name, encoder.device
        self._dtype = working_dtype(tower.stem.kernel)
        layers = self._layers(tower)
        with plain_computation(self._device):
            targets, osp = space.embed([readable(prompt) for prompt in prompts]), settings.osp
            self.projection = project(space, prompts, targets, osp) if osp else None
            self._vocabulary = self._placed(space.vocabulary)
            self.targets = self._placed(targets)
            self.queries = (
                self._placed(self.projection.queries) if self.projection else self.targets
            )
            empty = self._placed(space.empty) if settings.paper else None
        self._recipe = Recipe(layers, settings.paper, empty)
        self.map_cells = math.prod(self.layout.merged)
        # A few live copies of a gradient for each head, of the MLP's, and of each view's map.
        block, patches = tower.blocks[-1], math.prod(self.layout.grid)
        floats = block.heads * patches + len(block.mlp.up.weight) + self.map_cells
        self.bytes_per_prompt = 4 * (4 * floats + len(self.layout.boxes) * patches)

    def on(self, encoder: Any) -> "Plan":
        """For another copy of the model, without solving again. With `None`, fit to be sent."""
        plan = copy.copy(self)
        plan._device = torch.device("cpu") if encoder is None else encoder.device
        plan.targets, plan.queries, plan._vocabulary = map(
            plan._placed, (self.targets, self.queries, self._vocabulary)
        )
        if self._recipe.empty_query is not None:
            plan._recipe = replace(self._recipe, empty_query=plan._placed(self._recipe.empty_query))
        return plan

    def explain(self, image: Image.Image, scene: Scene) -> Explanation:
        step = max(1, _CHUNK_BYTES // self.bytes_per_prompt)
        chunks = [slice(start, start + step) for start in range(0, len(self.prompts), step)]
        presences = presence(torch.cat([self.evidence(scene, rows) for rows in chunks]))
        raw = torch.cat([self.maps(scene, rows) for rows in chunks])
        return Explanation(
            image,
            list(self.prompts),
            self.method.rescale(raw, self.settings.scale, presences),
            self._model,
            self.settings,
            self.describe(),
            self.projection,
            presences,
            self.similarity(scene),
        )

    def describe(self) -> dict[str, Any]:
        """The settings as JSON, with the choices that were left to the method and the model."""
        described: dict[str, Any] = self.settings.describe() | {
            "tiles": self.layout.tiles,
            "layers": self._recipe.layers if self.method.default_layers else None,
            "threshold": self.settings.cut,
        }
        if self.projection:
            facts = ("max_atoms", "max_cosine", "backend")
            described["osp"] |= {name: getattr(self.projection, name) for name in facts}
        return described

    def maps(self, scene: Scene, rows: Rows = ALL) -> Tensor:
        return self.raw_maps(scene, self.queries[rows])

    def raw_maps(self, scene: Scene, queries: Tensor) -> Tensor:
        """The method's own values for any unit queries, as float32 on the CPU."""
        with plain_computation(self._device):
            queries, views = self._placed(queries), scene.views(self.layout)
            maps = self.layout.merge([self.method.compute(v, queries, self._recipe) for v in views])
            maps = maps.float().cpu()
            if not maps.isfinite().all():
                raise UnghostError(f"{self._model} gave NaN gradients: check its weights.")
            # In an image of one colour, all that a map could show is the position embedding.
            return maps.zero_() if scene.blank else maps

    def evidence(self, scene: Scene, rows: Rows = ALL) -> Tensor:
        with plain_computation(self._device):
            return evidence(scene, self.layout, self.targets[rows], self._vocabulary).float().cpu()

    def similarity(self, scene: Scene, rows: Rows = ALL) -> Tensor:
        with plain_computation(self._device):
            return (self.targets[rows] @ scene.views(self.layout)[0].embedding).float().cpu()

    def _placed(self, embeddings: Tensor) -> Tensor:
        return embeddings.to(self._device, self._dtype)

    def _layers(self, tower: VisionTower) -> int:
        layers, default = self.settings.layers, self.method.default_layers
        if layers is None:
            return default(tower, self.settings.paper) if default else 1
        if layers > len(tower.blocks):
            raise UnghostError(f"layers is {layers}, but the model has only {len(tower.blocks)}.")
        return layers


def as_prompts(prompts: str | Iterable[str], most: int = MAX_PROMPTS) -> list[str]:
    if not isinstance(prompts, Iterable):
        raise UnghostError(f"prompts must be a string or a list of strings, not {prompts!r}.")
    listed = [prompts] if isinstance(prompts, str) else list(islice(prompts, most + 1))
    if not listed:
        raise UnghostError("There are no prompts: give at least one, such as 'cat'.")
    if len(listed) > most:
        raise UnghostError(
            f"The prompts are over the limit of {most:,} at a time: split them, or the manifest "
            "that lists them, into parts."
        )
    for number, prompt in enumerate(listed, 1):
        if not isinstance(prompt, str) or not prompt.strip():
            raise UnghostError(f"Prompt {number} is {prompt!r}: a prompt is text, and not empty.")
        check_prompt(prompt)
    return listed
