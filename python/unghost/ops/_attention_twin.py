"""Cross-attention in plain torch: the specification of csrc/attention."""

import torch
from torch import Tensor

from unghost.ops import _omp_twin
from unghost.ops._attention_result import AttentionResult, AttentionTask, empty_output
from unghost.ops._checks import compute_dtype
from unghost.ops._omp_result import Stop
from unghost.ops.matmul import matmul

PIECE_FLOATS = 1 << 24  # queries go in pieces, so that their probabilities take at most this many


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
    piece = max(PIECE_FLOATS // max(batch * heads * tokens, 1), 1)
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
    found = _omp_twin.pursue(units, atoms, task.max_atoms, task.limit)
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
