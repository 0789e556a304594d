"""Semi-NMF over a batch of bags, and non-negative codes for given atoms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, overload

import torch
from torch import Tensor

from unghost import _native
from unghost._utils.errors import UnghostError
from unghost.ops import capture, checks, dispatch, semi_nmf_start, semi_nmf_twin
from unghost.ops.bags import Bags, Chunk
from unghost.ops.matmul import aligned, matmul
from unghost.ops.semi_nmf_twin import ChunkFit

_MOST_RANK = 1 << 14  # each bag has matrices of rank x rank
_MOST_ITERATIONS = 1 << 30
_MOST_FUSED_RANK = 12  # above this, an iteration is large matrix products, which torch does best
_STEPS_PER_CALL = 64  # between calls, Ctrl-C works and the host sees whether all bags are done

# A tile's sums are written and read again, so tiles must not be tiny; a GPU needs many.
_CPU_TILE_ROWS, _CUDA_TILE_ROWS = 200, 32
_TILE_ROWS_PER_ATOM = 8
_MOST_TILES = 512
_MOST_CAPTURED_ITERATIONS = 10_000  # a graph holds the launches of all, needed or not

_Penalty = float | Sequence[float] | Tensor
_Start = Tensor | Sequence[Tensor] | None
_Codes = TypeVar("_Codes", Tensor, list[Tensor])


@dataclass(frozen=True, eq=False)
class SemiNMFResult(Generic[_Codes]):
    """Bag `i` is approximated by `codes[i] @ atoms[i]`."""

    codes: _Codes
    """[B, M, rank], or a list of [M_i, rank] if the bags were a list. Never negative."""
    atoms: Tensor
    """[B, rank, p], of unit length. One that the bag does not define is zero, as are its codes."""
    loss: Tensor
    """[B]: the sum of squared errors, without the L1 penalty."""
    iterations: Tensor
    """[B] int64."""
    converged: Tensor
    """[B] bool: whether the loss settled within `tol`."""
    backend: str
    """Which of `ops.backends()` ran."""


@overload
def semi_nmf(
    bags: Tensor,
    rank: int = ...,
    *,
    max_iter: int = ...,
    tol: float = ...,
    l1: _Penalty = ...,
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
    l1: _Penalty = ...,
    init: _Start = ...,
    seed: int = ...,
    backend: str | None = ...,
) -> SemiNMFResult[list[Tensor]]: ...


@capture.eager
def semi_nmf(
    bags: Tensor | Sequence[Tensor],
    rank: int = 2,
    *,
    max_iter: int = 500,
    tol: float = 1e-4,
    l1: _Penalty = 0.0,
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
    batch = Bags(bags, l1)
    rank = checks.count(rank, "rank", _MOST_RANK, least=1)
    max_iter = checks.count(max_iter, "max_iter", _MOST_ITERATIONS, least=1)
    seed = checks.count(seed, "seed", (1 << 64) - 1)
    tol = checks.non_negative(tol, "tol")
    starts = semi_nmf_start.checked(init, batch.sizes, rank, batch.device)
    if backend is None and rank > _MOST_FUSED_RANK:
        backend = "torch"
    backend = dispatch.choose(backend, batch.device, batch.dtype)

    like = torch.empty(0, dtype=batch.dtype, device=batch.device)
    codes = like.new_empty((sum(batch.sizes), rank))
    atoms = like.new_empty((len(batch), rank, batch.dim))
    bag_codes = codes.split(batch.sizes) if len(batch) else ()
    loss = like.new_empty(len(batch))
    iterations = like.new_empty(len(batch), dtype=torch.int64)
    converged = like.new_empty(len(batch), dtype=torch.bool)
    for chunk in batch.chunks(batch.dtype, rank):
        start = semi_nmf_start.codes(chunk, starts, rank, seed)
        if backend == "torch":
            fit = semi_nmf_twin.fit(chunk, start, max_iter, tol)
        else:
            fit = _fit_natively(chunk, start, max_iter, tol, backend)
        pieces = zip(fit.codes.split(chunk.sizes), chunk.scales, bag_codes[chunk.span], strict=True)
        for piece, scale, target in pieces:
            torch.mul(piece, scale, out=target)
        atoms[chunk.span] = fit.atoms
        scales = capture.constants(chunk.scales, fit.loss.dtype, fit.loss.device)
        loss[chunk.span] = (fit.loss * scales * scales).to(loss.dtype)
        iterations[chunk.span], converged[chunk.span] = fit.iterations, fit.converged
    fields: Any = batch.like_input(codes)
    return SemiNMFResult(fields, atoms, loss, iterations, converged, backend)


@overload
def semi_nmf_encode(
    bags: Tensor,
    atoms: Tensor,
    *,
    max_iter: int = ...,
    tol: float = ...,
    l1: _Penalty = ...,
    backend: str | None = ...,
) -> Tensor: ...
@overload
def semi_nmf_encode(
    bags: Sequence[Tensor],
    atoms: Tensor,
    *,
    max_iter: int = ...,
    tol: float = ...,
    l1: _Penalty = ...,
    backend: str | None = ...,
) -> list[Tensor]: ...
@capture.eager
def semi_nmf_encode(
    bags: Tensor | Sequence[Tensor],
    atoms: Tensor,
    *,
    max_iter: int = 500,
    tol: float = 1e-4,
    l1: _Penalty = 0.0,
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
    batch = Bags(bags, l1)
    atoms = _checked_atoms(atoms, batch)
    max_iter = checks.count(max_iter, "max_iter", _MOST_ITERATIONS, least=1)
    tol = checks.non_negative(tol, "tol")
    dtype = torch.promote_types(batch.dtype, checks.compute_dtype(atoms))
    backend = dispatch.choose(backend, batch.device, dtype)

    rank, shared = atoms.shape[-2], atoms.ndim == 2
    units = checks.unit_rows(atoms.flatten(0, -2), "atoms", dtype, backend, allow_zero=True)
    units = units.view(-1, rank, batch.dim)
    lengths = (units * atoms).sum(2)
    lengths = torch.where(lengths > 0, lengths, 1)
    codes = units.new_empty((sum(batch.sizes), rank))
    bag_codes = codes.split(batch.sizes) if len(batch) else ()
    shared_gram = matmul(units[0], units[0].T)[None] if shared else None
    for chunk in batch.chunks(dtype, rank):
        indices = range(len(batch))[chunk.span]
        owners = [0 if shared else i for i in indices]
        rows = chunk.rows.split(chunk.sizes)
        # Bag by bag: a batched product would round differently in other company.
        slopes = [
            matmul(aligned(bag), aligned(units[owner]).T) - penalty / lengths[owner]
            for bag, owner, penalty in zip(rows, owners, chunk.l1, strict=True)
        ]
        grams = shared_gram
        if grams is None:
            grams = torch.stack([matmul(own, own.T) for own in map(aligned, units[chunk.span])])
        if backend == "torch":
            pairs = zip(slopes, grams.expand(len(slopes), -1, -1), strict=True)
            found = [semi_nmf_twin.descend(*pair, max_iter, tol) for pair in pairs]
        else:
            joined = _descend_natively(slopes, grams, max_iter, tol, backend)
            found = list(joined.split(chunk.sizes))
        for i, owner, scale, unit_codes in zip(indices, owners, chunk.scales, found, strict=True):
            torch.div(unit_codes * scale, lengths[owner], out=bag_codes[i])
    return batch.like_input(codes)


def _checked_atoms(value: object, batch: Bags) -> Tensor:
    atoms = checks.float_tensor(value, "atoms", "[rank, d] or [B, rank, d]", (2, 3))
    checks.has_memory(atoms, "atoms")
    checks.count(atoms.shape[-2], "The number of atoms", _MOST_RANK, least=1)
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


def _fit_natively(chunk: Chunk, codes: Tensor, max_iter: int, tol: float, backend: str) -> ChunkFit:
    """Fit a float32 `chunk` from the contiguous `codes`, which are updated in place."""
    rows, batch, on_gpu = chunk.rows, len(chunk.sizes), backend == "cuda"
    if max_iter > _MOST_CAPTURED_ITERATIONS:
        remedy = f"pass at most {_MOST_CAPTURED_ITERATIONS}"
        capture.refuse(rows.device, f"max_iter={max_iter}", remedy)
    dim, rank, threads = rows.shape[1], codes.shape[1], torch.get_num_threads()
    # From the bag's own size alone: the tiles decide how its sums are rounded.
    tile_rows = max(_CUDA_TILE_ROWS if on_gpu else _CPU_TILE_ROWS, _TILE_ROWS_PER_ATOM * rank)
    counts = [min(max(-(-size // tile_rows), 1), _MOST_TILES) for size in chunk.sizes]
    tiles, double = sum(counts), torch.float64

    atoms, loss = rows.new_zeros((batch, rank, dim)), rows.new_empty(batch, dtype=double)
    iterations = rows.new_empty(batch, dtype=torch.int64)
    converged = rows.new_zeros(batch, dtype=torch.bool)
    arrays = [  # as in SemiNmfProblem
        rows,
        capture.starts(chunk.sizes, rows.device),
        capture.starts(counts, rows.device),
        capture.owners(counts, rows.device),
        capture.constants(chunk.l1, rows.dtype, rows.device),
        codes,
        atoms,
        loss,
        iterations,
        converged,
        rows.new_empty(batch, dtype=double),
        rows.new_empty((batch, rank)),
        rows.new_empty((batch, rank, rank)),
        rows.new_empty((tiles, rank, dim)),
        rows.new_empty((tiles, rank * rank + 1), dtype=double),
        rows.new_empty((batch, rank * rank + 1 + rank), dtype=double),
        rows.new_empty((batch, rank, dim), dtype=double),
        rows.new_empty((len(rows), 2, rank) if on_gpu else (threads, 3, rank, 16)),
    ]
    addresses = [array.data_ptr() for array in arrays]
    may_stop = tol > 0 and not capture.is_capturing(rows.device)
    for first in range(0, max_iter + 1, _STEPS_PER_CALL):
        if first and may_stop and converged.all():
            break
        last = min(first + _STEPS_PER_CALL - 1, max_iter)
        problem = _native.SemiNmfProblem(
            tuple(addresses), batch, tiles, dim, rank, first, last, tol
        )
        if on_gpu:
            with dispatch.cuda_queue(rows.device) as (device, stream):
                _native.cuda_semi_nmf(problem, device, stream)
        else:
            _native.cpu_semi_nmf(problem, dispatch.CPU_LEVELS[backend], threads)
    return ChunkFit(codes, atoms, loss, iterations, converged)


def _descend_natively(
    slopes: list[Tensor], grams: Tensor, max_iter: int, tol: float, backend: str
) -> Tensor:
    """Return the codes of all bags' rows. `grams` has one matrix per bag, or one for all."""
    rows, grams = torch.cat(slopes).contiguous(), grams.contiguous()
    owners = capture.owners([len(bag) for bag in slopes], rows.device) if len(grams) > 1 else None
    codes = torch.zeros_like(rows)
    problem = _native.DescendProblem(
        rows.data_ptr(),
        grams.data_ptr(),
        dispatch.address(owners),
        codes.data_ptr(),
        len(rows),
        rows.shape[1],
        max_iter,
        tol,
    )
    if backend == "cuda":
        with dispatch.cuda_queue(rows.device) as (device, stream):
            _native.cuda_descend(problem, device, stream)
    else:
        _native.cpu_descend(problem, *dispatch.cpu_workers(backend))
    return codes
