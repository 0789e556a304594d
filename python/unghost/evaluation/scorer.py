"""Scores any number of arms on one image, from forward passes that they share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor

from unghost._utils.loops import batched
from unghost.attribution.grids import resize
from unghost.attribution.plan import Maps, Plan, view_encoder
from unghost.attribution.queries import EmbeddingPlan
from unghost.data.datasets import Sample
from unghost.evaluation.metrics import PAIR, RankedMap, score_pair
from unghost.evaluation.protocols import Pair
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
        self._columns: dict[ImageModel, dict[Plan, list[int]]] = {}
        for i, arm in enumerate(arms):
            self._columns.setdefault(arm.model, {}).setdefault(arm.plan, []).append(i)
        self._encoders = {m: view_encoder(m, list(plans)) for m, plans in self._columns.items()}

    def __call__(self, sample: Sample, pairs: Sequence[Pair]) -> Scored:
        scored = Scored(sample.id, pairs, np.zeros((len(pairs), len(self.arms)), PAIR))
        rows = [self._row[name] for name in _names(pairs)]
        for model, plans in self._columns.items():
            activations, perturber = self._encoders[model]([sample.image]), None
            if self._steps:
                perturber = Perturber(cast(DualEncoder, model), sample.image, self._steps)
            for plan, columns in plans.items():
                maps = plan.apply(activations, [rows]).cpu()
                for column in columns:
                    self._score_arm(sample, maps, column, scored)
                if perturber:
                    targets = cast(EmbeddingPlan, plan).targets[rows]
                    _score_faithfulness(perturber, maps.raw[0], targets, columns, scored)
        return scored

    def _score_arm(self, sample: Sample, maps: Maps, column: int, scored: Scored) -> None:
        arm, names, settings = self.arms[column], _names(scored.pairs), maps.plan.settings
        grids, own = (
            dict(zip(names, maps.scaled(arm.scale)[0], strict=True)),
            scored.scores[:, column],
        )
        own[:] = score_maps(sample, scored.pairs, grids, settings.cut)
        if arm.name in (PLAIN, WITH_OSP) and arm.group == self.arms[0].group:
            labels = {"method": settings.method, "scale": arm.scale, "arm": arm.name}
            presences = maps.scores.presence[0] if maps.scores else None
            scored.maps += map_rows(sample, grids, presences, settings.cut, **labels)
        if maps.scores:
            evidence = dict(zip(names, maps.scores.evidence[0].tolist(), strict=True))
            own["evidence"] = [evidence[pair.positive] for pair in scored.pairs]
            own["negative_evidence"] = [evidence[pair.negative] for pair in scored.pairs]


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
