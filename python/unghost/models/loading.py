"""Chooses the adapter for a name, a folder or a loaded model."""

import os
from typing import Any

import torch

from unghost._errors import UnghostError
from unghost.models import hub, open_clip_adapter, transformers_adapter
from unghost.models.encoder import DualEncoder

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def load_encoder(
    source: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = "float32",
    allow_pickle: bool = False,
) -> DualEncoder:
    target, precision = choose_device(device), choose_dtype(dtype)
    name = os.path.expanduser(source)
    encoder: DualEncoder
    if name.startswith("open_clip:"):
        encoder = open_clip_adapter.load_tagged(name.partition(":")[2], precision, allow_pickle)
    elif name.startswith(("hf-hub:", "local-dir:")):
        encoder = open_clip_adapter.load(name.partition(":")[2], precision, allow_pickle)
    elif _is_open_clip(name):
        encoder = open_clip_adapter.load(name, precision, allow_pickle)
    else:
        encoder = transformers_adapter.load(name, precision, allow_pickle)
    encoder.model.to(target)
    encoder.verify(stock=True)
    return encoder


def wrap_model(model: Any, processor: Any) -> DualEncoder:
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    encoder: DualEncoder
    if hasattr(model, "visual") and hasattr(model, "encode_text"):
        encoder = open_clip_adapter.wrap(model, processor)
    elif hasattr(getattr(model, "config", None), "model_type"):
        encoder = transformers_adapter.wrap(model, processor)
    else:
        raise UnghostError(
            f"from_model takes a transformers or open_clip model, not {type(model).__name__}; "
            "for a name or a folder, use from_pretrained."
        )
    encoder.verify()
    return encoder


def _is_open_clip(name: str) -> bool:
    try:
        path = hub.find(name, "config.json")
    except UnghostError:
        # Offline, only the cache can tell; if it cannot, the first failure is the one to report.
        if hub.is_cached(name, open_clip_adapter.CONFIG_FILE):
            return True
        raise
    if path is not None and "model_type" in hub.read_json(str(path.parent), path.name):
        return False
    return hub.find(name, open_clip_adapter.CONFIG_FILE) is not None


def choose_device(device: str | torch.device | None) -> torch.device:
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    usable = [kind for kind, present in available.items() if present]
    try:
        chosen = torch.device(usable[0] if device is None else device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in usable:
        raise UnghostError(f"Device {device!r} is not available here: use {' or '.join(usable)}.")
    if chosen.type == "cuda" and (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise UnghostError(f"There is no {chosen}: use cuda:0 to cuda:{count - 1}.")
    return chosen


def choose_dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise UnghostError(f"Unknown dtype {name!r}: use {', '.join(_DTYPES)}.")
    return _DTYPES[name]
