"""SigLIP's activation, which torch computes slowly on a CPU."""

import torch
from torch import Tensor

from unghost import _native
from unghost.ops import dispatch


def tanh_gelu_(values: Tensor, backend: str | None = None) -> Tensor:
    """`F.gelu(values, approximate="tanh")`, in place and without a gradient."""
    plain = type(values) is Tensor and values.is_contiguous()
    if not (plain and values.is_cpu and values.dtype is torch.float32):
        return torch.ops.aten.gelu_(values, approximate="tanh")
    workers = dispatch.cpu_workers(dispatch.choose(backend, values.device, values.dtype))
    _native.cpu_tanh_gelu(values.data_ptr(), values.numel(), *workers)
    return values
