"""Orthogonal Semantic Projection (Bilgiç et al., 2026): prompts in, purified queries out."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from unghost import ops
from unghost._utils.errors import UnghostWarning
from unghost.attribution.settings import OSP
from unghost.data.labels import prompt_text
from unghost.dictionary import default_vocabulary, distractors_of
from unghost.dictionary.embedder import TextEmbedder

DEFAULT_ATOMS = 8
_ATOMS_AT_ONCE = 20_000
_RELATED_QUANTILE = 0.7
SAME_TEXT_COSINE = 0.9995


class Space(ABC):
    """Where prompts and distractors are unit vectors."""

    _prepared: tuple[tuple[str, ...], ops.PreparedAtoms] | None = None

    @abstractmethod
    def embed(self, words: Sequence[str], what: str = "prompts") -> Tensor: ...

    @abstractmethod
    def cosine_quantile(self, quantile: float) -> float: ...

    def atoms(self, words: tuple[str, ...]) -> ops.PreparedAtoms:
        """A dictionary ready for OMP. The latest is kept, since calls tend to repeat it."""
        prepared = self._prepared
        if prepared is None or prepared[0] != words:
            prepared = self._prepared = words, ops.prepare_atoms(self.embed(words, "distractors"))
        return prepared[1]


class TextSpace(Space):
    """One model's embeddings of words in a template, with what is derived from them."""

    def __init__(self, embedder: TextEmbedder, template: str) -> None:
        self._embedder, self._template = embedder, template

    def embed(self, words: Sequence[str], what: str = "prompts") -> Tensor:
        return self._embedder([self._template.replace("{}", word) for word in words], what)

    def kept(self, word: str) -> str:
        """The word or, if the text window cuts it, as much as the model is given."""
        if (kept := self._embedder.kept(self._template.replace("{}", word))) is None:
            return word
        return kept.removeprefix(self._template.partition("{}")[0].lower()).strip()

    @cached_property
    def empty(self) -> Tensor:
        """The template with nothing in it: "a photo of a"."""
        return self._embedder([self._template.replace("{}", "").strip(" .")])[0]

    @cached_property
    def vocabulary(self) -> Tensor:
        return self.embed(default_vocabulary(), "the vocabulary")

    @cached_property
    def mean(self) -> Tensor:
        """Of the vocabulary: what all words have in common."""
        return self.vocabulary.mean(0)

    @cached_property
    def centred(self) -> Tensor:
        return self.vocabulary - self.mean

    @cached_property
    def length(self) -> Tensor:
        """A centred word's usual length."""
        return self.centred.norm(dim=1).mean()

    def as_word(self, direction: Tensor) -> Tensor:
        """Where a word would lie that differs from the mean in this unit direction."""
        return self.mean + self.length * direction

    @cached_property
    def spread(self) -> Tensor:
        """[width, width]: the square root of the vocabulary's scatter."""
        _, values, axes = torch.linalg.svd(self.centred, full_matrices=False)
        return axes.T * values @ axes

    def cosine_quantile(self, quantile: float) -> float:
        """Of the |cosines| between the vocabulary's words: a limit that suits any model."""
        return min(float(self._cosines[round(quantile * (len(self._cosines) - 1))]), 1.0)

    @cached_property
    def _cosines(self) -> Tensor:
        first, second = torch.triu_indices(len(self.vocabulary), len(self.vocabulary), 1)
        return (self.vocabulary @ self.vocabulary.T)[first, second].abs().sort().values


class Removed(NamedTuple):
    """A distractor, and its weight in the least-squares fit of the prompt."""

    word: str
    coefficient: float


@dataclass(frozen=True)
class Projection:
    queries: Tensor
    removed: list[list[Removed]]
    stops: Sequence[str | None]  # `None` where OMP did not run
    max_atoms: int
    max_cosine: float | None
    backend: str


def project(space: Space, prompts: Sequence[str], targets: Tensor, osp: OSP) -> Projection:
    max_cosine, max_atoms = cosine_limit(space, osp), _most_atoms(osp)
    pursue = partial(ops.omp, max_atoms=min(max_atoms, targets.shape[1]), max_cosine=max_cosine)
    entries = candidates(osp, prompts)
    words = [entry or () for entry in entries]
    if all(entry is (osp.distractors or default_vocabulary()) for entry in entries):
        pursuits = [pursue(targets, space.atoms(words[0]))]
    else:
        pursuits = [pursue(*group) for group in _own_dictionaries(space, targets, words)]

    queries, supports, coefficients, codes = (
        torch.cat([getattr(pursuit, part) for pursuit in pursuits])
        for part in ("residual", "support", "coefficients", "stop")
    )
    stops = [ops.Stop(code) for code in codes.tolist()]
    rows = zip(words, supports.tolist(), coefficients.tolist(), stops, strict=True)
    removed = [
        []
        if stop is ops.Stop.VANISHED
        else [Removed(entry[i], c) for i, c in zip(support, weights, strict=True) if i >= 0]
        for entry, support, weights, stop in rows
    ]
    warn_of_unchanged(prompts, entries, stops, max_cosine)
    names = [stop.name.lower() for stop in stops]
    return Projection(queries, removed, names, max_atoms, max_cosine, pursuits[0].backend)


def unprojected(space: Space, queries: Tensor, osp: OSP) -> Projection:
    """For queries that no word is taken out of."""
    limits = _most_atoms(osp), cosine_limit(space, osp)
    return Projection(queries, [[] for _ in queries], [None] * len(queries), *limits, "none")


def project_all_but(
    space: Space, prompts: Sequence[str], targets: Tensor, osp: OSP, done: Mapping[int, Tensor]
) -> Projection:
    """As `project`, where the queries of some rows are `done` already."""
    if not done:
        return project(space, prompts, targets, osp)
    whole = unprojected(space, torch.stack([done.get(i, t) for i, t in enumerate(targets)]), osp)
    if not (rows := [i for i in range(len(prompts)) if i not in done]):
        return whole
    part, stops = project(space, [prompts[i] for i in rows], targets[rows], osp), list(whole.stops)
    whole.queries[rows] = part.queries
    for row, removed, stop in zip(rows, part.removed, part.stops, strict=True):
        whole.removed[row], stops[row] = removed, stop
    return replace(whole, stops=stops, backend=part.backend)


def _most_atoms(osp: OSP) -> int:
    return DEFAULT_ATOMS if isinstance(osp.max_atoms, str) else osp.max_atoms


def candidates(osp: OSP, prompts: Sequence[str]) -> list[tuple[str, ...] | None]:
    """The words that OSP may remove from each prompt, or `None` where a dictionary lacks it."""
    if osp.distractors:
        return distractors_of(prompts, osp.distractors)
    return [default_vocabulary()] * len(prompts)


def _own_dictionaries(
    space: Space, targets: Tensor, words: Sequence[tuple[str, ...]]
) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Targets with their atoms, a few at a time: a thousand long lists would fill memory."""
    index = {word: i for i, word in enumerate(dict.fromkeys(chain.from_iterable(words)))}
    embedded = space.embed(list(index), "distractors") if index else targets[:0]
    step = max(1, _ATOMS_AT_ONCE // max(1, *map(len, words)))
    for start in range(0, len(words), step):
        entries = words[start : start + step]
        yield targets[start : start + step], [embedded[[index[w] for w in e]] for e in entries]


def cosine_limit(space: Space, osp: OSP) -> float | None:
    if not isinstance(osp.max_cosine, str):
        return osp.max_cosine
    # Someone who lists "dog" as a distractor for "sheep" wants it removed, however close it is.
    listed = osp.distractors
    if isinstance(listed, tuple) or (listed and not listed.is_generated):
        return SAME_TEXT_COSINE
    return space.cosine_quantile(_RELATED_QUANTILE)


def _why_unchanged(
    prompt: str, entry: tuple[str, ...] | None, stop: ops.Stop | None, max_cosine: float | None
) -> str | None:
    if entry is None:
        return "the dictionary has no entry for it. Add one"
    if entry and stop not in (ops.Stop.FILTERED, ops.Stop.VANISHED):
        return None
    itself = prompt_text(prompt).casefold()
    others = [word for word in entry if word.casefold() != itself]
    if not others:
        return "it has no distractor other than itself. Add other words"
    if stop is ops.Stop.VANISHED:
        if len(others) < len(entry):
            return "it is one of its own distractors. Take it out, or leave max_cosine at auto"
        return "nothing of the prompt would be left. Lower max_cosine or max_atoms"
    if max_cosine is None or max_cosine >= SAME_TEXT_COSINE:
        return "the model reads every distractor as the prompt itself. Add other words"
    return (
        f"max_cosine={max_cosine:.4g} filtered out every distractor. Raise it, or add less "
        "similar words"
    )


def warn_of_unchanged(
    prompts: Sequence[str],
    entries: Sequence[tuple[str, ...] | None],
    stops: Sequence[ops.Stop | None],
    max_cosine: float | None,
) -> None:
    reasons: dict[str, list[str]] = {}
    for prompt, entry, stop in zip(prompts, entries, stops, strict=True):
        if reason := _why_unchanged(prompt, entry, stop, max_cosine):
            reasons.setdefault(reason, []).append(prompt)
    for reason, affected in reasons.items():
        more = f" and {len(affected) - 5} more" if len(affected) > 5 else ""
        named = ", ".join(map(repr, affected[:5])) + more
        warnings.warn(f"OSP left {named} unchanged: {reason}.", UnghostWarning, stacklevel=2)
