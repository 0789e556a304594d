"""The two kinds of query: a vector in a dual encoder's text space, and a word in a prompt."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost.attribution.cells import cell_embeddings
from unghost.attribution.methods import METHODS, Method
from unghost.attribution.methods.chili import with_weights
from unghost.attribution.methods.daam import WordQueries
from unghost.attribution.methods.paper import paper_variant
from unghost.attribution.osp import (
    DEFAULT_ATOMS,
    Projection,
    TextSpace,
    candidates,
    project,
    project_all_but,
    warn_of_unchanged,
)
from unghost.attribution.plan import Plan, Rows
from unghost.attribution.presence import Contest, cell_standing, judge
from unghost.attribution.rivals import find_rivals
from unghost.attribution.settings import KEY_SPACE, OSP, Settings
from unghost.attribution.stand_ins import HANDICAP, TEXT, StandIn, Translator
from unghost.attribution.views import Activations
from unghost.data.query import Query
from unghost.models.base import Capability, Classifier, DenseFeatures
from unghost.models.diffusion.adapter import Diffusion
from unghost.models.diffusion.prompts import KeyProjection, WordQuery
from unghost.models.runtime import plain_computation, upload
from unghost.models.vit.encoder import DualEncoder

# The commonest of the OSP paper's tuned values, which run from 0.1 to 0.5.
DEFAULT_BETA = 0.1


class EmbeddingPlan(Plan):
    """`targets` are the prompts' vectors, and `queries` what OSP leaves of them."""

    targets: Tensor
    queries: Tensor
    vocabulary: Tensor  # vectors of things in general, to hold the prompts' maps against
    _competes = False

    def __init__(
        self,
        model: DualEncoder | Classifier,
        prompts: list[str],
        settings: Settings,
        method: Method,
        texts: list[str] | None = None,
    ) -> None:
        if settings.osp and settings.osp.chosen(*KEY_SPACE):
            raise UnghostError("beta and mode are for DAAM on Stable Diffusion: leave them out.")
        if (settings.layers or 0) > (blocks := model.depth):
            raise UnghostError(f"layers is {settings.layers}, but the model has only {blocks}.")
        default = method.default_layers(blocks) if method.default_layers else 1
        super().__init__(model, prompts, settings, method, settings.layers or default, texts)
        self._placed: dict[tuple[torch.device, torch.dtype], Any] = {}

    def for_vectors(self, names: Sequence[str], vectors: Tensor) -> Self:
        """The same settings for any vectors in the same space, with no OSP and no rivals."""
        plan = self.with_queries(vectors)
        plan.prompts = plan.texts = list(names)
        plan.targets, plan.projection = vectors, None
        return plan

    def with_queries(self, queries: Tensor) -> Self:
        """The same prompts, presence and settings, with other unit queries."""
        plan = copy.copy(self)
        plan.queries, plan._placed = queries, {}
        return plan

    def competing(self) -> Self:
        """The same, but its maps also have the standing that `competition.leads` needs."""
        plan = copy.copy(self)
        plan._competes = True
        return plan

    @abstractmethod
    def difference(self) -> tuple[Tensor, float]:
        """The first prompt less the second: [1, width], and what to add to its similarity."""

    def describe(self) -> dict[str, Any]:
        described = super().describe()
        if self.projection:
            facts = ("max_atoms", "max_cosine", "backend")
            described["osp"] |= {name: getattr(self.projection, name) for name in facts}
        return described

    def _raw(self, features: DenseFeatures, queries: Tensor, vocabulary: Tensor) -> Tensor:
        layout, views = self.layout, len(self.layout.boxes)
        if self.method.needs is Capability.DENSE_FEATURES:
            cells = cell_embeddings(features, layout, self.layers, vocabulary)
            return self.method.compute(cells, queries, self.layers)
        queries = queries if len(queries) == 1 else queries.repeat_interleave(views, 0)
        return layout.merge(self.method.compute(features, queries, self.layers))

    def _like(self, other: Tensor) -> Any:
        """The prompts' side goes to a device once."""
        if (key := (other.device, other.dtype)) not in self._placed:
            self._placed[key] = self._place(other)
        return self._placed[key]

    @abstractmethod
    def _place(self, like: Tensor) -> Any: ...


class TextPlan(EmbeddingPlan):
    """A dual encoder's. The targets are unit embeddings of texts, or those of a `Query`."""

    def __init__(
        self,
        model: DualEncoder,
        space: TextSpace,
        prompts: list[str],
        settings: Settings,
        neighbours: bool,
    ) -> None:
        method, osp = METHODS[settings.method], settings.osp
        if settings.head_weights:
            method = with_weights(settings.head_weights.values)
        elif settings.paper:
            method = paper_variant(settings.method, model.family, space.empty)
        super().__init__(model, prompts, settings, method)
        with plain_computation(torch.device("cpu")):
            translate = Translator(space, model.embed_images)
            self._stand_ins = {
                i: translate(p) for i, p in enumerate(prompts) if isinstance(p, Query)
            }
            typed = [text for i, text in enumerate(self.texts) if i not in self._stand_ins]
            embedded = space.embed(typed) if typed else space.vocabulary[:0]
            self.targets = self._among(embedded, lambda each: each.target)
            self._as_words = self._among(embedded, lambda each: each.word)
            self.texts = [str(t) if isinstance(t, Query) else space.kept(t) for t in self.texts]
            self.projection = self._project(space, osp) if osp else None
            self.queries = self.projection.queries if self.projection else self.targets
            self.vocabulary, self._centred = space.vocabulary, space.centred
            kin = {row: each.kin for row, each in self._stand_ins.items()}
            self.words, self._contest = find_rivals(
                space, prompts, self._as_words, osp.distractors if osp else None, neighbours, kin
            )
        self.presence_bytes = self._contest.working_bytes
        for row, each in self._stand_ins.items():
            self.given[self.texts[row]]["taken_for"] = each.taken_for

    def _among(self, embedded: Tensor, part: Callable[[StandIn], Tensor]) -> Tensor:
        """A row for each prompt: a part of its stand-in, or else the next of `embedded`."""
        if not (given := self._stand_ins):
            return embedded
        rest, rows = iter(embedded), range(len(self.prompts))
        return torch.stack([part(given[i]) if i in given else next(rest) for i in rows])

    def _project(self, space: TextSpace, osp: OSP) -> Projection:
        """The vocabulary would take an image's own meaning out of it. The user's words do not."""
        done = {i: each.query for i, each in self._stand_ins.items() if each.query is not None}
        if not (osp.distractors and done):
            return project_all_but(space, self.prompts, self.targets, osp, done)
        targets = self.targets.clone()
        targets[list(done)] = F.normalize(space.as_word(torch.stack(list(done.values()))), dim=1)
        return project(space, self.prompts, targets, osp)

    def for_vectors(self, names: Sequence[str], vectors: Tensor) -> Self:
        plan = super().for_vectors(names, vectors)
        plan._contest, plan._as_words = self._contest.without_rivals(vectors), vectors
        plan._stand_ins = {}
        return plan

    def difference(self) -> tuple[Tensor, float]:
        """Across the modality gap, an image would win everywhere: there, both count as words."""
        kinds = {self._stand_ins[i].taken_for if i in self._stand_ins else TEXT for i in (0, 1)}
        vectors = self.targets if len(kinds) == 1 else self._as_words
        return vectors[:1] - vectors[1:2], 0

    def _compute(self, activations: Activations, rows: Rows) -> list[Tensor]:
        features, layout, views = activations.features, self.layout, len(self.layout.boxes)
        assert isinstance(features, DenseFeatures)
        embeddings = features.embedding()[::views]
        targets, queries, vocabulary, contest, handicaps, details = self._like(embeddings)
        index = row_index(rows, embeddings.device)
        raw, contest = self._raw(features, queries[index], vocabulary), contest.of(index)
        evidence, rival = judge(features, layout, vocabulary, contest)
        if handicaps is not None:
            evidence = evidence - handicaps[index]
        parts = [raw, evidence, (targets[index] @ embeddings[:, :, None])[..., 0], rival]
        if self._competes:
            standing = cell_standing(features, layout, self.layers, vocabulary, contest)
            if details is not None:
                cells = cell_embeddings(features, layout, self.layers, vocabulary).flatten(2)
                # All images have some of a picture's detail, so only its changes count.
                scores = details[index] @ cells
                standing = standing + (scores - scores.mean(-1, keepdim=True)).view_as(standing)
            parts.append(standing)
        return parts

    def _place(self, like: Tensor) -> "_Placed":
        handicaps = details = None
        if self._stand_ins:
            handicaps, details = (
                like.new_zeros(len(self.targets)),
                like.new_zeros(self.targets.shape),
            )
            for row, each in self._stand_ins.items():
                handicaps[row] = 0 if each.taken_for == TEXT else HANDICAP
                details[row] = 0 if each.detail is None else each.detail.to(like)
        targets, queries, centred = (
            t.to(like) for t in (self.targets, self.queries, self._centred)
        )
        return _Placed(targets, queries, centred, self._contest.like(like), handicaps, details)


class _Placed(NamedTuple):
    targets: Tensor
    queries: Tensor
    vocabulary: Tensor
    contest: Contest
    handicaps: Tensor | None
    details: Tensor | None


def row_index(rows: Rows, device: torch.device) -> Any:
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
        if self.given:
            raise UnghostError(
                f"DAAM follows the words of a prompt, so it cannot look for the query "
                f"{next(iter(self.given))!r:.60}: give text, or use CLIP or SigLIP."
            )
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
