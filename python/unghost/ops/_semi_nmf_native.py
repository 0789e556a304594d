"""Allocate for the native Semi-NMF kernels, and launch them."""

import torch
from torch import Tensor

from unghost import _native
from unghost.ops import _capture
from unghost.ops._backends import CPU_LEVELS, cuda_queue
from unghost.ops._bags import Chunk
from unghost.ops._semi_nmf_result import ChunkFit

STEPS_PER_CALL = 64  # between calls, Ctrl-C works and the host sees whether all bags are done

# A tile's sums are written and read again, so tiles must not be tiny; a GPU needs many.
_CPU_TILE_ROWS, _CUDA_TILE_ROWS = 200, 32
_TILE_ROWS_PER_ATOM = 8
_MOST_TILES = 512
_MOST_CAPTURED_ITERATIONS = 10_000  # a graph holds the launches of all, needed or not


def fit(
    chunk: Chunk, codes: Tensor, l1: list[float], max_iter: int, tol: float, backend: str
) -> ChunkFit:
    """Fit a float32 `chunk` from the contiguous `codes`, which are updated in place."""
    rows, batch, on_gpu = chunk.rows, len(chunk.sizes), backend == "cuda"
    if max_iter > _MOST_CAPTURED_ITERATIONS:
        remedy = f"pass at most {_MOST_CAPTURED_ITERATIONS}"
        _capture.refuse(rows.device, f"max_iter={max_iter}", remedy)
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
        _capture.starts(chunk.sizes, rows.device),
        _capture.starts(counts, rows.device),
        _capture.owners(counts, rows.device),
        _capture.constants(l1, rows.dtype, rows.device),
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
    may_stop = tol > 0 and not _capture.is_capturing(rows.device)
    for first in range(0, max_iter + 1, STEPS_PER_CALL):
        if first and may_stop and converged.all():
            break
        last = min(first + STEPS_PER_CALL - 1, max_iter)
        problem = _native.SemiNmfProblem(
            tuple(addresses), batch, tiles, dim, rank, first, last, tol
        )
        if on_gpu:
            with cuda_queue(rows.device) as (device, stream):
                _native.cuda_semi_nmf(problem, device, stream)
        else:
            _native.cpu_semi_nmf(problem, CPU_LEVELS[backend], threads)
    return ChunkFit(codes, atoms, loss, iterations, converged)


def descend(slopes: list[Tensor], grams: Tensor, max_iter: int, tol: float, backend: str) -> Tensor:
    """Return the codes of all bags' rows. `grams` has one matrix per bag, or one for all."""
    rows, grams = torch.cat(slopes).contiguous(), grams.contiguous()
    owners = _capture.owners([len(bag) for bag in slopes], rows.device) if len(grams) > 1 else None
    codes = torch.zeros_like(rows)
    problem = _native.DescendProblem(
        rows.data_ptr(),
        grams.data_ptr(),
        0 if owners is None else owners.data_ptr(),
        codes.data_ptr(),
        len(rows),
        rows.shape[1],
        max_iter,
        tol,
    )
    if backend == "cuda":
        with cuda_queue(rows.device) as (device, stream):
            _native.cuda_descend(problem, device, stream)
    else:
        _native.cpu_descend(problem, CPU_LEVELS[backend], torch.get_num_threads())
    return codes
