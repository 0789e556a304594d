"""peft's adapters: those on a loaded model, and a folder that holds one."""

import os
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from unghost._utils.errors import UnghostError, import_extra
from unghost.models import hub
from unghost.models.checkpoints import require_whole

CONFIG_FILE = "adapter_config.json"
_SAFE_WEIGHTS, _PICKLED_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"


def is_adapter(module: nn.Module) -> bool:
    """A layer that peft put in another's place."""
    is_pefts = type(module).__module__.startswith("peft.")
    return is_pefts and bool({"base_layer", "original_module"} & module._modules.keys())


def is_plain_lora(module: Any) -> bool:
    """One that only adds to a linear layer's weight, unlike DoRA or one with a bias."""
    kind = type(module)
    return (
        (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear")
        and not module.lora_variant
        and not any(module.lora_bias.values())
    )


def lora_update(layer: Any) -> Tensor:
    """What the layer's forward pass would add to its base weight, as that is now."""
    if layer.disable_adapters:
        names, sign = layer.merged_adapters, -1
    else:
        names, sign = () if layer.merged else layer.active_adapters, 1
    weight = layer.base_layer.weight
    update = torch.zeros_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))
    for name in names:
        if name in layer.lora_A:
            up, down = (
                part[name].weight.detach().to(update) for part in (layer.lora_B, layer.lora_A)
            )
            update.addmm_(up, down, alpha=sign * layer.scaling[name])
    return update


def base_model(name: str) -> str:
    config = hub.read_json(name, CONFIG_FILE)
    base = config.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise UnghostError(
            f"{name} holds a peft adapter that does not name its base model: set "
            f"base_model_name_or_path in its {CONFIG_FILE}."
        )
    kind = (config.get("auto_mapping") or {}).get("base_model_class", "")
    if kind.endswith("ForImageClassification"):
        raise UnghostError(
            f"{name} is an adapter for a {kind}, and does not name its classes: load it yourself "
            "and use from_model, or save it whole after merge_and_unload()."
        )
    if config.get("revision") not in (None, "main"):
        raise UnghostError(
            f"{name} is for revision {config['revision']} of {base}: load both yourself, and use "
            "from_model."
        )
    return os.path.expanduser(base)


def merged(model: nn.Module, name: str, allow_pickle: bool) -> nn.Module:
    """The model, which must be our own, with the adapter `name` in its weights."""
    peft = import_extra("peft", "peft")
    weights = hub.find_optional(name, _SAFE_WEIGHTS)
    if weights is None and allow_pickle:
        weights = hub.find(name, _PICKLED_WEIGHTS)
    if weights is None:
        raise hub.pickle_refused(name)
    folder = str(weights.parent)
    with hub.explained(name), torch.inference_mode(False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Found missing adapter keys")  # an error, below
        tuned = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
        saved = peft.load_peft_weights(folder, device="cpu").keys()
        needed = peft.get_peft_model_state_dict(tuned, save_embedding_layers=False).keys()
        require_whole(f"The adapter {name}", needed - saved, "save it again")
        if unused := [key for key in saved - needed if ".base_layer." not in key]:
            raise UnghostError(
                f"The adapter {name} has weights for {min(unused)}, which its base model lacks: "
                f"check base_model_name_or_path in its {CONFIG_FILE}."
            )
        return tuned.merge_and_unload().eval()
