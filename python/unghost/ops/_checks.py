"""Argument checks that the ops share. The kernels trust what passes them."""

import operator
import sys
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost.ops import _capture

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
    _capture.refuse_read(value, name)
    try:
        number = operator.index(value)
    except TypeError:
        number = -1
    if isinstance(value, bool) or not least <= number <= most:
        raise UnghostError(f"{name} is {value!r}; pass a whole number from {least} to {most}.")
    return number


def non_negative(value: object, name: str) -> float:
    """Return `value` as a float if it is a finite number of at least 0."""
    _capture.refuse_read(value, name)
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
