"""Loads a vision-language chat model, or adopts the user's own."""

import os
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from unghost._utils.errors import UnghostError, import_extra
from unghost.models import hub
from unghost.models.checkpoints import load_checkpoint, quiet_transformers
from unghost.models.lvlm.families import family_of
from unghost.models.lvlm.model import LVLM
from unghost.models.runtime import choose_device, choose_dtype, half_dtype

# The smallest of the paper's Qwen family: ungated, Apache-2.0, and it fits a laptop.
DEFAULT_MODEL = "Qwen/Qwen2-VL-2B-Instruct"
ModelLike = str | os.PathLike[str] | tuple[torch.nn.Module, Any] | LVLM


@dataclass(frozen=True)
class Loader:
    """The user's options for loading, which take a model in any of its forms."""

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


def load_lvlm(
    name_or_folder: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    allow_pickle: bool = False,
) -> LVLM:
    """Without a `dtype`: half precision on CUDA, and float32 elsewhere."""
    import transformers

    name, target = os.path.expanduser(name_or_folder), choose_device(device)
    precision = choose_dtype(dtype or (half_dtype(target) if target.type == "cuda" else "float32"))
    family = family_of(name, hub.read_json(name, "config.json"))
    for package in family.needs:
        import_extra(package, "lvlm")
    with hub.explained(name, "the processor of "), quiet_transformers():
        processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
    _require_processor(name, processor)
    model = load_checkpoint(
        transformers.AutoModelForImageTextToText, name, precision, allow_pickle, device=target
    )
    lvlm = LVLM(name, family(model, processor))
    lvlm.revision = hub.revision(name)
    lvlm.reload = partial(load_lvlm, name, device=device, dtype=dtype, allow_pickle=allow_pickle)
    return lvlm


def wrap_lvlm(model: Any, processor: Any) -> LVLM:
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if not hasattr(getattr(model, "config", None), "model_type"):
        raise UnghostError(f"Give a transformers chat model, not {type(model).__name__}.")
    if hasattr(model, "get_base_model"):  # PEFT's wrapper; its adapters live in the layers
        model = model.get_base_model()
    name = model.config.name_or_path or type(model).__name__
    family = family_of(name, model.config.to_dict())
    if not hasattr(model, "lm_head"):
        raise UnghostError(
            f"{type(model).__name__} has no output head: load it with AutoModelForImageTextToText."
        )
    _require_processor(name, processor)
    return LVLM(name, family(model, processor))


def _require_processor(name: str, processor: Any) -> None:
    if not all(hasattr(processor, x) for x in ("tokenizer", "image_processor", "image_token")):
        raise UnghostError(
            f"{name} needs its whole processor, not {type(processor).__name__}: "
            "load or save the one that AutoProcessor gives."
        )
