"""Batched orthogonal matching pursuit: the entry point."""

from collections.abc import Sequence

from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost.ops import _backends, _checks, _omp_native, _omp_twin
from unghost.ops._atoms import PreparedAtoms, padded, stack_rows
from unghost.ops._eager import eager
from unghost.ops._omp_result import OMPResult
from unghost.ops._unit_rows import unit_rows


@eager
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
    targets = _checks.float_tensor(targets, "targets", "[B, d]", (2,))
    max_atoms = _checks.count(max_atoms, "max_atoms", _checks.MOST_ATOMS)
    limit = _checks.cosine_limit(max_cosine)
    if isinstance(atoms, PreparedAtoms):
        rows, sizes = atoms._rows, atoms._sizes
    elif isinstance(atoms, list | tuple) and not atoms and not len(targets):
        rows, sizes = targets, ()
    else:
        rows, sizes = stack_rows(atoms)
    _check_match(targets, rows, sizes)

    dtype = _checks.compute_dtype(targets, rows)
    backend = _backends.choose(backend, targets.device, dtype)
    targets = unit_rows(targets, "targets", dtype, backend, allow_zero=False)
    if not isinstance(atoms, PreparedAtoms) or rows.dtype is not dtype:
        atoms = PreparedAtoms(unit_rows(rows, "atoms", dtype, backend, allow_zero=True), sizes)
    if backend == "torch":
        return _omp_twin.pursue(targets, padded(atoms), max_atoms, limit)
    return _omp_native.pursue(targets, atoms, max_atoms, limit, backend)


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
