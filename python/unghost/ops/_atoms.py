"""Dictionaries in the one form that the OMP back ends read."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from unghost._utils.errors import UnghostError
from unghost.ops import _backends, _capture
from unghost.ops._checks import compute_dtype, float_tensor
from unghost.ops._eager import eager
from unghost.ops._unit_rows import unit_rows
from unghost.ops.matmul import row_products

MAX_GRAM_ATOMS = 8192  # a Gram matrix of 256 MiB


@dataclass(frozen=True, eq=False, repr=False)
class PreparedAtoms:
    """A checked and normalised copy of a dictionary. Opaque: make it with `prepare_atoms`."""

    _rows: Tensor  # [N, d] contiguous, each row of unit length or zero
    _sizes: tuple[int, ...] | None  # how many rows each target owns; None when all share all
    _gram: Tensor | None = None

    def __repr__(self) -> str:
        owner = "shared" if self._sizes is None else f"over {len(self._sizes)} targets"
        count, dim = self._rows.shape
        return f"PreparedAtoms({count} atoms {owner}, d={dim}, on {self._rows.device})"


@eager
def prepare_atoms(atoms: Tensor | Sequence[Tensor]) -> PreparedAtoms:
    """Do once what `omp` would do to `atoms` on every call.

    The atoms are checked, copied and normalised. A shared dictionary of up to 8,192 atoms also
    gets its Gram matrix, so that a target needs one pass over the atoms instead of one per step.
    The result stays on the atoms' device, and threads and CUDA streams may share it.
    """
    if isinstance(atoms, PreparedAtoms):
        return atoms
    rows, sizes = stack_rows(atoms)
    _capture.refuse(
        rows.device, "prepare_atoms", "call it before, or give omp the atoms as they are"
    )
    dtype = compute_dtype(rows)
    backend = _backends.choose(None, rows.device, dtype)
    prepared = PreparedAtoms(unit_rows(rows, "atoms", dtype, backend, allow_zero=True), sizes)
    if backend != "torch":
        prepared = with_gram(prepared)
    if rows.is_cuda:  # or another stream could read the Gram matrix before it is written
        torch.cuda.current_stream(rows.device).synchronize()
    return prepared


def stack_rows(atoms: object) -> tuple[Tensor, tuple[int, ...] | None]:
    """Return all atoms as [N, d], and how many belong to each target unless they are shared."""
    if not isinstance(atoms, list | tuple):
        tensor = float_tensor(atoms, "atoms", "[K, d] or [B, K, d]", (2, 3))
        if tensor.ndim == 2:
            return tensor, None
        return tensor.flatten(0, 1), (tensor.shape[1],) * tensor.shape[0]
    parts = [float_tensor(part, f"atoms[{i}]", "[K, d]", (2,)) for i, part in enumerate(atoms)]
    if not parts:
        raise UnghostError("atoms is an empty list; pass one [K, d] tensor per target.")
    if len({part.shape[1] for part in parts}) > 1:
        raise UnghostError("The tensors in atoms differ in their last dimension; give all one d.")
    if len({part.device for part in parts}) > 1:
        raise UnghostError("The tensors in atoms are on different devices; move them to one.")
    # Not torch.cat's own promotion: under autocast, it rejects the other half type.
    dtype = compute_dtype(*parts)
    return torch.cat([part.to(dtype) for part in parts]), tuple(len(part) for part in parts)


def with_gram(atoms: PreparedAtoms) -> PreparedAtoms:
    """Add the Gram matrix, if the dictionary is shared and the matrix is of a sensible size."""
    rows = atoms._rows
    if atoms._gram is not None or atoms._sizes is not None or len(rows) > MAX_GRAM_ATOMS:
        return atoms
    return PreparedAtoms(rows, None, row_products(rows, rows))


def offsets(atoms: PreparedAtoms) -> Tensor | None:
    """Return [B + 1] positions of each target's first atom, or None for a shared dictionary."""
    return None if atoms._sizes is None else _capture.starts(atoms._sizes, atoms._rows.device)


def padded(atoms: PreparedAtoms) -> Tensor:
    """Return [K, d] or [B, K, d], with short dictionaries filled up with zero atoms."""
    rows, sizes = atoms._rows, atoms._sizes
    if sizes is None:
        return rows
    if len(set(sizes)) <= 1:
        return rows.view(len(sizes), max(sizes, default=0), rows.shape[1])
    return pad_sequence(list(rows.split(list(sizes))), batch_first=True)
