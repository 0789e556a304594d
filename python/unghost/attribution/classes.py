"""A fine-tuned classifier's classes as prompts. Each one's query is its row of the linear head."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost.attribution.cells import cell_embeddings
from unghost.attribution.methods import METHODS
from unghost.attribution.osp import SAME_TEXT_COSINE, Projection, Space, project, unprojected
from unghost.attribution.plan import Rows
from unghost.attribution.presence import evidence_from
from unghost.attribution.queries import EmbeddingPlan, row_index
from unghost.attribution.settings import OSP, Settings
from unghost.attribution.views import Activations
from unghost.data.query import Query
from unghost.data.truth import Classes
from unghost.models.base import Classifier, DenseFeatures, LinearHead
from unghost.models.runtime import plain_computation

_MOST_NAMED = 8


class ClassSpace(Space):
    """The head's rows by name, less what a softmax ignores: all that they have in common."""

    def __init__(self, head: LinearHead) -> None:
        self.head = head
        self.weight, self.bias = (
            each - each.mean(0) if head.exclusive else each for each in (head.weight, head.bias)
        )

    def embed(self, words: Sequence[str], what: str = "prompts") -> Tensor:
        return F.normalize(self.weight[list(map(self.row, words))], dim=1)

    def cosine_quantile(self, quantile: float) -> float:
        """Classes are all that there is to take out, so none is spared for being near."""
        return SAME_TEXT_COSINE

    def row(self, prompt: str) -> int:
        if isinstance(prompt, Query):
            raise UnghostError(
                f"A classifier knows only its classes, so it cannot look for the query "
                f"{prompt!r:.60}: use the CLIP or SigLIP model that it was tuned from."
            )
        rows = self._rows.get(prompt) or [
            row
            for spellings in self._classes.fitting(prompt)
            for name in dict.fromkeys(spellings)
            for row in self._rows[name]
        ]
        if len(rows) > 1:
            raise UnghostError(
                f"{prompt!r:.60} fits {len(rows)} of the classifier's classes ({self._some(rows)})"
                ": give the whole name, which must be its own in the model's id2label."
            )
        if not rows:
            names = self._some(range(len(self.weight)))
            raise UnghostError(f"The classifier has no class {prompt!r:.60}: use one of {names}.")
        return rows[0]

    def _some(self, rows: Sequence[int]) -> str:
        named = ", ".join(f"{self.head.classes[row]!r:.40}" for row in rows[:_MOST_NAMED])
        more = len(rows) - _MOST_NAMED
        return f"{named} and {more:,} more" if more > 0 else named

    @cached_property
    def _rows(self) -> dict[str, list[int]]:
        rows: dict[str, list[int]] = {}
        for row, name in enumerate(self.head.classes):
            rows.setdefault(name, []).append(row)
        return rows

    @cached_property
    def _classes(self) -> Classes:
        return Classes(self.head.classes)


class ClassPlan(EmbeddingPlan):
    """Similarity is the class's logit, and presence the model's own probability of it.

    Vectors keep their lengths, so that raw maps are in the units of a logit.
    """

    def __init__(self, model: Classifier, prompts: list[str], settings: Settings) -> None:
        if settings.paper or settings.template != Settings.template:
            raise UnghostError(
                "A classifier reads no text: leave out the template and the paper's presets."
            )
        method = METHODS[settings.method]
        if settings.method == "densecam":  # the head has only ever read the last layer
            method = replace(method, default_layers=_the_last)
        with plain_computation(torch.device("cpu")):
            space = ClassSpace(head := model.linear_head())
            own = list(map(space.row, prompts))
            super().__init__(model, prompts, settings, method, [head.classes[i] for i in own])
            self.words, self.vocabulary = head.classes, space.weight
            self._exclusive, self._own = head.exclusive, torch.tensor(own)
            self._head = head.weight, head.bias, space.weight[own], space.bias[own]
            self.targets = self.queries = head.weight[own]
            self._offsets = head.bias[own]
            if settings.osp:
                self.projection = _projection(space, self.texts, space.weight[own], settings.osp)
                self.queries = self.projection.queries

    def for_vectors(self, names: Sequence[str], vectors: Tensor) -> Self:
        plan = super().for_vectors(names, vectors)
        plan._own, plan._offsets = self._own.new_zeros(len(names)), vectors.new_zeros(len(names))
        return plan

    def difference(self) -> tuple[Tensor, float]:
        return self.targets[:1] - self.targets[1:2], float(self._offsets[0] - self._offsets[1])

    def describe(self) -> dict[str, Any]:
        link = "softmax" if self._exclusive else "sigmoid"
        return super().describe() | {"template": None, "probability": link}

    def _place(self, like: Tensor) -> tuple[Tensor, ...]:
        # Against the axes, a cell is scaled by its own size, whatever classes there are.
        axes = torch.eye(self.targets.shape[1], device="cpu")
        floats = self.targets, self.queries, self._offsets, axes, *self._head
        return self._own.to(like.device), *(each.to(like) for each in floats)

    def _compute(self, activations: Activations, rows: Rows) -> list[Tensor]:
        features, views = activations.features, len(self.layout.boxes)
        assert isinstance(features, DenseFeatures)
        tokens = features.embed(features.cells(1))
        pooled, index = tokens[::views].mean(1), row_index(rows, tokens.device)
        own, targets, queries, offsets, axes, weight, bias, lifts, shifts = self._like(tokens)
        raw = self._raw(features, queries[index], axes)
        similarity = (targets[index] @ pooled[:, :, None])[..., 0] + offsets[index]

        logits = F.linear(pooled, weight, bias)
        own = own[index].expand(len(logits), -1)
        odds, rival = logits.gather(1, own), torch.full_like(own, -1)
        if self._exclusive:
            odds = _log_odds(logits).gather(1, own)
            rival = logits.argmax(1, keepdim=True).expand_as(own)
            rival = rival.masked_fill(rival == own, -1)
        parts = [raw, evidence_from(odds), similarity, rival]
        if self._competes:
            cells = cell_embeddings(features, self.layout, self.layers, axes)
            size = tokens.unflatten(0, (-1, views)).square().mean(-1).sqrt().mean((1, 2))
            standing = (lifts[index] @ cells.flatten(2)) * size[:, None, None]
            parts.append((standing + shifts[index][..., None]).unflatten(-1, self.layout.merged))
        return parts


def _the_last(blocks: int) -> int:
    return 1


def _log_odds(logits: Tensor) -> Tensor:
    """Of each class against all others. It ranks even where the softmax rounds to 1."""
    top = logits.argmax(1, keepdim=True)
    rest = logits.scatter(1, top, -torch.inf).logsumexp(1, keepdim=True)
    logs = logits.log_softmax(1)
    odds = logs - (-logs.exp()).log1p()
    return odds.scatter(1, top, logits.gather(1, top) - rest)


def _projection(space: ClassSpace, names: list[str], weights: Tensor, osp: OSP) -> Projection:
    if not osp.distractors:
        return unprojected(space, weights, osp)
    projection = project(space, names, F.normalize(weights, dim=1), osp)
    lengths = (projection.queries * weights).sum(1, keepdim=True)
    return replace(projection, queries=projection.queries * lengths)
