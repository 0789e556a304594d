"""Living with what records calls and does not run them: torch's tracers, and CUDA graphs.

While a graph is captured, the host can neither read from the device nor upload to it.
"""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import groupby
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from unghost._utils.errors import UnghostError

_P = ParamSpec("_P")
_R = TypeVar("_R")


def eager(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Run `function` as written under `torch.compile`.

    Compiled code frees a tensor after its last use, and a kernel's address does not count as one.
    """
    uncompiled: Callable[_P, _R] | None = None

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        nonlocal uncompiled
        if torch.jit.is_tracing():  # the trace would return uninitialised memory
            raise UnghostError(
                f"torch.jit.trace cannot record {function.__name__}; call it outside the trace."
            )
        if uncompiled is None:
            # torch.compiler.disable imports the compiler, which takes seconds.
            if "torch._dynamo" not in sys.modules:
                return function(*args, **kwargs)
            uncompiled = torch.compiler.disable(function)
        return uncompiled(*args, **kwargs)

    return call


def is_capturing(device: torch.device) -> bool:
    """Whether work for `device` is being recorded, and not run."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def refuse(device: torch.device, what: str, remedy: str) -> None:
    """Raise during capture, before CUDA does: its error names no cause, and spoils the graph."""
    if is_capturing(device):
        raise UnghostError(f"{what} cannot be captured in a CUDA graph; {remedy}.")


def refuse_twin(device: torch.device) -> None:
    """The twins branch on values."""
    refuse(device, "The torch back end", "pass backend='cuda' and no float64 tensor")


def refuse_read(value: object, name: str) -> None:
    """For an option that the host needs as a number."""
    if isinstance(value, Tensor):
        refuse(value.device, f"Reading {name} from the GPU", "pass it as a Python value")


def constants(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return `values` on `device`. In a graph, each run of equal values is a fill."""
    if not values or not is_capturing(device):
        return torch.tensor(values, dtype=dtype, device=device)
    runs = [(value, len(list(run))) for value, run in groupby(values)]
    return torch.cat([torch.full((n,), value, dtype=dtype, device=device) for value, n in runs])


def starts(sizes: Sequence[int], device: torch.device) -> Tensor:
    """Return where each of the parts of `sizes` starts, and where the last one ends."""
    return constants([0, *sizes], torch.int64, device).cumsum(0)


def owners(sizes: Sequence[int], device: torch.device) -> Tensor:
    """Return for each element of the parts of `sizes` the index of its part."""
    return torch.repeat_interleave(constants(sizes, torch.int64, device), output_size=sum(sizes))
