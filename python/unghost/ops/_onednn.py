"""Products through oneDNN, on the CPUs where torch's default is slower.

For float32 torch calls MKL, which on AMD's AVX-512 cores takes up to twice as long as oneDNN.
"""

from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

# Below these, oneDNN's repacking of the weights costs what it gains.
_FEWEST_ROWS, _FEWEST_WEIGHTS = 32, 256 * 256


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`, up to rounding."""
    if suits(input, weight, bias):
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return F.linear(input, weight, bias)


def suits(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    tensors = (input, weight) if bias is None else (input, weight, bias)
    return (
        is_faster()
        and weight.ndim == 2
        and weight.numel() >= _FEWEST_WEIGHTS
        and input.numel() >= _FEWEST_ROWS * weight.shape[1]
        and all(map(_is_plain_float, tensors))
        and (weight.is_contiguous() or weight.T.is_contiguous())
        # The op has no gradient.
        and not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
        and not torch.is_autocast_enabled("cpu")
        and bool(torch.backends.mkldnn.enabled)
    )


def _is_plain_float(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return plain and tensor.is_cpu and tensor.dtype is torch.float32


@cache
def is_faster() -> bool:
    backends, cpuinfo = torch.backends, Path("/proc/cpuinfo")
    if not (backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return False
    if backends.cpu.get_cpu_capability() != "AVX512" or not cpuinfo.exists():
        return False
    with cpuinfo.open() as stream:
        return "AuthenticAMD" in stream.read(200)
