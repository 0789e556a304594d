"""OMP in plain torch: the specification, the test oracle and the path for other devices."""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from unghost.ops.matmul import matmul

# The same thresholds as in csrc/omp/omp.h, for a unit target and unit atoms.
UNCORRELATED = 2e-7  # an atom's |correlation| with the residual
DEPENDENT = 1e-3  # an atom's distance from the span of the chosen ones
VANISHED = 1e-5  # the residual's length


class Stop(IntEnum):
    """Why the pursuit of one target ended."""

    # The values are those of `Stop` in csrc/omp/omp.h.
    MAX_ATOMS = 0
    """`max_atoms` atoms were chosen."""
    EXHAUSTED = 1
    """Each atom left is zero, filtered, dependent on the chosen ones or uncorrelated."""
    FILTERED = 2
    """`max_cosine` dropped every non-zero atom, so nothing was removed."""
    VANISHED = 3
    """The chosen atoms span the target, so the unit target stands in for the residual."""


@dataclass(frozen=True, eq=False)
class OMPResult:
    """One row per target."""

    residual: Tensor
    """[B, d], of unit length and orthogonal to the chosen atoms (but see `Stop.VANISHED`)."""
    support: Tensor
    """[B, max_atoms] int64: the chosen atoms in order of selection, padded with -1."""
    coefficients: Tensor
    """[B, max_atoms]: the least-squares fit of the unit target by the unit atoms, padded with 0."""
    stop: Tensor
    """[B] int64 values of `Stop`."""
    backend: str
    """Which of `ops.backends()` ran."""


def _dots(rows: Tensor, vectors: Tensor) -> Tensor:
    """[K, d] or [B, K, d] with [B, d] gives [B, K]."""
    return matmul(vectors[:, None], rows.mT)[:, 0]


def _project_out(basis: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Split `vectors` into a part orthogonal to `basis` and coordinates in it."""
    first = _dots(basis, vectors)
    vectors = vectors - _dots(basis.mT, first)
    second = _dots(basis, vectors)  # coherent atoms cancel, and once is not enough
    return vectors - _dots(basis.mT, second), first + second


def pursue(targets: Tensor, atoms: Tensor, max_atoms: int, limit: float) -> OMPResult:
    """Run OMP on unit `targets` [B, d] over unit or zero `atoms` [K, d] or [B, K, d]."""
    (batch, dim), size = targets.shape, atoms.shape[-2]
    steps = min(max_atoms, size, dim)
    rows = torch.arange(batch, device=targets.device)
    nonzero = atoms.ne(0).any(-1)
    usable = nonzero & (_dots(atoms, targets).abs() < limit)
    filtered = nonzero.any(-1) & ~usable.any(-1)

    # The chosen atoms are factor @ basis, so `factor` is the Cholesky factor of their Gram matrix.
    basis = targets.new_zeros(batch, steps, dim)
    factor = torch.diag_embed(targets.new_ones(batch, steps))
    support = rows.new_full((batch, max_atoms), -1)
    chosen = torch.zeros_like(rows)
    residual, coordinates = targets, targets.new_zeros(batch, steps)
    length = targets.new_ones(batch)

    while steps:
        scores = _dots(atoms, residual).abs() * usable
        best = scores.amax(1)
        active = (best > UNCORRELATED) & (length > VANISHED) & (chosen < steps)
        if not active.any():
            break
        # A matrix product may round two equal atoms' scores differently; they still tie.
        rounding = torch.finfo(scores.dtype).eps * (4 * best + length / 4)
        pick = (usable & (scores >= (best - rounding)[:, None])).int().argmax(1)
        usable[rows, pick] = False
        direction, weights = _project_out(basis, atoms.expand(batch, size, dim)[rows, pick])
        distance = direction.norm(dim=1)

        grown = rows[active & (distance > DEPENDENT)]
        slot = chosen[grown]
        support[grown, slot] = pick[grown]
        basis[grown, slot] = direction[grown] / distance[grown, None]
        factor[grown, slot] = weights[grown]
        factor[grown, slot, slot] = distance[grown]
        chosen[grown] += 1
        residual, coordinates = _project_out(basis, targets)
        length = residual.norm(dim=1)

    coefficients = targets.new_zeros(batch, max_atoms)
    for step in reversed(range(steps)):  # back substitution
        coefficients[:, step] = coordinates[:, step] / factor[:, step, step]
        coordinates = coordinates - coefficients[:, step, None] * factor[:, step]

    vanished = length <= VANISHED
    stop = torch.full_like(rows, Stop.EXHAUSTED)
    stop[filtered] = Stop.FILTERED
    stop[chosen == max_atoms] = Stop.MAX_ATOMS
    stop[vanished] = Stop.VANISHED
    residual = torch.where(vanished[:, None], targets, residual / length[:, None])
    return OMPResult(residual, support, coefficients, stop, "torch")
