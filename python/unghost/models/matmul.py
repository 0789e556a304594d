"""A library's own linear layers, through the faster of torch's two CPU back ends."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from unghost.ops import _onednn


def fast_linear_layers(device: torch.device) -> AbstractContextManager[object]:
    """For a library's own forward pass, in this thread. The model itself is not touched."""
    return _Rerouted() if device.type == "cpu" and _onednn.is_faster() else nullcontext()


class _Rerouted(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (_onednn.linear if func is F.linear else func)(*args, **(kwargs or {}))
