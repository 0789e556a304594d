"""Argument checks that the ops share. The kernels trust what passes them."""

import operator
import sys
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from unghost import _native
from unghost._utils.errors import UnghostError
from unghost.ops import capture, dispatch

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
MOST_ATOMS = 1 << 24  # OMP's results are max_atoms wide, however few atoms there are
_LONGEST_AXIS = 1 << 30  # the kernels count atoms and dimensions in 32 bits


def float_tensor(value: object, name: str, shape: str, ranks: tuple[int, ...]) -> Tensor:
    """Return `value`, detached, if it is a dense floating-point tensor of one of `ranks`."""
    if not isinstance(value, Tensor):
        raise UnghostError(f"{name} is a {type(value).__name__}; pass a tensor of shape {shape}.")
    if value.layout is not torch.strided or value.is_nested or value.is_meta:
        raise UnghostError(f"{name} is a sparse, nested or meta tensor; pass a dense one.")
    if value.dtype not in _FLOATS:
        raise UnghostError(
            f"{name} has dtype {value.dtype}; pass float32, float64, float16 or bfloat16."
        )
    sizes = value.shape
    if len(sizes) not in ranks or sizes[-1] == 0:
        raise UnghostError(f"{name} has shape {list(sizes)}; pass {shape} with d >= 1.")
    if max(sizes) > _LONGEST_AXIS:
        raise UnghostError(f"{name} has shape {list(sizes)}; keep each axis within 2^30.")
    return value.detach() if value.requires_grad else value


def compute_dtype(*tensors: Tensor) -> torch.dtype:
    """Return float64 if any of `tensors` is, else float32."""
    return torch.float64 if torch.float64 in [t.dtype for t in tensors] else torch.float32


def count(value: Any, name: str, most: int, *, least: int = 0) -> int:
    """Return `value` as an int if it is a whole number from `least` to `most`."""
    capture.refuse_read(value, name)
    try:
        number = operator.index(value)
    except TypeError:
        number = -1
    if isinstance(value, bool) or not least <= number <= most:
        raise UnghostError(f"{name} is {value!r}; pass a whole number from {least} to {most}.")
    return number


def non_negative(value: object, name: str) -> float:
    """Return `value` as a float if it is a finite number of at least 0."""
    capture.refuse_read(value, name)
    number: Any = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    is_number = isinstance(number, Real) and not isinstance(number, bool)
    if not is_number or not 0 <= number <= sys.float_info.max:
        shown = repr(number) if is_number else f"a {type(number).__name__}"
        raise UnghostError(f"{name} is {shown}; pass a finite number of at least 0.")
    return float(number)


def has_memory(tensor: Tensor, name: str) -> None:
    """Refuse a tensor whose values cannot be read through its address."""
    try:
        address = tensor.data_ptr()
    except RuntimeError:  # as inside torch.vmap
        address = 0
    if tensor.numel() and address in (0, tensor.storage_offset() * tensor.element_size()):
        raise UnghostError(
            f"{name} has no memory of its own (it is fake, wrapped or freed); pass a plain tensor."
        )


def cosine_limit(max_cosine: object) -> float:
    """Return the |cosine| from which atoms are dropped."""
    if max_cosine is None:
        return 2.0
    if (
        isinstance(max_cosine, bool)
        or not isinstance(max_cosine, Real)
        or not 0 < float(max_cosine) <= 1
    ):
        raise UnghostError(f"max_cosine is {max_cosine!r}; pass a number in (0, 1], or None.")
    # A vector's cosine with itself can round to below 1, and max_cosine=1 must still drop it.
    return min(max(float(max_cosine), 1e-30), 1 - 1e-6)


def unit_rows(
    rows: Tensor, name: str, dtype: torch.dtype, backend: str, *, allow_zero: bool
) -> Tensor:
    """Return a new, contiguous copy of `rows` [N, d] in `dtype`, each of unit length or zero.

    A CUDA graph cannot raise, so there a row that is not finite becomes zero.
    """
    rows = rows.to(dtype)
    result, flags = _unit_rows_twin(rows) if backend == "torch" else _launch(rows, name, backend)
    if flags & _native.ROW_IS_NOT_FINITE:
        raise UnghostError(f"{name} holds NaN or infinity; pass finite values.")
    if flags & _native.ROW_IS_ZERO and not allow_zero:
        raise UnghostError(f"{name} has a row of zeros, which has no direction; leave it out.")
    return result


def _unit_rows_twin(rows: Tensor) -> tuple[Tensor, int]:
    capture.refuse_twin(rows.device)
    peak = rows.abs().amax(1, keepdim=True)
    flags = 0 if peak.isfinite().all() else _native.ROW_IS_NOT_FINITE
    flags |= 0 if peak.all() else _native.ROW_IS_ZERO
    rows = rows / torch.where(peak > 0, peak, 1)  # or the squares could overflow or underflow
    return (rows / rows.norm(dim=1, keepdim=True).clamp_min(1)).contiguous(), flags


def _launch(rows: Tensor, name: str, backend: str) -> tuple[Tensor, int]:
    if rows.stride(1) != 1 or rows.is_neg():  # a negated view's memory holds the other sign
        rows = rows.resolve_neg().contiguous()
    count, dim = rows.shape
    has_memory(rows, name)
    result = rows.new_empty((count, dim))
    problem = _native.UnitRowsProblem(
        rows.data_ptr(), result.data_ptr(), count, dim, rows.stride(0)
    )
    if backend != "cuda":
        return result, _native.cpu_unit_rows(problem, *dispatch.cpu_workers(backend))
    with dispatch.cuda_queue(rows.device) as (device, stream):
        flags = rows.new_zeros((), dtype=torch.int32)
        _native.cuda_unit_rows(problem, flags.data_ptr(), device, stream)
        return result, 0 if capture.is_capturing(rows.device) else int(flags)
