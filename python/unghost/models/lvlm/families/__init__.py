"""The families of chat models, and which one a checkpoint belongs to."""

from collections.abc import Mapping
from typing import Any

from unghost._utils.errors import UnghostError
from unghost.models.lvlm.families.base import Family, Prepared
from unghost.models.lvlm.families.gemma import Gemma3, Gemma3n
from unghost.models.lvlm.families.internvl import InternVL
from unghost.models.lvlm.families.llava import Llava, OneVision
from unghost.models.lvlm.families.qwen import Qwen, Qwen3, Qwen25
from unghost.models.lvlm.families.smolvlm import Idefics3, SmolVLM

__all__ = ["Family", "Prepared", "family_of"]

_FAMILIES: dict[str, type[Family]] = {
    "idefics3": Idefics3,
    "smolvlm": SmolVLM,
    "llava": Llava,
    "llava_onevision": OneVision,
    "internvl": InternVL,
    "qwen2_vl": Qwen,
    "qwen2_5_vl": Qwen25,
    "qwen3_vl": Qwen3,
    "qwen3_vl_moe": Qwen3,
    "gemma3": Gemma3,
    "gemma3n": Gemma3n,
}


def family_of(name: str, config: Mapping[str, Any]) -> type[Family]:
    kind = config.get("model_type")
    if kind == "internvl_chat":
        raise UnghostError(
            f"{name} needs its authors' own code, which is never run: use the checkpoint whose "
            "name ends in -hf, such as OpenGVLab/InternVL3-1B-hf."
        )
    if kind == "gemma3_text":
        raise UnghostError(f"{name} reads text only: use a Gemma 3 of 4B or more, with its tower.")
    if "mm_vision_tower" in config and "vision_config" not in config:
        raise UnghostError(
            f"{name} is saved for LLaVA's own code: use its conversion for transformers, such as "
            "llava-hf/llava-onevision-qwen2-0.5b-ov-hf."
        )
    if (config.get("vision_config") or {}).get("model_type") == "pixtral":
        kind = "pixtral"  # saved as a LLaVA, but its images are rows of tokens of any length
    if kind not in _FAMILIES:
        raise UnghostError(
            f"{name} is of type {kind!r}: use a Qwen2-VL, Qwen2.5-VL, Qwen3-VL, Gemma 3, Gemma-3n, "
            "LLaVA-1.5, LLaVA-OneVision, InternVL or SmolVLM chat model."
        )
    return _FAMILIES[kind]
