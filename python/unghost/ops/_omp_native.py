"""Allocate for the native OMP kernels, do their matrix products, and launch them."""

import torch
from torch import Tensor

from unghost import _native
from unghost.ops import _capture
from unghost.ops._atoms import PreparedAtoms, offsets, with_gram
from unghost.ops._backends import CPU_LEVELS, cuda_queue
from unghost.ops._omp_result import OMPResult
from unghost.ops.matmul import row_products

# Targets go in pieces, so that their cosines with the atoms take at most this many floats.
CPU_PIECE_FLOATS = 1 << 21
CUDA_PIECE_FLOATS = 1 << 26

_FEW_TARGETS = 4  # up to here, the CPU kernel's own pass over the atoms beats a matrix product
_MATMUL_SPEEDUP = 6  # of a matrix product over such passes, per multiplication


def pursue(
    targets: Tensor, atoms: PreparedAtoms, max_atoms: int, limit: float, backend: str
) -> OMPResult:
    """Run OMP on unit, contiguous float32 `targets`, which become the residuals."""
    batch, dim = targets.shape
    result = OMPResult(
        residual=targets,
        support=targets.new_empty((batch, max_atoms), dtype=torch.int64),
        coefficients=targets.new_empty((batch, max_atoms)),
        stop=targets.new_empty(batch, dtype=torch.int64),
        backend=backend,
    )
    size = atoms._rows.shape[0] if atoms._sizes is None else max(atoms._sizes, default=0)
    steps = min(max_atoms, size, dim)
    on_gpu = backend == "cuda"
    if atoms._sizes is not None or not steps or not batch:
        _launch(result, atoms, size, limit, None)
        return result

    if steps > 1 and (on_gpu or _MATMUL_SPEEDUP * batch * (steps - 1) >= size):
        atoms = with_gram(atoms)
    if batch <= _FEW_TARGETS and not on_gpu:
        _launch(result, atoms, size, limit, None)
        return result

    piece = max((CUDA_PIECE_FLOATS if on_gpu else CPU_PIECE_FLOATS) // size, 1)
    tensors = (targets, result.support, result.coefficients, result.stop)
    for residual, support, coefficients, stop in zip(
        *(t.split(piece) for t in tensors), strict=True
    ):
        cosines = row_products(residual, atoms._rows)
        _launch(
            OMPResult(residual, support, coefficients, stop, backend), atoms, size, limit, cosines
        )
    return result


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _launch(
    out: OMPResult, atoms: PreparedAtoms, size: int, limit: float, cosines: Tensor | None
) -> None:
    vectors, starts = out.residual, offsets(atoms)
    shape = (vectors.shape[0], size, vectors.shape[1], out.support.shape[1])
    problem = _native.OmpProblem(
        vectors.data_ptr(),
        atoms._rows.data_ptr(),
        _address(starts),
        _address(atoms._gram),
        _address(cosines),
        out.support.data_ptr(),
        out.coefficients.data_ptr(),
        out.stop.data_ptr(),
        *shape,
        limit,
    )
    if out.backend == "cuda":
        # Torch reuses freed memory in stream order, so temporaries may die before the kernel runs.
        with cuda_queue(vectors.device) as (device, stream):
            scratch = vectors.new_empty(_native.cuda_omp_scratch_floats(*shape, device))
            _native.cuda_omp(problem, scratch.data_ptr(), device, stream)
        # A prepared dictionary may belong to another stream, whose order does not protect it.
        # A graph runs at any later time, so there only its owner can keep the dictionary alive.
        for tensor in (atoms._rows, atoms._gram):
            if tensor is not None and not _capture.is_capturing(vectors.device):
                tensor.record_stream(torch.cuda.current_stream(vectors.device))
    else:
        isa, threads = CPU_LEVELS[out.backend], torch.get_num_threads()
        scratch = vectors.new_empty(_native.cpu_omp_scratch_floats(*shape, isa, threads))
        _native.cpu_omp(problem, scratch.data_ptr(), isa, threads)
