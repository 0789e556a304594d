"""Prompts that compete for an image's cells, with "none of them" as one more contender."""

import torch
from torch import Tensor

from unghost._utils.loops import batched
from unghost.attribution.grids import resize
from unghost.attribution.plan import Maps
from unghost.data.labels import QueryName
from unghost.models.base import Grid

NONE = -1
# A prompt leads where its standing is above a share of its own peak, plus a cut. So the cut adapts
# to the image: a small, distinct thing gets a tight mask, and a large, faint one is still found.
PEAK_SHARE, CUT = 0.55, 0.9
EVIDENCE_WEIGHT, MOST_EVIDENCE = 0.4, 1.5  # a prompt that is barely seen gets less
# A part is taken to be there if its whole is, so that it only has to be told from the others.
PART_PEAK_SHARE, PART_CUT, WHOLE_PEAK_SHARE = 0.3, 0.6, 0.3
_OUT = -1.0  # the lead of a prompt that is not seen
_VALUES_AT_ONCE = 2**25


def part_prompts(parts: list[str], whole: str) -> list[str]:
    """What a plan for parts is asked: each part as the whole's, then the whole.

    The name of a `Query` is no text, so it is joined to nothing.
    """
    if isinstance(whole, QueryName):
        return [*parts, whole]
    return [*(part if isinstance(part, QueryName) else f"{whole} {part}" for part in parts), whole]


def leads(maps: Maps, within: bool = False) -> Tensor:
    """[images, prompts, rows, columns]: how far each prompt is ahead of "none" in each cell.

    The maps are those of a `competing` plan. With `within`, the last prompt is the whole that the
    others are parts of, and has no lead.
    """
    assert maps.standing is not None
    assert maps.scores is not None
    standing, evidence = maps.standing, maps.scores.evidence[..., None, None]
    peak = standing.amax((-2, -1), keepdim=True).clamp_min(0)
    if not within:
        cut = PEAK_SHARE * peak + CUT - EVIDENCE_WEIGHT * evidence.clamp_max(MOST_EVIDENCE)
        return (standing - cut).masked_fill_(evidence < 0, _OUT)
    ahead = standing[:, :-1] - (PART_PEAK_SHARE * peak[:, :-1] + PART_CUT)
    outside = (standing[:, -1:] < WHOLE_PEAK_SHARE * peak[:, -1:]) | (evidence[:, -1:] < 0)
    return ahead.masked_fill_(outside, _OUT)


def label_map(ahead: Tensor, size: Grid | None = None) -> Tensor:
    """The leading prompt or `NONE`, on the grid or, for one image's leads, at any `size`."""
    if size is None:
        best, label = ahead.max(-3)
        return label.masked_fill_(best <= 0, NONE)
    best = ahead.new_zeros(size)
    label = torch.full(size, NONE, device=ahead.device)
    contenders = (ahead.amax((1, 2)) > 0).nonzero()[:, 0].tolist()
    for some in batched(contenders, max(1, _VALUES_AT_ONCE // best.numel())):
        rows = torch.tensor(some, device=ahead.device)
        if len(some) == 1:  # as for a large photo, where an index per pixel takes much memory
            lead, winner = resize(ahead[some[0]], size), rows[0]
        else:
            lead, row = resize(ahead[rows], size).max(0)
            winner = rows[row]
        torch.where(lead > best, winner, label, out=label)
        torch.maximum(best, lead, out=best)
        del lead
    return label
