"""Which crops each concept is asked about, and the residuals that this gave."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from unghost._utils.loops import progress
from unghost.concepts._asking import Asker
from unghost.concepts._crops import Crop, Cropper
from unghost.concepts._photos import Photo

SPARES = 12


@dataclass
class BagPlan:
    own: list[Crop] = field(default_factory=list)
    # Crops of other bags, for a bag that turns out to have no negatives. They are asked about
    # along with the rest, since coming back for them would mean encoding them again.
    spare: list[Crop] = field(default_factory=list)


@dataclass(frozen=True)
class Bag:
    concept: str
    crops: list[Crop]
    present: Tensor  # [crops] bool
    residuals: Tensor  # [crops, width]
    unreadable: int
    borrowed: int


def plan_bags(
    photos: Sequence[Photo], members: Mapping[str, Collection[int]], cropper: Cropper, cap: int
) -> tuple[list[Crop], dict[str, BagPlan]]:
    """The distinct crops in the photos' order, and each concept's share of them."""
    plans = {concept: BagPlan() for concept in members}
    distinct: dict[str, Crop] = {}
    filed: set[tuple[str, str]] = set()
    with progress("Finding crops", len(photos)) as advance:
        for i, photo in enumerate(photos):
            wanting = [c for c, plan in plans.items() if len(plan.own) < cap and i in members[c]]
            for crop in cropper.crops(photo) if wanting else ():
                for concept in wanting:
                    if len(plans[concept].own) < cap and (concept, crop.digest) not in filed:
                        filed.add((concept, crop.digest))
                        plans[concept].own.append(distinct.setdefault(crop.digest, crop))
            advance(1)
    crops, numbers = list(distinct.values()), {photo: i for i, photo in enumerate(photos)}
    spread = sorted(crops, key=lambda crop: crop.digest)
    for concept, plan in plans.items():
        for crop in spread:
            if len(plan.spare) == SPARES:
                break
            if numbers[crop.photo] not in members[concept] and (concept, crop.digest) not in filed:
                plan.spare.append(crop)
    return crops, plans


def fill(concept: str, plan: BagPlan, prompt: str, asker: Asker) -> Bag:
    rows = [(crop, *asker.verdict(crop, (prompt, concept))) for crop in plan.own]
    readable, borrowed = [row for row in rows if row[1] is not None], []
    if all(present for _, present, _ in readable):
        spares = [(crop, *asker.verdict(crop, (prompt, concept))) for crop in plan.spare]
        borrowed = [row for row in spares if row[1] is False]
    kept = readable + borrowed
    return Bag(
        concept,
        [crop for crop, _, _ in kept],
        torch.tensor([present for _, present, _ in kept], dtype=torch.bool),
        torch.stack([row[2] for row in kept]) if kept else torch.empty(0, asker.model.width),
        len(rows) - len(readable),
        len(borrowed),
    )
