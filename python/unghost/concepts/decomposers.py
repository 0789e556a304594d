"""Three ways to write residuals as non-negative codes times a few unit atoms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost import ops

DECOMPOSERS = ("semi-nmf", "sae", "simple")
_SAE_STEPS, _SAE_BATCH, _SAE_RATE = 400, 256, 0.02


class Factors(NamedTuple):
    codes: Tensor  # [rows, rank]
    atoms: Tensor  # [rank, width]


@dataclass(frozen=True)
class Decomposer:
    name: str
    l1: float  # the penalty on codes, as a share of the rows' mean norm
    seed: int
    device: torch.device

    def __call__(
        self, bags: Sequence[Tensor], rank: int, labels: Sequence[Tensor] | None = None
    ) -> list[Factors]:
        """Each bag's factors, on the CPU. Semi-NMF starts from `labels`: an atom for each row."""
        bags = [bag.to(self.device) for bag in bags]
        if self.name == "semi-nmf":
            penalties = [self.l1 * float(bag.norm(dim=1).mean()) for bag in bags]
            start = None if labels is None else [each.to(self.device) for each in labels]
            fit = ops.semi_nmf(bags, rank, l1=penalties, init=start, seed=self.seed)
            fitted = list(map(Factors, fit.codes, fit.atoms))
        elif self.name == "sae":
            with torch.inference_mode(False), torch.enable_grad():
                fitted = [_autoencode(bag.clone(), rank, self.l1, self.seed) for bag in bags]
        else:
            fitted = [_longest_rows(bag, rank) for bag in bags]
        return [Factors(codes.cpu(), atoms.cpu()) for codes, atoms in fitted]


def _longest_rows(bag: Tensor, rank: int) -> Factors:
    """SIMPLE: the rows of largest norm are the atoms, and a code is 1 / (1 + distance)."""
    rows = bag[bag.norm(dim=1).argsort(descending=True, stable=True)[:rank]]
    distances = torch.cdist(bag, rows, compute_mode="donot_use_mm_for_euclid_dist")
    return Factors(1 / (1 + distances), F.normalize(rows, dim=1))


def _autoencode(bag: Tensor, rank: int, l1: float, seed: int) -> Factors:
    """A ReLU encoder and a decoder with unit rows, on Semi-NMF's objective."""
    generator = torch.Generator().manual_seed(seed)
    scale = bag.norm(dim=1).mean().clamp_min(torch.finfo(bag.dtype).tiny)
    rows = bag / scale
    start = F.normalize(rows[_far_apart(rows, rank, generator)], dim=1)
    encoder, decoder = (start / rank).requires_grad_(), start.clone().requires_grad_()
    bias = rows.new_zeros(len(start), requires_grad=True)
    groups = [{"params": [encoder, decoder], "lr": _SAE_RATE / rows.shape[1] ** 0.5}]
    optimiser = torch.optim.Adam([*groups, {"params": [bias], "lr": _SAE_RATE / rank}])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, _SAE_STEPS)
    for _ in range(_SAE_STEPS):
        batch = rows[torch.randperm(len(rows), generator=generator)[:_SAE_BATCH]]
        codes = F.linear(batch, encoder, bias).relu()
        error = (batch - codes @ F.normalize(decoder, dim=1)).square().sum()
        optimiser.zero_grad()
        ((error / 2 + l1 * codes.sum()) / len(batch)).backward()
        optimiser.step()
        schedule.step()
    codes = F.linear(rows, encoder, bias).relu() * scale
    return Factors(codes.detach(), F.normalize(decoder.detach(), dim=1))


def _far_apart(rows: Tensor, count: int, generator: torch.Generator) -> list[int]:
    """A random row, then each time the farthest: units that start alike stay alike."""
    chosen = [int(torch.randint(len(rows), (), generator=generator))]
    nearest = rows.new_full((len(rows),), torch.inf)
    while len(chosen) < count:
        nearest = nearest.minimum((rows - rows[chosen[-1]]).norm(dim=1))
        chosen.append(int(nearest.argmax()))
    return chosen
