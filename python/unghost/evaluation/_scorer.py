"""Scores any number of arms on one image, from forward passes that they share."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from unghost.attribution.daam import DaamPlan
from unghost.attribution.plan import Plan
from unghost.attribution.presence import presence
from unghost.attribution.views import Scene, encode, resize
from unghost.data.datasets import Sample
from unghost.evaluation._faithfulness import Perturber
from unghost.evaluation._maps import MapRow, map_rows
from unghost.evaluation._pair_scores import PAIR, RankedMap, score_pair
from unghost.evaluation._protocols import Pair
from unghost.models.diffusion import Diffusion
from unghost.models.vit.encoder import DualEncoder

PLAIN, WITH_OSP = "plain", "osp"
AnyPlan = Plan | DaamPlan


@dataclass(frozen=True)
class Arm:
    """One way of making maps. It is compared with the `PLAIN` arm of its method and scale."""

    name: str
    plan: AnyPlan  # for all of the dataset's classes
    scale: str
    encoder: DualEncoder | Diffusion

    @property
    def group(self) -> tuple[str, str]:
        return self.plan.settings.method, self.scale


@dataclass
class Scored:
    image_id: str
    pairs: Sequence[Pair]
    scores: np.ndarray  # `PAIR` records: [pairs, arms]
    maps: list[MapRow] = field(default_factory=list)  # of the first method, at its own scale


class Scorer:
    def __init__(self, arms: Sequence[Arm], faithfulness_steps: int = 0) -> None:
        self.arms, self._steps = arms, faithfulness_steps
        self._row = {name: i for i, name in enumerate(arms[0].plan.prompts)}
        # Arms that differ only in scale share their maps.
        self._shared: dict[DualEncoder | Diffusion, dict[AnyPlan, list[int]]] = {}
        for i, arm in enumerate(arms):
            self._shared.setdefault(arm.encoder, {}).setdefault(arm.plan, []).append(i)

    def __call__(self, sample: Sample, pairs: Sequence[Pair]) -> Scored:
        scored = Scored(sample.id, pairs, np.zeros((len(pairs), len(self.arms)), PAIR))
        for encoder, plans in self._shared.items():
            (scene,) = encode(encoder, [sample.image], [plan.layout for plan in plans])
            perturber = None
            if self._steps and isinstance(encoder, DualEncoder):
                perturber = Perturber(encoder, sample.image, self._steps)
            evidence: dict[object, Tensor | None] = {}
            for plan, columns in plans.items():
                # Neither OSP nor the method moves it, and `tune` has dozens of plans.
                if (causes := (plan.layout, plan.settings.template)) not in evidence:
                    evidence[causes] = plan.evidence(scene, self._rows(pairs))
                self._score_plan(sample, scene, evidence[causes], perturber, plan, columns, scored)
        return scored

    def _rows(self, pairs: Sequence[Pair]) -> list[int]:
        return [self._row[name] for name in _names(pairs)]

    def _score_plan(
        self,
        sample: Sample,
        scene: Scene,
        evidence: Tensor | None,
        perturber: Perturber | None,
        plan: AnyPlan,
        columns: list[int],
        scored: Scored,
    ) -> None:
        pairs, scores, cut = scored.pairs, scored.scores, plan.settings.cut
        names, rows = _names(pairs), self._rows(pairs)
        raw = plan.maps(scene, rows)
        gate = None if evidence is None else presence(evidence)
        for column in columns:
            arm = self.arms[column]
            maps = dict(zip(names, plan.method.rescale(raw, arm.scale, gate), strict=True))
            scores[:, column] = score_maps(sample, pairs, maps, cut)
            if arm.name in (PLAIN, WITH_OSP) and arm.group == self.arms[0].group:
                labels = {"method": plan.settings.method, "scale": arm.scale, "arm": arm.name}
                scored.maps += map_rows(sample, maps, gate, cut, **labels)
        if evidence is None or not isinstance(plan, Plan):
            return
        areas: dict[int, tuple[float, float]] = {}
        for i, pair in enumerate(pairs):
            positive, negative = names.index(pair.positive), names.index(pair.negative)
            scores["evidence"][i, columns] = evidence[positive].item()
            scores["negative_evidence"][i, columns] = evidence[negative].item()
            if perturber:
                if positive not in areas:
                    areas[positive] = perturber.areas(raw[positive], plan.targets[rows[positive]])
                scores["insertion"][i, columns], scores["deletion"][i, columns] = areas[positive]


def _names(pairs: Sequence[Pair]) -> list[str]:
    return list(dict.fromkeys(name for pair in pairs for name in (pair.positive, pair.negative)))


def score_maps(
    sample: Sample, pairs: Sequence[Pair], grids: dict[str, Tensor], threshold: float
) -> np.ndarray:
    """A `PAIR` record for each pair, from each class's map, at the image's own size."""
    counted = slice(None) if sample.ignore is None else ~sample.ignore.ravel()

    def ranked(name: str, positive: str) -> RankedMap:
        heat = resize(grids[name][None], (sample.image.height, sample.image.width)).numpy()
        return RankedMap(heat.ravel()[counted], sample.masks[positive].ravel()[counted])

    scores = np.zeros(len(pairs), PAIR)
    for i, pair in enumerate(pairs):
        if i == 0 or pair.positive != pairs[i - 1].positive:
            positive = ranked(pair.positive, pair.positive)
        scores[i] = score_pair(positive, ranked(pair.negative, pair.positive), threshold)
    return scores
