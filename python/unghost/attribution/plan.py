"""The one way from activations to maps.

A plan is the text side of a call, worked out once. It holds no model, so it can be sent to a
worker, and applied to the activations of any copy of the model.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost.attribution.methods import Method
from unghost.attribution.osp import Projection
from unghost.attribution.presence import SEEN, presence_from
from unghost.attribution.settings import Settings
from unghost.attribution.views import Activations, Layout, ViewEncoder
from unghost.data.labels import check_prompt
from unghost.models.base import ImageModel
from unghost.models.runtime import device_memory, not_finite, plain_computation

MAX_PROMPTS = 100_000  # for one image; WordNet has 82,115 noun senses
# A plan holds about 17 KB for each prompt at a width of 768, so this many take 34 GB.
MAX_RUN_PROMPTS = 2_000_000
_HOST_WORKING_BYTES = 2**30
_SHARE_OF_A_DEVICE = 1 / 8

# Indices into a plan's prompts: a range that all images share, or a list for each image.
Rows = range | Sequence[Sequence[int]]


class Scores(NamedTuple):
    """Whether the model sees each prompt. In `Maps`, each is [images, prompts]."""

    evidence: Tensor  # ranks as presence does, but does not saturate
    presence: Tensor
    similarity: Tensor
    rival: Tensor  # an index into the plan's `words`, or -1


@dataclass(frozen=True)
class Maps:
    """A batch's results, in float32. An image with fewer prompts than others is padded."""

    raw: Tensor  # [images, prompts, rows, columns]
    scores: Scores | None  # `None` from a model without dense features
    finite: Tensor  # one bool, left to be read with the rest so that nothing waits for the device
    plan: "Plan"
    standing: Tensor | None = None  # like `raw`, from a plan whose prompts compete

    def scaled(self, scale: str | None = None) -> Tensor:
        """By default, on the plan's scale."""
        presence = self.scores.presence if self.scores else None
        return self.plan.method.rescale(self.raw, scale or self.plan.settings.scale, presence)

    def cpu(self) -> "Maps":
        """Waits for the device, and refuses what is not finite."""
        if not self.finite:
            raise not_finite(self.plan.model_name)
        scores = self.scores and Scores(*(each.cpu() for each in self.scores))
        standing = None if self.standing is None else self.standing.cpu()
        return Maps(self.raw.cpu(), scores, self.finite.cpu(), self.plan, standing)


class Plan(ABC):
    projection: Projection | None = None  # where OSP has one list of words for each prompt
    words: Sequence[str] = ()  # all that the prompts are compared with
    presence_bytes = 0  # of working memory, for each image and prompt

    def __init__(
        self, model: ImageModel, prompts: list[str], settings: Settings, method: Method, layers: int
    ) -> None:
        self.model_name, self.prompts, self.settings = model.name, prompts, settings
        self.method, self.layers = method, layers
        self.layout = Layout(model.grid_for(settings.size), settings.tiles or method.tiles)
        self.footprint = model.footprint(self.layout.grid, layers, method.needs)

    def apply(
        self, activations: Activations, rows: Rows | None = None, memory: int | None = None
    ) -> Maps:
        """The maps of all prompts, or of `rows`, on the activations' device. Nothing is read back.

        What would not fit in `memory` bytes is done a few images, or a few prompts, at a time.
        """
        activations, device = activations.of(self.layout.boxes), activations.features.device
        rows = range(len(self.prompts)) if rows is None else rows
        prompts = _width(rows)
        images_at_once, prompts_at_once = self._at_once(prompts, memory or working_memory(device))
        groups = []
        with plain_computation(device):
            for first in range(0, len(activations), images_at_once):
                images = slice(first, first + images_at_once)
                own = rows if isinstance(rows, range) else rows[images]
                group = self._group(activations[images], own, prompts_at_once)
                groups.append([_padded(part, prompts) for part in group])
            raw, *scores = (part.float() for part in _joined(groups, 0))
            # A sum is finite only if every term is.
            finite = sum((part.sum() for part in scores), raw.sum()).isfinite()
            # In an image of one colour, all that a map could show is the position embedding.
            for image in (i for i, blank in enumerate(activations.blank) if blank):
                for maps in (raw, *scores[3:]):
                    maps[image].zero_()
            if not scores:
                return Maps(raw, None, finite, self)
            evidence, similarity, rival, *standing = scores
            presence = presence_from(evidence)
            rival = rival.long().masked_fill_(presence >= SEEN, -1)
            return Maps(raw, Scores(evidence, presence, similarity, rival), finite, self, *standing)

    @abstractmethod
    def _compute(self, activations: Activations, rows: Rows) -> list[Tensor]:
        """Raw maps and then, if the model has them, evidence, similarity, rivals and standing."""

    @property
    def bears_half(self) -> bool:
        """Min-max stretches the rounding in a faint map, which calibration dims again."""
        return self.method.bears_half and self.settings.scale == "calibrated"

    def describe(self) -> dict[str, Any]:
        """The settings as JSON, with the choices that were left to the method and the model."""
        return self.settings.describe() | {
            "tiles": self.layout.tiles,
            "layers": self.layers if self.method.default_layers else None,
            "threshold": self.settings.cut,
        }

    def _group(self, activations: Activations, rows: Rows, at_once: int) -> list[Tensor]:
        parts = []
        for first in range(0, _width(rows), at_once):
            some = slice(first, first + at_once)
            chunk = rows[some] if isinstance(rows, range) else [own[some] for own in rows]
            parts.append(self._compute(activations, chunk))
        return _joined(parts, 1)

    def _at_once(self, prompts: int, memory: int) -> tuple[int, int]:
        """How many images, and how many prompts."""
        views = len(self.layout.boxes)
        # A few live copies of each view's map, and of the merged one.
        cells = 3 * views * math.prod(self.layout.grid) + 3 * math.prod(self.layout.merged)
        per_prompt = views * self.footprint.prompt + 4 * cells + self.presence_bytes
        images = memory // (views * self.footprint.method + prompts * per_prompt)
        return max(1, images), max(1, memory // per_prompt)


def view_encoder(model: ImageModel, plans: Sequence[Plan], half: bool = False) -> ViewEncoder:
    """The forward pass that serves all these plans.

    `half` allows half precision where they bear it. Their maps must then keep their own scales.
    """
    layouts, layers = [plan.layout for plan in plans], max(plan.layers for plan in plans)
    return ViewEncoder(model, layouts, layers, half and all(plan.bears_half for plan in plans))


def working_memory(device: torch.device) -> int:
    memory = device_memory(device)
    return _HOST_WORKING_BYTES if memory is None else int(memory * _SHARE_OF_A_DEVICE)


def _width(rows: Rows) -> int:
    return len(rows) if isinstance(rows, range) else max(map(len, rows))


def _padded(part: Tensor, prompts: int) -> Tensor:
    missing = prompts - part.shape[1]
    return F.pad(part, (*(0, 0) * (part.ndim - 2), 0, missing)) if missing else part


def _joined(parts: list[list[Tensor]], axis: int) -> list[Tensor]:
    return parts[0] if len(parts) == 1 else [torch.cat(p, axis) for p in zip(*parts, strict=True)]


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
