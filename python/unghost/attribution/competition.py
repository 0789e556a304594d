"""Prompts that compete for an image's cells, with "none of them" as one more contender."""

import torch
from torch import Tensor

from unghost.attribution.grids import resize
from unghost.attribution.plan import Maps
from unghost.models.base import Grid

NONE = -1


def part_prompts(parts: list[str], whole: str) -> list[str]:
    """What a plan for parts is asked: each part as the whole's, then the whole."""
    return [*(f"{whole}'s {part}" for part in parts), whole]


def leads(maps: Maps, within: bool = False) -> Tensor:
    """[images, prompts, rows, columns]: how far each prompt is ahead of "none" in each cell.

    With `within`, the last prompt is the whole that the others are parts of, and has no lead.
    """
    ahead = maps.scaled("calibrated") - 0.2
    return ahead[:, :-1].minimum(ahead[:, -1:]) if within else ahead


def label_map(ahead: Tensor, size: Grid | None = None) -> Tensor:
    """The leading prompt or `NONE`, on the grid or, for one image's leads, at any `size`."""
    best, label = (ahead if size is None else resize(ahead, size)).max(-3)
    return torch.where(best > 0, label, NONE)
