"""Where a model runs, in what precision and which of torch's modes, and how data gets there."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unghost._utils.errors import UnghostError
from unghost.ops import matmul

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_PAUSING, _PAUSED = threading.Lock(), Counter[int]()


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


def half_dtype(gpu: torch.device) -> torch.dtype:
    """Before sm_80, as on a T4 or a V100, bfloat16 is only emulated."""
    return torch.bfloat16 if torch.cuda.get_device_capability(gpu) >= (8, 0) else torch.float16


@contextmanager
def plain_computation(device: torch.device) -> Iterator[None]:
    """Undo the caller's grad mode and autocast, so that neither changes a result."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """The last thread to leave restores train mode, or another's pass would update a BatchNorm."""
    with _PAUSING:
        training = [
            module for module in model.modules() if module.training or id(module) in _PAUSED
        ]
        for module in training:
            module.training = False
        _PAUSED.update(map(id, training))
    try:
        yield
    finally:
        with _PAUSING:
            for module in training:
                _PAUSED[id(module)] -= 1
                if not _PAUSED[id(module)]:
                    del _PAUSED[id(module)]
                    module.training = True


def fast_linear_layers(device: torch.device) -> AbstractContextManager[object]:
    """For a library's own forward pass, in this thread. The model itself is not touched."""
    return _Rerouted() if device.type == "cpu" and matmul.is_faster() else nullcontext()


class _Rerouted(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (matmul.linear if func is F.linear else func)(*args, **(kwargs or {}))


def require_finite(values: Tensor, what: str) -> None:
    if not values.isfinite().all():
        raise not_finite(what)


def not_finite(what: str) -> UnghostError:
    return UnghostError(
        f"{what} gave NaN or infinity: check its weights, or load it with dtype float32."
    )


def device_memory(device: torch.device) -> int | None:
    """An accelerator's memory in bytes. Not what is free, so that a job's batches repeat."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return torch.mps.recommended_max_memory() if device.type == "mps" else None


def upload(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Stacked, in one copy. A GPU gets it from pinned memory, while it does its earlier work."""
    if device.type != "cuda":
        return torch.from_numpy(np.stack(arrays)).to(device)
    shape, dtype = (len(arrays), *arrays[0].shape), getattr(torch, arrays[0].dtype.name)
    pinned = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    np.stack(arrays, out=pinned.numpy())
    copying, computing = _copy_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        there = pinned.to(device, non_blocking=True)
    computing.wait_stream(copying)
    there.record_stream(computing)  # or the next upload could reuse its memory too soon
    return there


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Download:
    """Tensors on their way to the host. A GPU can be given more work before they are read."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._copies = {name: t.to("cpu", non_blocking=t.is_cuda) for name, t in tensors.items()}
        gpus = {tensor.device for tensor in tensors.values() if tensor.is_cuda}
        self._events = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def wait(self) -> dict[str, np.ndarray]:
        for event in self._events:
            event.synchronize()
        return {name: copy.numpy() for name, copy in self._copies.items()}
