"""The one way from activations to maps.

A plan is the text side of a call, worked out once. It holds no model, so it can be sent to a
worker, and applied to the activations of any copy of the model.
"""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from unghost._utils.errors import UnghostError, UnghostWarning
from unghost.attribution.methods import Method
from unghost.attribution.osp import Projection
from unghost.attribution.presence import SEEN, presence_from
from unghost.attribution.settings import Settings
from unghost.attribution.views import Activations, Layout, ViewEncoder
from unghost.data.labels import check_prompt, prompt_text
from unghost.data.lexicon import spelling
from unghost.data.query import describe_queries, require_own_names
from unghost.models.base import ImageModel
from unghost.models.runtime import device_memory, not_finite, plain_computation

MAX_PROMPTS = 100_000  # for one image; WordNet has 82,115 noun senses
# A plan holds about 17 KB for each prompt at a width of 768, so this many take 34 GB.
MAX_RUN_PROMPTS = 2_000_000
_HOST_WORKING_BYTES = 2**30
_SHARE_OF_A_DEVICE = 1 / 8
_FOR_VECTORS = "unghost.Query.from_vector(v, name=...)"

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
        self,
        model: ImageModel,
        prompts: list[str],
        settings: Settings,
        method: Method,
        layers: int,
        texts: list[str] | None = None,
    ) -> None:
        self.model_name, self.prompts, self.settings = model.name, prompts, settings
        # What goes into the template. A subclass drops what its model's text window cuts.
        self.texts = texts or list(map(prompt_text, prompts))
        if texts is None:
            _warn_of_namesakes(prompts, self.texts)
        self.given = describe_queries(prompts)  # the prompts that are no text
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
    def changed_texts(self) -> dict[str, str]:
        """The text of each prompt that the model is not given as it stands."""
        return {p: text for p, text in zip(self.prompts, self.texts, strict=True) if text != p}

    @property
    def bears_half(self) -> bool:
        """Min-max stretches the rounding in a faint map, which calibration dims again."""
        return self.method.bears_half and self.settings.scale == "calibrated"

    def describe(self) -> dict[str, Any]:
        """The settings as JSON, with the choices that were left to the method and the model."""
        return self.settings.describe() | {
            **({"queries": self.given} if self.given else {}),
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
    half = half and all(plan.bears_half for plan in plans)
    # A plan that only gives the presence for a paper's plan must see the same features.
    return ViewEncoder(model, layouts, layers, half, any(plan.settings.paper for plan in plans))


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


def _warn_of_namesakes(prompts: list[str], texts: list[str]) -> None:
    """ImageNet has two cranes, which only their ids tell apart."""
    firsts: dict[str, str] = {}
    pairs = [(firsts.setdefault(t, p), p, t) for p, t in zip(prompts, texts, strict=True)]
    if alike := [(a, b, text) for a, b, text in pairs if a != b and spelling(a) != spelling(b)]:
        said = "; ".join(f"{a!r:.60} and {b!r:.60} as {text!r:.60}" for a, b, text in alike[:3])
        more = f"; and {len(alike) - 3:,} more" if len(alike) > 3 else ""
        message = f"The model is given {said}{more}, so it cannot tell them apart."
        warnings.warn(message, UnghostWarning, stacklevel=2)


def _not_text(value: object) -> str:
    """Without the values of an array, which may fill a screen."""
    if getattr(value, "ndim", 0) or isinstance(value, list | tuple | Image.Image):
        remedy = f"give text, {_FOR_VECTORS} or Query.from_image"
        return f"of type {type(value).__name__}: {remedy}"
    return f"{value!r:.40}: give text that is not empty, such as 'cat'"


def as_prompts(prompts: str | Iterable[str], most: int = MAX_PROMPTS) -> list[str]:
    if isinstance(prompts, Mapping):
        raise UnghostError(
            "prompts is a mapping, whose values would be ignored: give a list, with "
            f"{_FOR_VECTORS} for each vector, and any distractors to OSP."
        )
    if isinstance(prompts, set | frozenset):
        raise UnghostError("prompts is a set, and results go by order: give sorted(prompts).")
    # An array of strings is a list. A table would give the names of its columns.
    is_numeric = isinstance(prompts, np.ndarray) and prompts.dtype.kind in "biuf"
    is_array = is_numeric or isinstance(prompts, Tensor) or getattr(prompts, "ndim", 1) != 1
    is_bytes = isinstance(prompts, bytes | bytearray)
    if not isinstance(prompts, str) and (is_array or is_bytes or not isinstance(prompts, Iterable)):
        raise UnghostError(f"prompts is {_not_text(prompts)}.")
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
            raise UnghostError(f"Prompt {number} is {_not_text(prompt)}.")
        check_prompt(prompt)
    require_own_names(listed)
    return listed
