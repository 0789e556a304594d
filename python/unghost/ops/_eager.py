"""Keep torch's tracers out of code that hands raw addresses to the kernels."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

from unghost._utils.errors import UnghostError

_P = ParamSpec("_P")
_R = TypeVar("_R")


def eager(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Run `function` as written under `torch.compile`.

    Compiled code frees a tensor after its last use, and an address does not count as one.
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
