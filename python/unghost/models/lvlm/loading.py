"""Loads a vision-language chat model, or adopts the user's own."""

import os
from typing import Any

import torch

from unghost._utils.errors import UnghostError, import_extra
from unghost.models import hub
from unghost.models.checkpoints import load_checkpoint, quiet_transformers
from unghost.models.lvlm.families import family_of
from unghost.models.lvlm.model import LVLM
from unghost.models.runtime import choose_device, choose_dtype


def load_lvlm(
    name_or_folder: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    allow_pickle: bool = False,
) -> LVLM:
    """Without a `dtype`: bfloat16 on CUDA, and float32 elsewhere."""
    import transformers

    name, target = os.path.expanduser(name_or_folder), choose_device(device)
    precision = choose_dtype(dtype or ("bfloat16" if target.type == "cuda" else "float32"))
    family = family_of(name, hub.read_json(name, "config.json"))
    for package in family.needs:
        import_extra(package, "lvlm")
    with hub.explained(name, "the processor of "), quiet_transformers():
        processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
    _require_processor(name, processor)
    model = load_checkpoint(
        transformers.AutoModelForImageTextToText, name, precision, allow_pickle, device=target
    )
    return LVLM(name, family(model, processor))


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
