"""Where a model runs, in what precision and in which of torch's modes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from unghost._utils.errors import UnghostError
from unghost.ops import matmul

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def choose_device(device: str | torch.device | None) -> torch.device:
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    usable = [kind for kind, present in available.items() if present]
    try:
        chosen = torch.device(usable[0] if device is None else device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in usable:
        raise UnghostError(f"Device {device!r} is not available here: use {' or '.join(usable)}.")
    if chosen.type == "cuda" and (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise UnghostError(f"There is no {chosen}: use cuda:0 to cuda:{count - 1}.")
    return chosen


def choose_dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise UnghostError(f"Unknown dtype {name!r}: use {', '.join(_DTYPES)}.")
    return _DTYPES[name]


@contextmanager
def plain_computation(device: torch.device) -> Iterator[None]:
    """Undo the caller's grad mode and autocast, so that neither changes a result."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def fast_linear_layers(device: torch.device) -> AbstractContextManager[object]:
    """For a library's own forward pass, in this thread. The model itself is not touched."""
    return _Rerouted() if device.type == "cpu" and matmul.is_faster() else nullcontext()


class _Rerouted(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (matmul.linear if func is F.linear else func)(*args, **(kwargs or {}))
