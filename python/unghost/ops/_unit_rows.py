"""Scale rows to unit length at any magnitude, and check their values on the way."""

import torch
from torch import Tensor

from unghost import _native
from unghost._utils.errors import UnghostError
from unghost.ops import _capture
from unghost.ops._backends import CPU_LEVELS, cuda_queue
from unghost.ops._checks import has_memory


def unit_rows(
    rows: Tensor, name: str, dtype: torch.dtype, backend: str, *, allow_zero: bool
) -> Tensor:
    """Return a new, contiguous copy of `rows` [N, d] in `dtype`, each of unit length or zero.

    A CUDA graph cannot raise, so there a row that is not finite becomes zero.
    """
    if rows.dtype is not dtype:
        rows = rows.to(dtype)
    result, flags = _twin(rows) if backend == "torch" else _kernel(rows, name, backend)
    if flags & _native.ROW_IS_NOT_FINITE:
        raise UnghostError(f"{name} holds NaN or infinity; pass finite values.")
    if flags & _native.ROW_IS_ZERO and not allow_zero:
        raise UnghostError(f"{name} has a row of zeros, which has no direction; leave it out.")
    return result


def _twin(rows: Tensor) -> tuple[Tensor, int]:
    _capture.refuse_twin(rows.device)
    peak = rows.abs().amax(1, keepdim=True)
    flags = 0 if peak.isfinite().all() else _native.ROW_IS_NOT_FINITE
    flags |= 0 if peak.all() else _native.ROW_IS_ZERO
    rows = rows / torch.where(peak > 0, peak, 1)  # or the squares could overflow or underflow
    return (rows / rows.norm(dim=1, keepdim=True).clamp_min(1)).contiguous(), flags


def _kernel(rows: Tensor, name: str, backend: str) -> tuple[Tensor, int]:
    if rows.stride(1) != 1 or rows.is_neg():  # a negated view's memory holds the other sign
        rows = rows.resolve_neg().contiguous()
    count, dim = rows.shape
    has_memory(rows, name)
    result = rows.new_empty((count, dim))
    problem = _native.UnitRowsProblem(
        rows.data_ptr(), result.data_ptr(), count, dim, rows.stride(0)
    )
    if backend != "cuda":
        return result, _native.cpu_unit_rows(problem, CPU_LEVELS[backend], torch.get_num_threads())
    with cuda_queue(rows.device) as (device, stream):
        flags = rows.new_zeros((), dtype=torch.int32)
        _native.cuda_unit_rows(problem, flags.data_ptr(), device, stream)
        return result, 0 if _capture.is_capturing(rows.device) else int(flags)
