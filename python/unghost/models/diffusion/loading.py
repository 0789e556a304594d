"""Which pipelines are supported, and loading one.

It is loaded part by part, so that no class named by a checkpoint is ever imported.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from unghost._utils.errors import UnghostError, import_extra
from unghost.models import hub
from unghost.models.checkpoints import require_whole
from unghost.models.diffusion.adapter import Diffusion, unsupported
from unghost.models.diffusion.prompts import quiet_libraries
from unghost.models.runtime import choose_device, choose_dtype

INDEX_FILE = "model_index.json"
_SD = {"StableDiffusionPipeline", "StableDiffusionImg2ImgPipeline"}
_XL = {"StableDiffusionXLPipeline", "StableDiffusionXLImg2ImgPipeline"}


def is_diffusion(name: str | os.PathLike[str]) -> bool:
    name = os.path.expanduser(name)
    if name.startswith(hub.OPEN_CLIP_PREFIXES):
        return False
    try:
        return hub.find(name, INDEX_FILE) is not None
    except UnghostError:
        # Offline, a file that never existed looks unreachable: only the cache can tell.
        if any(hub.is_cached(name, file) for file in hub.LAYOUT_FILES):
            return False
        raise


def load_diffusion(
    name: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    allow_pickle: bool = False,
) -> Diffusion:
    target, precision = choose_device(device), choose_dtype(dtype or "float32")
    name = os.path.expanduser(name)
    index = hub.read_json(name, INDEX_FILE)
    xl = _is_xl(name, [str(index.get("_class_name", "pipeline of no class"))])
    _require_plain_unet(name, hub.read_json(name, "unet/config.json"), xl)
    diffusers = import_extra("diffusers", "diffusion")
    import transformers

    with quiet_libraries():
        models = {
            "unet": diffusers.UNet2DConditionModel,
            "vae": diffusers.AutoencoderKL,
            "text_encoder": transformers.CLIPTextModel,
        }
        if xl:
            models["text_encoder_2"] = transformers.CLIPTextModelWithProjection
        for part, kind in models.items():
            if (found := _class_of(index, part)) != kind.__name__:
                raise unsupported(name, f"its {part} is {found or 'missing'}")
        parts = {"scheduler": _load_scheduler(name, _class_of(index, "scheduler"))}
        for part in ("tokenizer", "tokenizer_2") if xl else ("tokenizer",):
            hub.read_json(name, f"{part}/tokenizer_config.json")  # or an empty one would load
            with hub.explained(name, f"the {part} of "):
                parts[part] = transformers.CLIPTokenizer.from_pretrained(name, subfolder=part)
        for part, kind in models.items():
            parts[part] = _load_model(name, part, kind, precision, allow_pickle).to(target)
        if xl:
            pipeline = diffusers.StableDiffusionXLPipeline(**parts, add_watermarker=False)
        else:
            pipeline = diffusers.StableDiffusionPipeline(
                **parts, safety_checker=None, feature_extractor=None, requires_safety_checker=False
            )
    return Diffusion(pipeline, name, xl)


def wrap_pipeline(pipeline: Any) -> Diffusion:
    classes = [kind.__name__ for kind in type(pipeline).__mro__]
    name = getattr(pipeline, "name_or_path", None) or "The pipeline"
    xl = _is_xl(str(name), classes)
    for part in ("unet", "tokenizer", "text_encoder", *(["text_encoder_2"] if xl else [])):
        if getattr(pipeline, part, None) is None:
            raise unsupported(str(name), f"its {part} is missing")
    _require_plain_unet(str(name), pipeline.unet.config, xl)
    return Diffusion(pipeline, str(pipeline.name_or_path or classes[0]), xl)


def _class_of(index: dict[str, Any], part: str) -> str | None:
    entry = index.get(part)
    return entry[1] if isinstance(entry, list) and len(entry) == 2 else None


def _load_scheduler(name: str, class_name: str | None) -> Any:
    import diffusers

    kind = getattr(diffusers.schedulers, str(class_name), None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.SchedulerMixin)):
        raise unsupported(name, f"its scheduler is {class_name or 'missing'}")
    scheduler_class: Any = kind
    with hub.explained(name, "the scheduler of "):
        return scheduler_class.from_config(hub.read_json(name, "scheduler/scheduler_config.json"))


def _load_model(name: str, part: str, kind: Any, dtype: torch.dtype, allow_pickle: bool) -> Any:
    is_text = part.startswith("text")
    kinds = hub.TRANSFORMERS_WEIGHTS if is_text else hub.DIFFUSERS_WEIGHTS
    folder = hub.download_weights(name, kinds, allow_pickle, part)
    stored = [path.name for path in Path(folder, part).glob("*.safetensors")]
    only_half = bool(stored) and all(".fp16" in file for file in stored)
    with hub.explained(name, f"the {part} of "):
        model, report = kind.from_pretrained(
            folder,
            subfolder=part,
            variant="fp16" if only_half else None,
            use_safetensors=None if allow_pickle else True,
            output_loading_info=True,
            **{"dtype" if is_text else "torch_dtype": dtype},
        )
    require_whole(f"The {part} of {name}", report["missing_keys"], "save the whole pipeline again")
    return model


def _is_xl(name: str, classes: Iterable[str]) -> bool:
    """Refuses any other family. `classes` are the pipeline's own class, then its bases."""
    listed = list(classes)
    if not (_SD | _XL).intersection(listed):
        raise unsupported(name, f"it is a {listed[0]}")
    return bool(_XL.intersection(listed))


def _require_plain_unet(name: str, config: Mapping[str, Any], xl: bool) -> None:
    if config.get("in_channels", 4) != 4:
        raise unsupported(name, f"its UNet takes {config['in_channels']} channels, not 4")
    expected = {
        "addition_embed_type": "text_time" if xl else None,
        "class_embed_type": None,
        "num_class_embeds": None,
        "encoder_hid_dim_type": None,
    }
    for key, value in expected.items():
        if config.get(key) != value:
            raise unsupported(name, f"its UNet has {key}={config.get(key)!r}")
