"""Matrix products at full precision, whatever autocast and TF32 settings the user has."""

import torch
from torch import Tensor

from unghost.ops import _onednn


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
    if _onednn.suits(left, right, None) and not _is_reduced(left.device):
        return _onednn.linear(left, right)
    return matmul(left, right.T).contiguous()


def aligned(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy that starts on 64 bytes: BLAS rounds by where its input lies."""
    return tensor.clone() if tensor.data_ptr() % 64 else tensor
