"""The forms in which users give a chat model."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from unghost._utils.errors import UnghostError
from unghost.models.lvlm import LVLM, load_lvlm, wrap_lvlm
from unghost.models.runtime import choose_device, choose_dtype

# The smallest of the paper's Qwen family: ungated, Apache-2.0, and it fits a laptop.
DEFAULT_MODEL = "Qwen/Qwen2-VL-2B-Instruct"
ModelLike = str | os.PathLike[str] | tuple[torch.nn.Module, Any] | LVLM


@dataclass(frozen=True)
class Loader:
    device: str | torch.device | None = None
    dtype: str | torch.dtype | None = None
    allow_pickle: bool = False

    def check(self) -> None:
        """For jobs that do slow work before they load the model."""
        choose_device(self.device)
        if self.dtype:
            choose_dtype(self.dtype)

    def __call__(self, model: ModelLike) -> LVLM:
        if isinstance(model, LVLM):
            return model
        if isinstance(model, str | os.PathLike):
            return load_lvlm(os.path.expanduser(model), **vars(self))
        if not isinstance(model, tuple) or len(model) != 2:
            raise UnghostError("model must be a name, a folder, or a (model, processor) pair.")
        if self.device is not None or self.dtype is not None:
            raise UnghostError("A loaded model is used as it is: leave out device and dtype.")
        return wrap_lvlm(*model)
