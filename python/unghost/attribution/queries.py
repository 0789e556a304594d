"""The two kinds of query: a vector in a dual encoder's text space, and a word in a prompt."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost.attribution.cells import cell_embeddings
from unghost.attribution.methods import METHODS
from unghost.attribution.methods.daam import WordQueries
from unghost.attribution.methods.paper import paper_variant
from unghost.attribution.osp import DEFAULT_ATOMS, TextSpace, candidates, project, warn_of_unchanged
from unghost.attribution.plan import Plan, Rows
from unghost.attribution.presence import Contest, cell_standing, judge
from unghost.attribution.rivals import find_rivals
from unghost.attribution.settings import KEY_SPACE, OSP, Settings
from unghost.attribution.views import Activations
from unghost.models.base import Capability, DenseFeatures
from unghost.models.diffusion.adapter import Diffusion
from unghost.models.diffusion.prompts import KeyProjection, WordQuery
from unghost.models.runtime import plain_computation, upload
from unghost.models.vit.encoder import DualEncoder

# The commonest of the OSP paper's tuned values, which run from 0.1 to 0.5.
DEFAULT_BETA = 0.1


class EmbeddingPlan(Plan):
    """`targets` are the prompts' unit embeddings, and `queries` what OSP leaves of them."""

    _competes = False

    def __init__(
        self,
        model: DualEncoder,
        space: TextSpace,
        prompts: list[str],
        settings: Settings,
        neighbours: bool,
    ) -> None:
        if (osp := settings.osp) and osp.chosen(*KEY_SPACE):
            raise UnghostError("beta and mode are for DAAM on Stable Diffusion: leave them out.")
        if (settings.layers or 0) > (blocks := model.depth):
            raise UnghostError(f"layers is {settings.layers}, but the model has only {blocks}.")
        method = METHODS[settings.method]
        if settings.paper:
            method = paper_variant(settings.method, model.family, space.empty)
        default = method.default_layers(blocks) if method.default_layers else 1
        super().__init__(model, prompts, settings, method, settings.layers or default)
        with plain_computation(torch.device("cpu")):
            self.targets = space.embed(self.texts)
            self.texts = list(map(space.kept, self.texts))
            self.projection = project(space, prompts, self.targets, osp) if osp else None
            self.queries = self.projection.queries if self.projection else self.targets
            self._vocabulary = space.centred
            self.words, self._contest = find_rivals(
                space, prompts, self.targets, osp.distractors if osp else None, neighbours
            )
        self.presence_bytes = self._contest.working_bytes
        self._placed: dict[tuple[torch.device, torch.dtype], _Placed] = {}

    def for_vectors(self, names: Sequence[str], vectors: Tensor) -> "EmbeddingPlan":
        """The same settings for any vectors in the text space, with no OSP and no rivals."""
        plan = self.with_queries(vectors)
        plan.prompts = plan.texts = list(names)
        plan.targets, plan.projection = vectors, None
        plan._contest = self._contest.without_rivals(vectors)
        return plan

    def with_queries(self, queries: Tensor) -> "EmbeddingPlan":
        """The same prompts, presence and settings, with other unit queries."""
        plan = copy.copy(self)
        plan.queries, plan._placed = queries, {}
        return plan

    def competing(self) -> "EmbeddingPlan":
        """The same, but its maps also have the standing that `competition.leads` needs."""
        plan = copy.copy(self)
        plan._competes = True
        return plan

    def describe(self) -> dict[str, Any]:
        described = super().describe()
        if self.projection:
            facts = ("max_atoms", "max_cosine", "backend")
            described["osp"] |= {name: getattr(self.projection, name) for name in facts}
        return described

    def _compute(self, activations: Activations, rows: Rows) -> list[Tensor]:
        features, layout, views = activations.features, self.layout, len(self.layout.boxes)
        assert isinstance(features, DenseFeatures)
        embeddings = features.embedding()[::views]
        targets, queries, vocabulary, contest = self._like(embeddings)
        index = _index(rows, embeddings.device)
        queries, contest = queries[index], contest.of(index)
        if self.method.needs is Capability.DENSE_FEATURES:
            cells = cell_embeddings(features, layout, self.layers, vocabulary)
            raw = self.method.compute(cells, queries, self.layers)
        else:
            queries = queries if len(queries) == 1 else queries.repeat_interleave(views, 0)
            raw = layout.merge(self.method.compute(features, queries, self.layers))
        evidence, rival = judge(features, layout, vocabulary, contest)
        parts = [raw, evidence, (targets[index] @ embeddings[:, :, None])[..., 0], rival]
        if self._competes:
            parts.append(cell_standing(features, layout, self.layers, vocabulary, contest))
        return parts

    def _like(self, other: Tensor) -> "_Placed":
        """The text side goes to a device once."""
        if (key := (other.device, other.dtype)) not in self._placed:
            targets, queries = self.targets.to(other), self.queries.to(other)
            vocabulary, contest = self._vocabulary.to(other), self._contest.like(other)
            self._placed[key] = _Placed(targets, queries, vocabulary, contest)
        return self._placed[key]


class _Placed(NamedTuple):
    targets: Tensor
    queries: Tensor
    vocabulary: Tensor
    contest: Contest


def _index(rows: Rows, device: torch.device) -> Any:
    """Takes [prompts, ...] to [1 or all images, rows, ...]. Short lists are padded."""
    if isinstance(rows, range):
        return None, slice(rows.start, rows.stop)
    padded = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for line, own in zip(padded, rows, strict=True):
        line[: len(own)] = own
    return upload(list(padded), device)


class WordPlan(Plan):
    """OSP happens in every head of the UNet, so there is no one list of removed words.

    Nor is there presence: attention to a word says where it would be drawn, not whether it is.
    """

    def __init__(self, model: Diffusion, prompts: list[str], settings: Settings) -> None:
        super().__init__(model, prompts, settings, METHODS[settings.method], layers=0)
        osp, self._size = settings.osp, model.input_size(self.layout.grid)
        self._keys = _key_projection(osp, settings.paper) if osp else None
        entries = candidates(osp, prompts) if osp else [()] * len(prompts)
        words = list(map(_without_itself, entries, self.texts))
        if osp:
            warn_of_unchanged(prompts, words, [None] * len(prompts), None)
        self._queries = [
            WordQuery(text, settings.template, own or ())
            for text, own in zip(self.texts, words, strict=True)
        ]
        model.check(self._queries, self._keys)

    def describe(self) -> dict[str, Any]:
        described = super().describe()
        described.update(size=list(self._size), presence=None)
        if self._keys:
            described["osp"] |= vars(self._keys)
        return described

    def _compute(self, activations: Activations, rows: Rows) -> list[Tensor]:
        each = [rows] * len(activations) if isinstance(rows, range) else rows
        queries = WordQueries([[self._queries[row] for row in own] for own in each], self._keys)
        return [self.method.compute(activations.features, queries, self.layers)]


def _key_projection(osp: OSP, paper: bool) -> KeyProjection:
    return KeyProjection(
        ("sequential" if paper else "omp") if osp.mode == "auto" else osp.mode,
        DEFAULT_BETA if isinstance(osp.beta, str) else osp.beta,
        DEFAULT_ATOMS if isinstance(osp.max_atoms, str) else osp.max_atoms,
        None if isinstance(osp.max_cosine, str) else osp.max_cosine,
    )


def _without_itself(words: tuple[str, ...] | None, text: str) -> tuple[str, ...] | None:
    return words and tuple(word for word in words if word.casefold() != text.casefold())
