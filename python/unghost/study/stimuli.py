"""What participants see: photos with two distinct classes, and maps that differ only by OSP."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost.attribution.explainer import Explainer
from unghost.attribution.grids import min_max, regrid, smooth
from unghost.attribution.plan import Plan, view_encoder
from unghost.attribution.settings import OSP, Settings
from unghost.data.datasets import Sample
from unghost.data.images import digest
from unghost.data.labels import prompt_text
from unghost.evaluation.protocols import Pair, Visit, Walk
from unghost.models.base import Grid
from unghost.report.readers import Overlay

_MOST_SHARED = 0.1  # of the smaller mask: COCO's tables hold the pixels of what stands on them
_OUTLINE_CELLS, _OUTLINE_BLUR = (32, 32), 1.0


@dataclass(frozen=True)
class Photo:
    id: str
    prompts: tuple[str, str, str]  # two classes that it shows, and one that is absent
    areas: tuple[float, float]  # the shares of it that the two cover


class PhotoWalk(Walk):
    """Its pairs on an image are two classes that lie apart, each with the same absent one."""

    def photos(self) -> list[Photo]:
        named, seen = {name: name for name in self.classes}, set[str]()  # as prompts

        def photo(sample: Sample, pairs: list[Pair]) -> tuple[Photo, str]:
            a, b, absent = (named[n] for n in (*(p.positive for p in pairs), pairs[0].negative))
            areas = float(sample.masks[a].mean()), float(sample.masks[b].mean())
            return Photo(sample.id, (a, b, absent), areas), digest(sample.image)

        def once(visit: Visit[tuple[Photo, str]]) -> Visit[tuple[Photo, str]]:
            """A dataset may hold one photo under two names."""
            if visit.result and visit.result[1] in seen:
                return replace(visit, outcome="repeated", result=None)
            seen.update(visit.result[1:] if visit.result else ())
            return visit

        visits = (once(self.visit(image_id, photo)) for image_id in self.order())
        return [found for found, _ in self.tally(visits)]

    def pairs(self, sample: Sample, absent: list[str]) -> Iterator[Pair]:
        apart = [
            (first, second)
            for first, second in combinations(self.positives(sample), 2)
            if not self.overlap(first, second)
            and _shared(sample.masks[first], sample.masks[second]) <= _MOST_SHARED
        ]
        if apart and absent:
            draws = random.Random(ascii((self.seed, sample.id)))
            negative = draws.choice(absent)
            yield from (Pair("absent", n, negative) for n in draws.sample(draws.choice(apart), 2))

    def no_pair(self) -> UnghostError:
        first = f" The first problem: {self.skipped[0].reason}" if self.skipped else ""
        return UnghostError(
            f"No image of {self.dataset.name} suits a study ({self.counts_text}): each needs two "
            f"classes within the coverage whose masks lie apart, and one that is absent.{first}"
        )


def _shared(first: np.ndarray, second: np.ndarray) -> float:
    return float((first & second).sum() / min(first.sum(), second.sum()))


def plans_for(
    explainer: Explainer, photo: Photo, every: Sequence[Settings], minimal_dictionary: bool
) -> list[tuple[Plan, Plan]]:
    """For each method, the plain plan and the one with OSP."""
    prompts, plans = list(photo.prompts), []
    for settings in every:
        if minimal_dictionary:
            words = {p: [prompt_text(other) for other in prompts if other != p] for p in prompts}
            settings = replace(settings, osp=replace(cast(OSP, settings.osp), dictionary=words))
        plain = explainer.plan(prompts, replace(settings, osp=None))
        plans.append((plain, explainer.plan(prompts, settings)))
    return plans


def model_maps(
    explainer: Explainer, image: Image.Image, plans: Sequence[tuple[Plan, Plan]]
) -> dict[tuple[int, int, int], Tensor]:
    """By prompt, method and arm, from forward passes that all share."""
    activations = view_encoder(explainer.adapter, [p for pair in plans for p in pair])([image])
    grids: dict[tuple[int, int, int], Tensor] = {}
    for method, pair in enumerate(plans):
        plain, with_osp = (plan.apply(activations).cpu() for plan in pair)
        # Distractors are rivals too, and would dim one arm by more than the projection does.
        for arm, maps in enumerate((replace(plain, scores=with_osp.scores), with_osp)):
            grids |= {(prompt, method, arm): grid for prompt, grid in enumerate(maps.scaled()[0])}
    return grids


def drawn_map(mask: np.ndarray) -> Tensor:
    """From the labels, so it is right whatever the model does."""
    cells = Image.fromarray(mask.astype(np.float32)).resize(_OUTLINE_CELLS, Image.Resampling.BOX)
    return min_max(smooth(torch.from_numpy(np.array(cells)), _OUTLINE_BLUR))


def stray_map(sample: Sample, photo: Photo) -> Tensor:
    """A spot that is as far from both classes as the photo allows."""
    from scipy.ndimage import distance_transform_edt

    taken = torch.maximum(*(drawn_map(sample.masks[name]) for name in photo.prompts[:2]))
    room = distance_transform_edt(np.pad(taken.numpy() < 0.2, 1))[1:-1, 1:-1]
    spot = torch.zeros(_OUTLINE_CELLS)
    spot.view(-1)[int(room.argmax())] = 1
    return min_max(smooth(spot, max(_OUTLINE_BLUR, float(room.max()) / 3)))


def common_grid(grids: Sequence[Tensor]) -> Grid:
    """A map's size would name its method. Twice the finest grid keeps the others' shapes."""
    shapes = {tuple(grid.shape) for grid in grids}
    rows, columns = (max(sides) * min(len(shapes), 2) for sides in zip(*shapes, strict=True))
    return min(rows, Overlay.LONGEST_SIDE), min(columns, Overlay.LONGEST_SIDE)


def as_bytes(grid: Tensor, size: Grid) -> bytes:
    """All are equally long, also the dark ones."""
    cells = Overlay(regrid(grid, size).numpy(), 1, None, "minmax").cells
    return cells.ljust(size[0] * size[1], b"\0")
