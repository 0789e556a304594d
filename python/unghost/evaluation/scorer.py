"""Scores any number of arms on one image, from forward passes that they share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor

from unghost._utils.loops import batched
from unghost.attribution.competition import NONE, label_map, leads
from unghost.attribution.grids import resize
from unghost.attribution.plan import Maps, Plan, Scores, view_encoder
from unghost.attribution.presence import SEEN
from unghost.attribution.queries import EmbeddingPlan
from unghost.attribution.views import Activations
from unghost.data.datasets import Sample
from unghost.evaluation.metrics import PAIR, SIDES, RankedMap, score_pair
from unghost.evaluation.protocols import Pair, Walk
from unghost.evaluation.spool import MapRow, map_rows
from unghost.models.base import ImageModel
from unghost.models.vit.encoder import DualEncoder

PLAIN, WITH_OSP = "plain", "osp"
_BLUR = 0.045  # of the input's side: 10 pixels at 224
_PERTURBED_AT_ONCE = 8


@dataclass(frozen=True)
class Arm:
    """One way of making maps. It is compared with the `PLAIN` arm of its method and scale."""

    name: str
    plan: Plan  # for all of the dataset's classes
    scale: str
    model: ImageModel
    facts: Mapping[str, Any] = field(default_factory=dict)  # where a control departs from its plan
    # For the figures over all classes. A presence plan has `plan`'s presence, but cheap maps.
    presence_plan: Plan | None = None
    segment_plan: Plan | None = None

    @property
    def group(self) -> tuple[str, str]:
        return self.plan.settings.method, self.scale


class Counts(NamedTuple):
    """What one arm makes of all classes in one image."""

    presence: np.ndarray  # positives, those that are lit, absent classes, those that are lit
    overlaps: np.ndarray  # a row per class with any pixels: its index, labelled, predicted, both


@dataclass
class Scored:
    image_id: str
    pairs: Sequence[Pair]
    scores: np.ndarray  # `PAIR` records: [pairs, arms]
    maps: list[MapRow] = field(default_factory=list)  # of the first method, at its own scale
    counts: list[Counts] = field(default_factory=list)  # for each arm with a presence plan


class Scorer:
    def __init__(self, walk: Walk, arms: Sequence[Arm], faithfulness_steps: int = 0) -> None:
        self._walk, self.arms, self._steps = walk, arms, faithfulness_steps
        self._row = {name: i for i, name in enumerate(walk.dataset.classes)}
        # Arms that differ only in scale share their maps.
        self._columns: dict[ImageModel, dict[Plan, list[int]]] = {}
        served: dict[ImageModel, list[Plan]] = {}
        for i, arm in enumerate(arms):
            self._columns.setdefault(arm.model, {}).setdefault(arm.plan, []).append(i)
            plans = (arm.plan, arm.presence_plan, arm.segment_plan)
            served.setdefault(arm.model, []).extend(filter(None, plans))
        self._encoders = {model: view_encoder(model, plans) for model, plans in served.items()}

    def __call__(
        self, sample: Sample, pairs: Sequence[Pair], encoded: Activations | None = None
    ) -> Scored:
        """`encoded` is the image's forward pass, if all arms have one model and it was kept."""
        scored = Scored(sample.id, pairs, np.zeros((len(pairs), len(self.arms)), PAIR))
        rows = [self._row[name] for name in _names(pairs)]
        counts: dict[int, Counts] = {}
        for model, plans in self._columns.items():
            activations, perturber = encoded or self._encoders[model]([sample.image]), None
            counts |= self._count(sample, model, activations)
            if not pairs:
                continue
            if self._steps:
                perturber = Perturber(cast(DualEncoder, model), sample.image, self._steps)
            for plan, columns in plans.items():
                maps = plan.apply(activations, [rows]).cpu()
                for column in columns:
                    self._score_arm(sample, maps, column, scored)
                if perturber:
                    targets = cast(EmbeddingPlan, plan).targets[rows]
                    _score_faithfulness(perturber, maps.raw[0], targets, columns, scored)
        scored.counts = [counts[column] for column in sorted(counts)]
        return scored

    def _count(
        self, sample: Sample, model: ImageModel, activations: Activations
    ) -> dict[int, Counts]:
        """For this model's arms. Each plan is applied once, and its maps are not kept."""
        arms = {i: a for i, a in enumerate(self.arms) if a.presence_plan and a.model is model}
        if not arms:
            return {}
        kinds = self._walk.positives(sample), self._walk.absent(sample)
        positives, absent = ([self._row[name] for name in names] for names in kinds)
        segmenting = {arm.segment_plan for arm in arms.values()}
        presence: dict[Plan | None, np.ndarray] = {}
        overlaps: dict[Plan | None, np.ndarray] = {None: np.zeros((0, 4), np.int64)}
        for plan in filter(None, segmenting | {arm.presence_plan for arm in arms.values()}):
            maps = plan.apply(activations)
            lit = cast(Scores, maps.cpu().scores).presence[0].numpy() >= SEEN
            presence[plan] = np.array(
                [len(positives), lit[positives].sum(), len(absent), lit[absent].sum()]
            )
            if plan in segmenting:
                (ahead,) = leads(maps, within=len(plan.prompts) > len(self._row))
                labels = label_map(ahead, (sample.image.height, sample.image.width))
                overlaps[plan] = count_overlaps(sample, labels.cpu().numpy(), self._row)
        return {
            i: Counts(presence[a.presence_plan], overlaps[a.segment_plan]) for i, a in arms.items()
        }

    def _score_arm(self, sample: Sample, maps: Maps, column: int, scored: Scored) -> None:
        arm, names, settings = self.arms[column], _names(scored.pairs), maps.plan.settings
        grids, own = (
            dict(zip(names, maps.scaled(arm.scale)[0], strict=True)),
            scored.scores[:, column],
        )
        own[:] = score_maps(sample, scored.pairs, grids, settings.cut)
        if arm.name in (PLAIN, WITH_OSP) and arm.group == self.arms[0].group:
            labels = {"method": settings.method, "scale": arm.scale, "arm": arm.name}
            scored.maps += map_rows(sample, grids, maps, settings.cut, **labels)
        if maps.scores:
            rows = [[names.index(p.positive), names.index(p.negative)] for p in scored.pairs]
            for name in ("evidence", "presence", "rival"):
                values = getattr(maps.scores, name)[0].numpy()[rows]
                for side, of_side in zip(SIDES, values.T, strict=True):
                    own[side + name] = of_side
            own["negatives_lit"] = own["negative_presence"] >= SEEN


def count_overlaps(sample: Sample, labels: np.ndarray, index: Mapping[str, int]) -> np.ndarray:
    """`Counts.overlaps`, from a label map of the image's size."""
    counted = slice(None) if sample.ignore is None else ~sample.ignore.ravel()
    labels, pixels = labels.ravel()[counted], np.zeros((len(index), 3), np.int64)
    pixels[:, 1] = np.bincount(labels[labels != NONE], minlength=len(index))
    unchecked = () if sample.checked is None else index.keys() - sample.checked
    # Where a class may be there but has no mask, no pixel is known to be wrong.
    unmasked = {*sample.present, *sample.unknown, *unchecked} - sample.masks.keys()
    pixels[[index[name] for name in unmasked if name in index]] = 0
    for name, mask in sample.masks.items():
        inside = labels[mask.ravel()[counted]]
        pixels[index[name], ::2] = len(inside), np.count_nonzero(inside == index[name])
    rows = np.flatnonzero(pixels.any(1))
    return np.column_stack([rows, pixels[rows]])


def _score_faithfulness(
    perturber: "Perturber", raw: Tensor, targets: Tensor, columns: list[int], scored: Scored
) -> None:
    names, scores = _names(scored.pairs), scored.scores
    positives = [names.index(pair.positive) for pair in scored.pairs]
    areas = {row: perturber.areas(raw[row], targets[row]) for row in set(positives)}
    for i, row in enumerate(positives):
        scores["insertion"][i, columns], scores["deletion"][i, columns] = areas[row]


def _names(pairs: Sequence[Pair]) -> list[str]:
    return list(dict.fromkeys(name for pair in pairs for name in (pair.positive, pair.negative)))


def score_maps(
    sample: Sample, pairs: Sequence[Pair], grids: dict[str, Tensor], threshold: float
) -> np.ndarray:
    """A `PAIR` record for each pair, from each class's map, at the image's own size."""
    counted = slice(None) if sample.ignore is None else ~sample.ignore.ravel()

    def ranked(name: str, positive: str) -> RankedMap:
        heat = resize(grids[name], (sample.image.height, sample.image.width)).numpy()
        return RankedMap(heat.ravel()[counted], sample.masks[positive].ravel()[counted])

    scores = np.zeros(len(pairs), PAIR)
    for i, pair in enumerate(pairs):
        if i == 0 or pair.positive != pairs[i - 1].positive:
            positive = ranked(pair.positive, pair.positive)
        scores[i] = score_pair(positive, ranked(pair.negative, pair.positive), threshold)
    return scores


class Perturber:
    """Insertion and deletion (Petsiuk et al., 2018): does the model use what the map lights up?

    It swaps pixels between an image and a blurred copy, at the model's trained size.
    """

    def __init__(self, encoder: DualEncoder, image: Image.Image, steps: int) -> None:
        self._encoder, self._steps = encoder, steps
        self._size = encoder.input_size(encoder.grid_for(None))
        sharp = image.resize(self._size[::-1], encoder.resample)
        blurred = sharp.filter(ImageFilter.GaussianBlur(_BLUR * max(self._size)))
        self._sharp, self._blurred = np.asarray(sharp), np.asarray(blurred)
        self._ends = self._embed([self._blurred, self._sharp])

    def areas(self, grid: Tensor, target: Tensor) -> tuple[float, float]:
        """The areas under the cosine with `target` as the hottest pixels are put in, and out."""
        heat = resize(grid, self._size).flatten()
        ranks = heat.argsort(descending=True, stable=True).argsort().reshape(*self._size, 1).numpy()
        chosen = [ranks < round(len(heat) * step / self._steps) for step in range(1, self._steps)]
        inserted = self._embed([np.where(c, self._sharp, self._blurred) for c in chosen])
        deleted = self._embed([np.where(c, self._blurred, self._sharp) for c in chosen])
        blurred, sharp = self._ends.split(1)
        insertion, deletion = (
            float(torch.trapezoid(torch.cat(curve) @ target)) / self._steps
            for curve in ((blurred, inserted, sharp), (sharp, deleted, blurred))
        )
        return insertion, deletion

    def _embed(self, arrays: list[np.ndarray]) -> Tensor:
        batches = batched(map(Image.fromarray, arrays), _PERTURBED_AT_ONCE)
        return torch.cat([self._encoder.embed_images(images) for images in batches])
