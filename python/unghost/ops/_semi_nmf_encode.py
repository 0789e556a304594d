"""Non-negative codes for given atoms: the entry point."""

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost.ops import _backends, _checks, _semi_nmf_native, _semi_nmf_twin
from unghost.ops import _semi_nmf_options as options
from unghost.ops._bags import Bags
from unghost.ops._eager import eager
from unghost.ops._unit_rows import unit_rows
from unghost.ops.matmul import aligned, matmul


@overload
def semi_nmf_encode(
    bags: Tensor,
    atoms: Tensor,
    *,
    max_iter: int = ...,
    tol: float = ...,
    l1: options.Penalty = ...,
    backend: str | None = ...,
) -> Tensor: ...
@overload
def semi_nmf_encode(
    bags: Sequence[Tensor],
    atoms: Tensor,
    *,
    max_iter: int = ...,
    tol: float = ...,
    l1: options.Penalty = ...,
    backend: str | None = ...,
) -> list[Tensor]: ...
@eager
def semi_nmf_encode(
    bags: Tensor | Sequence[Tensor],
    atoms: Tensor,
    *,
    max_iter: int = 500,
    tol: float = 1e-4,
    l1: options.Penalty = 0.0,
    backend: str | None = None,
) -> Tensor | list[Tensor]:
    """Return for each row s the codes z >= 0 that minimise |s - z atoms|^2 / 2 + l1 sum(z).

    Args:
        bags: [B, M, p], or a list of B tensors [M_i, p].
        atoms: [B, rank, p], or [rank, p] for all bags. A zero atom gets zero codes.
        max_iter: The most sweeps of coordinate descent.
        tol: A row stops once a sweep moves no code by more than this share of the largest.
        l1: One number, or one per bag.
        backend: One of `backends()`. By default, the fastest for the device and dtype.

    Returns:
        [B, M, rank], or a list of [M_i, rank] if the bags were a list.

    Raises:
        UnghostError: For NaN, infinity, or a wrong shape, dtype, device or option.
    """
    batch = Bags(bags)
    atoms = _checked_atoms(atoms, batch)
    max_iter = _checks.count(max_iter, "max_iter", options.MOST_ITERATIONS, least=1)
    tol, penalties = _checks.non_negative(tol, "tol"), options.penalties(l1, len(batch))
    dtype = torch.promote_types(batch.dtype, _checks.compute_dtype(atoms))
    backend = _backends.choose(backend, batch.device, dtype)

    rank, shared = atoms.shape[-2], atoms.ndim == 2
    units = unit_rows(atoms.flatten(0, -2), "atoms", dtype, backend, allow_zero=True)
    units = units.view(-1, rank, batch.dim)
    lengths = (units * atoms).sum(2)
    lengths = torch.where(lengths > 0, lengths, 1)
    codes = units.new_empty((sum(batch.sizes), rank))
    bag_codes = codes.split(batch.sizes) if len(batch) else ()
    shared_gram = matmul(units[0], units[0].T)[None] if shared else None
    for chunk in batch.chunks(dtype, rank):
        indices = range(len(batch))[chunk.span]
        owners = [0 if shared else i for i in indices]
        # Bag by bag: a batched product would round differently in other company.
        slopes = [
            matmul(aligned(bag), aligned(units[owner]).T) - penalty / lengths[owner]
            for bag, owner, penalty in zip(
                chunk.rows.split(chunk.sizes), owners, options.scaled(penalties, chunk), strict=True
            )
        ]
        grams = shared_gram
        if grams is None:
            grams = torch.stack([matmul(own, own.T) for own in map(aligned, units[chunk.span])])
        if backend == "torch":
            pairs = zip(slopes, grams.expand(len(slopes), -1, -1), strict=True)
            found = [_semi_nmf_twin.descend(*pair, max_iter, tol) for pair in pairs]
        else:
            joined = _semi_nmf_native.descend(slopes, grams, max_iter, tol, backend)
            found = list(joined.split(chunk.sizes))
        for i, owner, scale, unit_codes in zip(indices, owners, chunk.scales, found, strict=True):
            torch.div(unit_codes * scale, lengths[owner], out=bag_codes[i])
    return batch.like_input(codes)


def _checked_atoms(value: object, batch: Bags) -> Tensor:
    atoms = _checks.float_tensor(value, "atoms", "[rank, d] or [B, rank, d]", (2, 3))
    _checks.has_memory(atoms, "atoms")
    _checks.count(atoms.shape[-2], "The number of atoms", options.MOST_RANK, least=1)
    if atoms.shape[-1] != batch.dim:
        raise UnghostError(f"bags have d={batch.dim} but atoms d={atoms.shape[-1]}; use one d.")
    if atoms.ndim == 3 and len(atoms) != len(batch):
        raise UnghostError(
            f"There are {len(batch)} bags but {len(atoms)} dictionaries; "
            "pass one per bag, or one [rank, d] tensor for all."
        )
    if atoms.device != batch.device:
        raise UnghostError(
            f"bags are on {batch.device} but atoms on {atoms.device}; move them to one device."
        )
    return atoms
