"""Cross-attention in plain torch: the specification of csrc/attention."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from unghost.ops import omp_twin
from unghost.ops.checks import compute_dtype
from unghost.ops.matmul import matmul
from unghost.ops.omp_twin import Stop

_PIECE_FLOATS = 1 << 24  # queries go in pieces, whose probabilities take at most this many


class AttentionTask(NamedTuple):
    """Checked arguments, all on one device."""

    q: Tensor
    k: Tensor
    v: Tensor
    targets: Tensor
    """[B, T] bool."""
    heat_tokens: Tensor
    """[B, W, T] bool."""
    atoms: Tensor | None
    """[B or 1, H, K, d] contiguous, rows of unit length or zero. None if the keys stay."""
    beta: float
    max_atoms: int
    """At most K."""
    limit: float
    """The |cosine| from which atoms are dropped."""
    sequential: bool
    scale: float


@dataclass(frozen=True, eq=False)
class AttentionResult:
    """The attention's output, and where it went."""

    output: Tensor
    """[B, H, N, d] in the dtype of `q`, its first three axes in the same order in memory."""
    heat: Tensor
    """[B, N], or [B, W, N] with `heat_tokens`: the mean probability over heads and tokens."""
    keys: Tensor
    """[B, H, T, d]: the keys that were used."""
    backend: str
    """Which of `ops.backends()` ran."""


def empty_output(q: Tensor) -> Tensor:
    """Return a dense tensor laid out like `q`, so that merging the heads again needs no copy."""
    strides = q.stride()
    order = sorted(range(3), key=lambda axis: (strides[axis] != 0, -strides[axis]))
    dense = q.new_empty([*(q.shape[axis] for axis in order), q.shape[3]])
    return dense.permute(*(order.index(axis) for axis in range(3)), 3)


def attend(task: AttentionTask) -> AttentionResult:
    """Run `task` in float32, or in float64 if its tensors are."""
    dtype = compute_dtype(task.q)
    keys, values = task.k.to(dtype, copy=True).contiguous(), task.v.to(dtype)
    batch, heads, tokens, _ = keys.shape
    if task.atoms is not None:
        atoms = task.atoms.expand(batch, -1, -1, -1)
        for item, token in task.targets.nonzero().tolist():
            keys[item, :, token] = _orthogonalise(keys[item, :, token], atoms[item], task)

    weights = task.heat_tokens.to(dtype)
    weights = weights / weights.sum(2, keepdim=True).clamp_min(1)
    output = empty_output(task.q)
    heat = keys.new_empty((batch, weights.shape[1], task.q.shape[2]))
    piece = max(_PIECE_FLOATS // max(batch * heads * tokens, 1), 1)
    for first in range(0, task.q.shape[2], piece):
        rows = slice(first, first + piece)
        logits = matmul(task.q[:, :, rows].to(dtype), keys.mT * task.scale)
        probabilities = logits.softmax(3, dtype=dtype)
        output[:, :, rows] = matmul(probabilities, values)
        heat[:, :, rows] = matmul(weights, probabilities.mean(1).mT)
    return AttentionResult(output, heat, keys, "torch")


def _orthogonalise(keys: Tensor, atoms: Tensor, task: AttentionTask) -> Tensor:
    """Return one token's `keys` [H, d] with the unit or zero `atoms` [H, K, d] taken out."""
    peaks = keys.abs().amax(1, keepdim=True)
    usable = peaks.isfinite() & (peaks > 0)
    units = torch.where(usable, keys / peaks, 1)  # or the squares could overflow or underflow
    units = units / units.norm(dim=1, keepdim=True)
    change = _subtract_in_turn if task.sequential else _project
    return torch.where(usable, change(keys, units, atoms, task), keys)


def _project(keys: Tensor, units: Tensor, atoms: Tensor, task: AttentionTask) -> Tensor:
    found = omp_twin.pursue(units, atoms, task.max_atoms, task.limit)
    left = (keys * found.residual).sum(1, keepdim=True) * found.residual
    left = torch.where(found.stop[:, None] == Stop.VANISHED, 0, left)
    return torch.where(found.support[:, :1] < 0, keys, left + (1 - task.beta) * (keys - left))


def _subtract_in_turn(keys: Tensor, units: Tensor, atoms: Tensor, task: AttentionTask) -> Tensor:
    passes = atoms.ne(0).any(2) & (matmul(atoms, units[..., None])[..., 0].abs() < task.limit)
    order = (~passes).int().argsort(dim=1, stable=True)[:, : task.max_atoms]
    chosen = atoms.take_along_dim(order[..., None], 1) * passes.gather(1, order)[..., None]
    for atom in chosen.unbind(1):
        keys = keys - task.beta * (atom * keys).sum(1, keepdim=True) * atom
    return keys
