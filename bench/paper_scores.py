"""Measures the arms of a table on labelled photos, and keeps every map and score for resuming."""

import io
import json
import random
import sqlite3
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TypeVar, cast

import numpy as np
import torch
import xxhash
from torch import Tensor

from unghost import Explainer, UnghostError
from unghost._utils.loops import progress
from unghost.attribution.grids import resize
from unghost.attribution.osp import candidates
from unghost.attribution.plan import Plan, view_encoder
from unghost.attribution.queries import EmbeddingPlan
from unghost.data.datasets import Dataset, Sample
from unghost.data.images import digest
from unghost.evaluation import bootstrap
from unghost.evaluation.metrics import Metrics, metrics, summands
from unghost.evaluation.protocols import Pair, Walk
from unghost.evaluation.scorer import Perturber, score_maps
from unghost.evaluation.summary import FOLDS, cross_validated_cuts

Label = TypeVar("Label", bound=Hashable)
Scores = list[np.ndarray]  # for each photo, a row for each pair


class Store:
    """Arrays under a hash of all that they depend on. Several processes may share it."""

    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path, timeout=60, isolation_level=None)
        self._database.execute("CREATE TABLE IF NOT EXISTS arrays (key TEXT PRIMARY KEY, npy BLOB)")

    def get(self, key: str) -> np.ndarray | None:
        row = self._database.execute("SELECT npy FROM arrays WHERE key = ?", [key]).fetchone()
        return row and np.load(io.BytesIO(row[0]))

    def put(self, key: str, array: np.ndarray) -> np.ndarray:
        np.save(stream := io.BytesIO(), array)
        self._database.execute("REPLACE INTO arrays VALUES (?, ?)", [key, stream.getvalue()])
        return array

    def kept(self, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        array = self.get(key)
        return self.put(key, compute()) if array is None else array


def key_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def model_key(explainer: Explainer) -> str:
    identity = explainer.adapter.identity()
    behaviour = identity.behaviour
    return key_of(identity.fingerprint, behaviour.dtypes, behaviour.weights, behaviour.adapters)


def mask_key(sample: Sample, name: str) -> list[str]:
    arrays = sample.masks[name], sample.ignore
    return [xxhash.xxh3_64_hexdigest(each.tobytes()) for each in arrays if each is not None]


def changed(plan: Plan, row: int) -> bool:
    """Whether OSP did anything to a prompt."""
    return bool(plan.projection.removed[row] if plan.projection else plan.settings.osp)


def _query_keys(model: str, plan: Plan) -> dict[str, str]:
    """Arms that remove the same words from a prompt, or none, share its map."""
    described, osp = plan.describe() | {"threshold": None}, plan.settings.osp
    facts = {name: value for name, value in described.items() if value is not None}
    words: Sequence[Sequence[str] | None] = [()] * len(plan.prompts)
    if plan.projection and plan.settings.scale == "minmax":
        del facts["osp"]
        words = [sorted(each.word for each in removed) for removed in plan.projection.removed]
    elif osp:
        words = candidates(osp, plan.prompts)
    rows = zip(plan.prompts, plan.texts, words, strict=True)
    return {name: key_of(model, plan.method.revision, facts, *query) for name, *query in rows}


class Photo:
    """One model's view of a photo. Nothing is encoded unless the store lacks it."""

    def __init__(self, bench: "Bench", sample: Sample, pairs: list[Pair]) -> None:
        self._bench, self.sample, self.pairs = bench, sample, pairs
        self._digest, self._store = digest(sample.image), bench.store
        self._activations = cache(lambda: bench.encode([sample.image]))
        self._perturber = cache(
            lambda steps: Perturber(bench.explainer.dual_encoder(), sample.image, steps)
        )

    def _key(self, plan: Plan, name: str) -> str:
        return key_of(self._digest, self._bench.query_keys[plan][name])

    def grids(self, plan: Plan, *names: str) -> dict[str, Tensor]:
        grids = {name: self._store.get(self._key(plan, name)) for name in names}
        if missing := [name for name, grid in grids.items() if grid is None]:
            rows = [plan.prompts.index(name) for name in missing]
            (maps,) = plan.apply(self._activations(), [rows]).cpu().scaled()
            for name, grid in zip(missing, maps, strict=True):
                grids[name] = self._store.put(self._key(plan, name), grid.numpy())
        return {name: torch.from_numpy(grid) for name, grid in grids.items()}

    def overlaps(self, plan: Plan) -> np.ndarray:
        """The records that `unghost evaluate` makes its metrics from."""
        names = sorted({name for pair in self.pairs for name in (pair.positive, pair.negative)})
        grids, cut = self.grids(plan, *names), plan.settings.cut
        facts = [
            (
                self._key(plan, p.positive),
                self._key(plan, p.negative),
                mask_key(self.sample, p.positive),
            )
            for p in self.pairs
        ]
        key = key_of("overlaps", facts, cut)
        return self._store.kept(key, lambda: score_maps(self.sample, self.pairs, grids, cut))

    def ghosts(self, plan: Plan) -> np.ndarray:
        """The pair's cosine, the negative's mean heat, and the share of that on the positive."""
        grids = self.grids(plan, *(pair.negative for pair in self.pairs))
        targets, rows = dict(zip(plan.prompts, cast(EmbeddingPlan, plan).targets, strict=True)), []
        for pair in self.pairs:
            mask, grid = self.sample.masks[pair.positive], grids[pair.negative]
            heat = resize(grid, mask.shape).numpy()
            share = heat[mask].sum() / heat.sum() if heat.any() else 0
            rows.append([targets[pair.positive] @ targets[pair.negative], grid.mean(), share])
        return np.array(rows, float)

    def faithfulness(self, plan: Plan, steps: int) -> np.ndarray:
        """Insertion and deletion for the first pair's positive."""
        name = self.pairs[0].positive

        def areas() -> np.ndarray:
            target = cast(EmbeddingPlan, plan).targets[plan.prompts.index(name)]
            return np.array([self._perturber(steps).areas(self.grids(plan, name)[name], target)])

        return self._store.kept(key_of("faithfulness", self._key(plan, name), steps), areas)


class Bench:
    """Plans that share their forward passes."""

    def __init__(self, explainer: Explainer, store: Store, plans: Sequence[Plan]) -> None:
        self.explainer, self.store, model = explainer, store, model_key(explainer)
        self.encode = view_encoder(explainer.adapter, plans)
        self.query_keys = {plan: _query_keys(model, plan) for plan in plans}

    def measure(
        self,
        plans: Mapping[Label, Plan],
        photos: Iterator[tuple[Sample, list[Pair]]],
        score: Callable[[Photo, Plan], np.ndarray],
        limits: Mapping[Label, int],
    ) -> tuple[dict[Label, Scores], list[list[Pair]]]:
        """Each arm's scores on the first photos, up to its limit, and each photo's pairs."""
        scores: dict[Label, Scores] = {label: [] for label in plans}
        seen, most = [], max(limits.values())
        with progress("Photos, at most", most) as advance:
            for number, (sample, pairs) in enumerate(islice(photos, most)):
                photo = Photo(self, sample, pairs)
                for label, plan in plans.items():
                    if number < limits[label]:
                        scores[label].append(score(photo, plan))
                seen.append(pairs)
                advance(1)
        if not seen:
            raise UnghostError(
                "No photo gives a pair of prompts: see Pairs in docs/evaluation.md for what does."
            )
        return scores, seen


def photos(
    datasets: Sequence[Dataset], protocol: str, seed: int
) -> Iterator[tuple[Sample, list[Pair]]]:
    """Those with a pair, in one seeded order, so that a larger limit only adds photos."""
    walks = [Walk(dataset, protocol, seed=seed) for dataset in datasets]
    order = [(walk, image) for walk in walks for image in walk.dataset.ids]
    random.Random(seed).shuffle(order)
    for walk, image in order:
        visit = walk.visit(image, lambda sample, pairs: (sample, pairs))
        if visit.outcome == "unreadable":
            raise UnghostError(visit.skipped[0].reason)
        if visit.result:
            yield visit.result


def resamples(count: int, seed: int) -> np.ndarray:
    """[1 + resamples, photos]. An arm with fewer photos takes the first columns."""
    return np.stack(list(bootstrap.weights(count, seed)), 1)


def resampled(scores: Scores, cut: int | None, weights: np.ndarray) -> Metrics:
    """Each metric's [1 + resamples]. With no `cut`, it is cross-validated as in `evaluate`."""
    sums = np.stack([summands(pairs).sum(0) for pairs in scores])
    numbers = np.arange(len(sums))
    with np.errstate(invalid="ignore"):  # a resample may hold none of a short arm's photos
        if cut is None:
            by_fold = np.stack([sums[fold::FOLDS].sum(0) for fold in range(FOLDS)])
            cut = cross_validated_cuts(by_fold)[numbers % FOLDS]
        return metrics(weights[:, : len(sums)] @ sums[numbers, cut])
