"""Batched orthogonal matching pursuit."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from unghost import _native
from unghost._utils.errors import UnghostError
from unghost.ops import capture, checks, dispatch, omp_twin
from unghost.ops.checks import unit_rows
from unghost.ops.matmul import row_products
from unghost.ops.omp_twin import OMPResult

_MAX_GRAM_ATOMS = 8192  # a Gram matrix of 256 MiB

# Targets go in pieces, so that their cosines with the atoms take at most this many floats.
_CPU_PIECE_FLOATS = 1 << 21
_CUDA_PIECE_FLOATS = 1 << 26

_FEW_TARGETS = 4  # up to here, the CPU kernel's own pass over the atoms beats a matrix product
_MATMUL_SPEEDUP = 6  # of a matrix product over such passes, per multiplication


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


@capture.eager
def omp(
    targets: Tensor,
    atoms: Tensor | Sequence[Tensor] | PreparedAtoms,
    *,
    max_atoms: int = 8,
    max_cosine: float | None = None,
    backend: str | None = None,
) -> OMPResult:
    """Remove from each target the few atoms that explain it best.

    Targets and atoms are scaled to unit length. Each step chooses the atom with the largest
    |correlation| with the residual (the lowest index on a tie), skipping zero atoms and those
    that depend on the chosen ones, and projects the target off all atoms chosen so far.

    Args:
        targets: [B, d]. Pass one target as `target[None]`.
        atoms: [K, d] for all targets, [B, K, d] or a list of B tensors [K_i, d] for one
            dictionary per target, or the result of `prepare_atoms`.
        max_atoms: The most atoms to choose for a target.
        max_cosine: For each target, drop the atoms whose |cosine| with it is at least this.
        backend: One of `backends()`. By default, the fastest for the device and dtype.

    Returns:
        Tensors on the inputs' device, with no gradient: float64 if an input is, else float32.

    Raises:
        UnghostError: For NaN, infinity, a zero target, or a wrong shape, dtype, device or option.
    """
    targets = checks.float_tensor(targets, "targets", "[B, d]", (2,))
    max_atoms = checks.count(max_atoms, "max_atoms", checks.MOST_ATOMS)
    limit = checks.cosine_limit(max_cosine)
    if isinstance(atoms, PreparedAtoms):
        rows, sizes = atoms._rows, atoms._sizes
    elif isinstance(atoms, list | tuple) and not atoms and not len(targets):
        rows, sizes = targets, ()
    else:
        rows, sizes = _stack_rows(atoms)
    _check_match(targets, rows, sizes)

    dtype = checks.compute_dtype(targets, rows)
    backend = dispatch.choose(backend, targets.device, dtype)
    targets = unit_rows(targets, "targets", dtype, backend, allow_zero=False)
    if not isinstance(atoms, PreparedAtoms) or rows.dtype is not dtype:
        atoms = PreparedAtoms(unit_rows(rows, "atoms", dtype, backend, allow_zero=True), sizes)
    if backend == "torch":
        return omp_twin.pursue(targets, _padded(atoms), max_atoms, limit)
    return _pursue_natively(targets, atoms, max_atoms, limit, backend)


@capture.eager
def prepare_atoms(atoms: Tensor | Sequence[Tensor]) -> PreparedAtoms:
    """Do once what `omp` would do to `atoms` on every call.

    The atoms are checked, copied and normalised. A shared dictionary of up to 8,192 atoms also
    gets its Gram matrix, so that a target needs one pass over the atoms instead of one per step.
    The result stays on the atoms' device, and threads and CUDA streams may share it.
    """
    if isinstance(atoms, PreparedAtoms):
        return atoms
    rows, sizes = _stack_rows(atoms)
    capture.refuse(
        rows.device, "prepare_atoms", "call it before, or give omp the atoms as they are"
    )
    dtype = checks.compute_dtype(rows)
    backend = dispatch.choose(None, rows.device, dtype)
    prepared = PreparedAtoms(unit_rows(rows, "atoms", dtype, backend, allow_zero=True), sizes)
    if backend != "torch":
        prepared = _with_gram(prepared, backend)
    if rows.is_cuda:  # or another stream could read the Gram matrix before it is written
        torch.cuda.current_stream(rows.device).synchronize()
    return prepared


def _stack_rows(atoms: object) -> tuple[Tensor, tuple[int, ...] | None]:
    """Return all atoms as [N, d], and how many belong to each target unless they are shared."""
    if not isinstance(atoms, list | tuple):
        tensor = checks.float_tensor(atoms, "atoms", "[K, d] or [B, K, d]", (2, 3))
        if tensor.ndim == 2:
            return tensor, None
        return tensor.flatten(0, 1), (tensor.shape[1],) * tensor.shape[0]
    parts = [
        checks.float_tensor(part, f"atoms[{i}]", "[K, d]", (2,)) for i, part in enumerate(atoms)
    ]
    if not parts:
        raise UnghostError("atoms is an empty list; pass one [K, d] tensor per target.")
    if len({part.shape[1] for part in parts}) > 1:
        raise UnghostError("The tensors in atoms differ in their last dimension; give all one d.")
    if len({part.device for part in parts}) > 1:
        raise UnghostError("The tensors in atoms are on different devices; move them to one.")
    # Not torch.cat's own promotion: under autocast, it rejects the other half type.
    dtype = checks.compute_dtype(*parts)
    return torch.cat([part.to(dtype) for part in parts]), tuple(len(part) for part in parts)


def _check_match(targets: Tensor, rows: Tensor, sizes: tuple[int, ...] | None) -> None:
    batch, dim = targets.shape
    if rows.shape[1] != dim:
        raise UnghostError(f"targets have d={dim} but atoms have d={rows.shape[1]}; use one d.")
    if sizes is not None and len(sizes) != batch:
        raise UnghostError(
            f"There are {batch} targets but {len(sizes)} dictionaries; "
            "pass one per target, or one [K, d] tensor for all."
        )
    if rows.device != targets.device:
        raise UnghostError(
            f"targets are on {targets.device} but atoms on {rows.device}; move them to one device."
        )


def _padded(atoms: PreparedAtoms) -> Tensor:
    """Return [K, d] or [B, K, d], with short dictionaries filled up with zero atoms."""
    rows, sizes = atoms._rows, atoms._sizes
    if sizes is None:
        return rows
    if len(set(sizes)) <= 1:
        return rows.view(len(sizes), max(sizes, default=0), rows.shape[1])
    return pad_sequence(list(rows.split(list(sizes))), batch_first=True)


def _with_gram(atoms: PreparedAtoms, backend: str) -> PreparedAtoms:
    """Add the Gram matrix, if the dictionary is shared and the matrix is of a sensible size."""
    rows = atoms._rows
    if atoms._gram is not None or atoms._sizes is not None or len(rows) > _MAX_GRAM_ATOMS:
        return atoms
    if backend == "cuda":
        return PreparedAtoms(rows, None, row_products(rows, rows))
    size, dim = rows.shape
    gram = rows.new_empty((size, size))
    _native.cpu_omp_gram(
        rows.data_ptr(), size, dim, gram.data_ptr(), *dispatch.cpu_workers(backend)
    )
    return PreparedAtoms(rows, None, gram)


def _pursue_natively(
    targets: Tensor, atoms: PreparedAtoms, max_atoms: int, limit: float, backend: str
) -> OMPResult:
    """Run OMP on unit, contiguous float32 `targets`, which become the residuals."""
    batch, dim = targets.shape
    outputs = (
        targets,
        targets.new_empty((batch, max_atoms), dtype=torch.int64),
        targets.new_empty((batch, max_atoms)),
        targets.new_empty(batch, dtype=torch.int64),
    )
    result, size, on_gpu = OMPResult(*outputs, backend), len(atoms._rows), backend == "cuda"
    # Matrix products serve only a shared dictionary.
    steps = min(max_atoms, size, dim) if batch and atoms._sizes is None else 0
    if steps > 1 and (on_gpu or _MATMUL_SPEEDUP * batch * (steps - 1) >= size):
        atoms = _with_gram(atoms, backend)
    if steps and (on_gpu or batch > _FEW_TARGETS):
        piece = max((_CUDA_PIECE_FLOATS if on_gpu else _CPU_PIECE_FLOATS) // size, 1)
        for rows, support, fit, stop in zip(*(t.split(piece) for t in outputs), strict=True):
            cosines = row_products(rows, atoms._rows)
            _launch(OMPResult(rows, support, fit, stop, backend), atoms, limit, cosines)
    else:
        _launch(result, atoms, limit, None)
    return result


def _launch(out: OMPResult, atoms: PreparedAtoms, limit: float, cosines: Tensor | None) -> None:
    vectors, sizes = out.residual, atoms._sizes
    offsets = None if sizes is None else capture.starts(sizes, vectors.device)
    size = atoms._rows.shape[0] if sizes is None else max(sizes, default=0)
    shape = (vectors.shape[0], size, vectors.shape[1], out.support.shape[1])
    problem = _native.OmpProblem(
        vectors.data_ptr(),
        atoms._rows.data_ptr(),
        dispatch.address(offsets),
        dispatch.address(atoms._gram),
        dispatch.address(cosines),
        out.support.data_ptr(),
        out.coefficients.data_ptr(),
        out.stop.data_ptr(),
        *shape,
        limit,
    )
    if out.backend == "cuda":
        # Torch reuses freed memory in stream order, so temporaries may die before the kernel runs.
        with dispatch.cuda_queue(vectors.device) as (device, stream):
            scratch = vectors.new_empty(_native.cuda_omp_scratch_floats(*shape, device))
            _native.cuda_omp(problem, scratch.data_ptr(), device, stream)
        # A prepared dictionary may belong to another stream, whose order does not protect it.
        # A graph runs at any later time, so there only its owner can keep the dictionary alive.
        for tensor in (atoms._rows, atoms._gram):
            if tensor is not None and not capture.is_capturing(vectors.device):
                tensor.record_stream(torch.cuda.current_stream(vectors.device))
    else:
        isa, threads = dispatch.cpu_workers(out.backend)
        scratch = vectors.new_empty(_native.cpu_omp_scratch_floats(*shape, isa, threads))
        _native.cpu_omp(problem, scratch.data_ptr(), isa, threads)
