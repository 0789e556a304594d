"""Semi-NMF over a batch of bags: the entry point."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from unghost.ops import (
    _backends,
    _capture,
    _checks,
    _semi_nmf_native,
    _semi_nmf_start,
    _semi_nmf_twin,
)
from unghost.ops import _semi_nmf_options as options
from unghost.ops._bags import Bags
from unghost.ops._eager import eager
from unghost.ops._semi_nmf_result import SemiNMFResult

_MOST_FUSED_RANK = 12  # above this, an iteration is large matrix products, which torch does best

_Start = Tensor | Sequence[Tensor] | None


@overload
def semi_nmf(
    bags: Tensor,
    rank: int = ...,
    *,
    max_iter: int = ...,
    tol: float = ...,
    l1: options.Penalty = ...,
    init: _Start = ...,
    seed: int = ...,
    backend: str | None = ...,
) -> SemiNMFResult[Tensor]: ...
@overload
def semi_nmf(
    bags: Sequence[Tensor],
    rank: int = ...,
    *,
    max_iter: int = ...,
    tol: float = ...,
    l1: options.Penalty = ...,
    init: _Start = ...,
    seed: int = ...,
    backend: str | None = ...,
) -> SemiNMFResult[list[Tensor]]: ...
@eager
def semi_nmf(
    bags: Tensor | Sequence[Tensor],
    rank: int = 2,
    *,
    max_iter: int = 500,
    tol: float = 1e-4,
    l1: options.Penalty = 0.0,
    init: _Start = None,
    seed: int = 0,
    backend: str | None = None,
) -> SemiNMFResult[Any]:
    """Factorise each bag into non-negative codes and unit atoms of any sign.

    An iteration fits the atoms to the codes by least squares, scales them to unit length, and
    updates the codes eight times by the multiplicative rule of Ding, Li and Jordan (2010).

    Args:
        bags: [B, M, p], or a list of B tensors [M_i, p].
        rank: The number of atoms for each bag.
        max_iter: The most iterations.
        tol: A bag stops once an iteration changes its loss by at most this share. 0 never stops.
        l1: The penalty on the codes, in the bags' units: one number, or one per bag.
        init: For each bag, integer labels [M_i] or codes [M_i, rank]. By default, k-means labels.
        seed: For k-means.
        backend: One of `backends()`. By default, the fastest for the device, dtype and rank.

    Returns:
        Tensors on the bags' device, with no gradient: float64 if a bag is, else float32.

    Raises:
        UnghostError: For NaN, infinity, or a wrong shape, dtype, device or option.
    """
    batch = Bags(bags)
    rank = _checks.count(rank, "rank", options.MOST_RANK, least=1)
    max_iter = _checks.count(max_iter, "max_iter", options.MOST_ITERATIONS, least=1)
    seed = _checks.count(seed, "seed", (1 << 64) - 1)
    tol, penalties = _checks.non_negative(tol, "tol"), options.penalties(l1, len(batch))
    starts = _semi_nmf_start.checked(init, batch.sizes, rank, batch.device)
    if backend is None and rank > _MOST_FUSED_RANK:
        backend = "torch"
    backend = _backends.choose(backend, batch.device, batch.dtype)

    like = torch.empty(0, dtype=batch.dtype, device=batch.device)
    codes = like.new_empty((sum(batch.sizes), rank))
    atoms = like.new_empty((len(batch), rank, batch.dim))
    bag_codes = codes.split(batch.sizes) if len(batch) else ()
    loss = like.new_empty(len(batch))
    iterations = like.new_empty(len(batch), dtype=torch.int64)
    converged = like.new_empty(len(batch), dtype=torch.bool)
    for chunk in batch.chunks(batch.dtype, rank):
        start = _semi_nmf_start.codes(chunk, starts, rank, seed)
        scaled = options.scaled(penalties, chunk)
        if backend == "torch":
            fit = _semi_nmf_twin.fit(chunk, start, scaled, max_iter, tol)
        else:
            fit = _semi_nmf_native.fit(chunk, start, scaled, max_iter, tol, backend)
        pieces = zip(fit.codes.split(chunk.sizes), chunk.scales, bag_codes[chunk.span], strict=True)
        for piece, scale, target in pieces:
            torch.mul(piece, scale, out=target)
        atoms[chunk.span] = fit.atoms
        scales = _capture.constants(chunk.scales, fit.loss.dtype, fit.loss.device)
        loss[chunk.span] = (fit.loss * scales * scales).to(loss.dtype)
        iterations[chunk.span], converged[chunk.span] = fit.iterations, fit.converged
    fields: Any = batch.like_input(codes)
    return SemiNMFResult(fields, atoms, loss, iterations, converged, backend)
