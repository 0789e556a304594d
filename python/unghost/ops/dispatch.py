"""Which back end of an op runs, and where."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from unghost import _native
from unghost._utils.errors import UnghostError, UnghostWarning
from unghost.ops import capture

_ALL_CPU_LEVELS = {
    "cpu-avx512": _native.Isa.AVX512,
    "cpu-avx2": _native.Isa.AVX2,
    "cpu-portable": _native.Isa.PORTABLE,
}
CPU_LEVELS = {name: isa for name, isa in _ALL_CPU_LEVELS.items() if _native.cpu_supports(isa)}
_BEST_CPU = next(iter(CPU_LEVELS))
_OLDEST_GPU = (8, 0)


def backends() -> tuple[str, ...]:
    """Return the back ends that can run on this machine, the preferred ones first."""
    has_cuda = torch.cuda.is_available() and not why_no_cuda(torch.cuda.current_device())
    return (*(["cuda"] if has_cuda else []), *CPU_LEVELS, "torch")


def choose(requested: str | None, device: torch.device, dtype: torch.dtype) -> str:
    """Return the back end for tensors on `device` that are computed in `dtype`."""
    if requested is not None:
        _check_request(requested, device, dtype)
        return requested
    if dtype is not torch.float32:
        return "torch"
    kind = device.type
    if kind == "cuda":
        return _default_on_gpu(device.index)
    return _BEST_CPU if kind == "cpu" else "torch"


def address(tensor: Tensor | None) -> int:
    """Return the pointer to an array that a kernel can do without."""
    return 0 if tensor is None else tensor.data_ptr()


def cpu_workers(backend: str) -> tuple[_native.Isa, int]:
    """Return the instruction set and the number of threads for a CPU kernel."""
    return CPU_LEVELS[backend], torch.get_num_threads()


@contextmanager
def cuda_queue(device: torch.device) -> Iterator[tuple[int, int]]:
    """Make `device` current, and give its index and the address of its current stream."""
    with torch.cuda.device(device):
        yield device.index, torch.cuda.current_stream(device).cuda_stream


def has_no_kernels(index: int) -> bool:
    """Return whether that GPU is one that no build has kernels for."""
    return bool(torch.version.hip) or torch.cuda.get_device_capability(index) < _OLDEST_GPU


@cache
def why_no_cuda(index: int) -> str:
    """Return why the kernels cannot run on that GPU and what to do, or "" if they can."""
    if has_no_kernels(index):
        return "the kernels need NVIDIA's sm_80 or newer; use the torch back end"
    if _native.CUDA_VERSION is None:
        return (
            "unghost was built without CUDA; reinstall it with -Ccmake.define.UNGHOST_CUDA=ON, "
            "which says what is missing"
        )
    # This starts the CUDA runtime, and a failure that capture caused would be remembered.
    capture.refuse(
        torch.device("cuda", index), "The first call on a GPU", "warm up with one before"
    )
    with torch.cuda.device(index):
        reason = _native.cuda_why_unusable(index)
    return reason and (
        f"unghost's CUDA {_native.CUDA_VERSION} kernels cannot run on cuda:{index} ({reason}); "
        "reinstall it with an nvcc no newer than the driver, and with "
        "-Ccmake.define.CMAKE_CUDA_ARCHITECTURES=native"
    )


@cache  # so that it warns once
def _default_on_gpu(index: int) -> str:
    reason = why_no_cuda(index)
    if reason and not has_no_kernels(index):  # only where something can be done
        warnings.warn(f"Using the slower torch back end: {reason}.", UnghostWarning, stacklevel=4)
    return "torch" if reason else "cuda"


def _check_request(name: object, device: torch.device, dtype: torch.dtype) -> None:
    if not isinstance(name, str) or name not in ("torch", "cuda", *CPU_LEVELS):
        known = isinstance(name, str) and name in _ALL_CPU_LEVELS
        cause = "cannot run on this CPU" if known else "is not a back end"
        raise UnghostError(f"{name!r} {cause}; pass one of {', '.join(backends())}.")
    if name == "torch":
        return
    if device.type != name.partition("-")[0]:
        raise UnghostError(f"Back end {name!r} cannot read tensors on {device}; move them.")
    if dtype is not torch.float32:
        raise UnghostError(f"Back end {name!r} computes in float32; for float64, use 'torch'.")
    if name == "cuda" and (reason := why_no_cuda(device.index)):
        raise UnghostError(f"Back end 'cuda' is not available: {reason}.")
