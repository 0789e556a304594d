"""Matrix products at full precision, whatever autocast and TF32 settings the user has."""

from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor


def _is_reduced(device: torch.device) -> bool:
    settings = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return device.type != "mps" and settings.matmul.fp32_precision not in ("none", "ieee")


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` in the operands' dtype."""
    kind = left.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):
            return matmul(left, right)
    if left.dtype is torch.float32 and _is_reduced(left.device):
        # The setting is global: switching it off for a moment would race with other threads.
        return (left.double() @ right.double()).float()
    return left @ right


def row_products(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T`, contiguous."""
    if _suits(left, right, None) and not _is_reduced(left.device):
        return linear(left, right)
    return matmul(left, right.T).contiguous()


def aligned(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy that starts on 64 bytes: BLAS rounds by where its input lies."""
    return tensor.clone() if tensor.data_ptr() % 64 else tensor


# Below these, oneDNN's repacking of the weights costs what it gains.
_FEWEST_ROWS, _FEWEST_WEIGHTS = 32, 256 * 256


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """As `F.linear`, up to rounding. The result may be put in `out`, which is contiguous."""
    if _suits(input, weight, bias):
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    if out is None or bias is None:
        return F.linear(input, weight, bias)
    torch.addmm(bias, input.flatten(0, -2), weight.T, out=out.flatten(0, -2))
    return out


def _suits(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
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
    """Whether oneDNN beats MKL here: it does on AMD CPUs with AVX-512."""
    backends, cpuinfo = torch.backends, Path("/proc/cpuinfo")
    if not (backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return False
    if backends.cpu.get_cpu_capability() != "AVX512" or not cpuinfo.exists():
        return False
    with cpuinfo.open() as stream:
        return "AuthenticAMD" in stream.read(200)
