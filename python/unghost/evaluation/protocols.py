"""Which images, and which pairs of prompts on each, an evaluation looks at."""

import os
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost._utils.loops import progress
from unghost.data.datasets import Dataset, Sample, Skipped, open_dataset
from unghost.data.images import digest
from unghost.data.labels import class_names, prompt_text
from unghost.data.sources.hugging_face import HuggingFaceDataset
from unghost.data.truth import Classes

# `Evaluation.metric` means the first of them unless it is told another.
PROTOCOLS = ("absent", "other-object", "nearest")
DatasetLike = Dataset | str | os.PathLike[str] | HuggingFaceDataset
T = TypeVar("T")


@dataclass(frozen=True)
class Pair:
    protocol: str
    positive: str
    negative: str


@dataclass(frozen=True)
class Visit(Generic[T]):
    """What became of one image. One that was not read, or was tuned on, has no result."""

    id: str
    outcome: str  # a key of `Walk.counts`
    skipped: tuple[Skipped, ...]
    result: T | None = None
    labels: Mapping[str, int] = field(default_factory=dict)  # as `Walk.labels`


class Walk:
    """A dataset's usable images in a seeded random order, and an account of all the others."""

    embeddings: np.ndarray  # [classes, width], unit; to be set for the nearest protocol
    visits_unpaired = False  # whether an image without a pair is worked on too
    limits_unpaired = False  # whether it counts towards the limit
    positives_suffice = False  # whether one with a positive is used, though it has no negative

    def __init__(
        self,
        dataset: DatasetLike,
        protocols: str | Sequence[str],
        *,
        negatives: int = 1,
        coverage: tuple[float, float] = (0.02, 0.98),
        limit: int | None = None,
        seed: int = 0,
        leave_out: Collection[str] = (),
    ) -> None:
        """`limit` counts usable images; `leave_out` holds `digest`s."""
        self.dataset = opened(dataset)
        self.protocols = checks.some_of(protocols, PROTOCOLS, "protocol")
        self.seed = checks.whole_number(seed, "seed", 0)
        self.negatives = checks.whole_number(negatives, "negatives")
        shares = coverage if isinstance(coverage, Iterable) else [coverage]
        self.coverage = [checks.fraction(share, "coverage") for share in shares]
        if len(self.coverage) != 2 or self.coverage[0] >= self.coverage[1]:
            raise UnghostError(f"coverage must be a least and a greatest share, not {coverage}.")
        self._limit = None if limit is None else checks.whole_number(limit, "limit")
        self._leave_out = leave_out
        self.classes = class_names(self.dataset.classes)
        self._prompts = {name: prompt_text(name).casefold() for name in self.classes}
        self._classes = Classes(self.dataset.classes)
        self.labels = Counter(present=0, absent=0, unknown=0)  # of every class in every image read
        self.skipped = list(self.dataset.skipped)
        self.counts = Counter(used=0, unreadable=0, tuned_on=0, without_a_pair=0)

    def __iter__(self) -> Iterator[tuple[Sample, list[Pair]]]:
        return self.results(lambda sample, pairs: (sample, pairs))

    @property
    def most(self) -> int:
        """How many images may be used."""
        return min(len(self.dataset), self._limit or len(self.dataset))

    def order(self) -> list[str]:
        ids = list(self.dataset.ids)
        random.Random(self.seed).shuffle(ids)
        return ids

    def results(self, work: Callable[[Sample, list[Pair]], T]) -> Iterator[T]:
        return self.tally(self.visit(image_id, work) for image_id in self.order())

    def visit(self, image_id: str, work: Callable[[Sample, list[Pair]], T]) -> Visit[T]:
        """Changes nothing, so that any process may do it."""
        try:
            sample = self.dataset.load(image_id)
        except UnghostError as error:
            return Visit(image_id, "unreadable", (Skipped(image_id, str(error)),))
        if self._leave_out and digest(sample.image) in self._leave_out:
            return Visit(image_id, "tuned_on", sample.skipped)
        absent = self.absent(sample)
        pairs = list(self.pairs(sample, absent))
        used = bool(pairs or (self.positives_suffice and list(self.positives(sample))))
        result = work(sample, pairs) if used or self.visits_unpaired else None
        labels = {"present": len(self.shown(sample)), "absent": len(absent)}
        labels["unknown"] = len(self.dataset.classes) - sum(labels.values())
        return Visit(image_id, "used" if used else "without_a_pair", sample.skipped, result, labels)

    def tally(self, visits: Iterable[Visit[T]]) -> Iterator[T]:
        """Count the visits, which come in `order()`, up to the limit, and yield their results."""
        limited = ("used", "without_a_pair") if self.limits_unpaired else ("used",)
        with progress("Images", self.most) as advance:
            for visit in visits:
                self.skipped += visit.skipped
                self.counts[visit.outcome] += 1
                self.labels.update(visit.labels)
                if visit.result is not None:
                    yield visit.result
                advance(int(visit.outcome in limited or self._limit is None))
                if sum(self.counts[outcome] for outcome in limited) == self._limit:
                    break
        if not self.counts["used"] and not (self.visits_unpaired and self.counts["without_a_pair"]):
            raise self.no_pair()

    def no_pair(self) -> UnghostError:
        first = f" The first problem: {self.skipped[0].reason}" if self.skipped else ""
        if self.positives_suffice:
            return UnghostError(
                f"No image of {self.dataset.name} gives a probe ({self.counts_text}): each needs "
                f"a class with a mask, within the coverage.{first}"
            )
        return UnghostError(
            f"No image of {self.dataset.name} gives a pair of prompts ({self.counts_text}): "
            f"each needs a class within the coverage, and a negative class.{first}"
        )

    @property
    def counts_text(self) -> str:
        return ", ".join(f"{n} {kind.replace('_', ' ')}" for kind, n in self.counts.items() if n)

    def describe(self) -> dict[str, object]:
        return {
            "dataset": self.dataset.name,
            "seed": self.seed,
            "negatives": self.negatives,
            "coverage": self.coverage,
            "images": {"in_dataset": len(self.dataset), **self.counts},
            "labels": dict(self.labels),
            "skipped": [vars(each) for each in self.skipped],
        }

    def positives(self, sample: Sample) -> Iterator[str]:
        """The classes within the coverage."""
        for name, mask in sorted(sample.masks.items()):
            counted = mask if sample.ignore is None else mask[~sample.ignore]
            share = counted.mean() if counted.size else 0
            if 0 < share < 1 and self.coverage[0] <= share <= self.coverage[1]:
                yield name

    def shown(self, sample: Sample) -> list[str]:
        """The present classes, but for an empty mask's, which may mean that there is none."""
        masks = sample.masks
        return sorted(name for name in sample.present if name not in masks or masks[name].any())

    def absent(self, sample: Sample) -> list[str]:
        return self._classes.absent(sample.present, sample.checked, sample.unknown)

    def overlap(self, first: str, second: str) -> bool:
        """Two classes can share a prompt (crane, crane), or pixels (pets, cat)."""
        below = self.dataset.descendants
        nested = first in below.get(second, ()) or second in below.get(first, ())
        return nested or self._prompts[first] == self._prompts[second]

    def pairs(self, sample: Sample, absent: list[str]) -> Iterator[Pair]:
        shown = self.shown(sample)
        for positive in self.positives(sample):
            others = [name for name in shown if not self.overlap(name, positive)]
            for protocol in self.protocols:
                pool = others if protocol == "other-object" else absent
                count = min(self.negatives, len(pool))
                if protocol == "nearest":
                    negatives = self._by_nearness(pool, positive)[:count]
                else:
                    # Seeded by name, so that a draw does not depend on what else is evaluated.
                    draws = random.Random(ascii((self.seed, sample.id, positive, protocol)))
                    negatives = draws.sample(pool, count)
                yield from (Pair(protocol, positive, negative) for negative in negatives)

    def _by_nearness(self, names: list[str], positive: str) -> list[str]:
        """Ties keep the dataset's order."""
        classes = self.dataset.classes
        # Not a matrix product, whose rounding depends on the machine and the threads.
        cosines = (self.embeddings * self.embeddings[classes.index(positive)]).sum(1)
        return sorted(names, key=dict(zip(classes, -cosines, strict=True)).__getitem__)


def opened(dataset: DatasetLike) -> Dataset:
    return dataset if isinstance(dataset, Dataset) else open_dataset(dataset)
