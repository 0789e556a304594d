"""Chooses the adapter for a name, a folder or a loaded model."""

import os
from functools import partial
from typing import Any

import torch

from unghost._utils.errors import UnghostError
from unghost.models import hub
from unghost.models.base import ImageModel
from unghost.models.diffusion.loading import is_diffusion, load_diffusion, wrap_pipeline
from unghost.models.runtime import choose_device, choose_dtype
from unghost.models.vit import open_clip_adapter, transformers_adapter
from unghost.models.vit.encoder import DualEncoder


def load_model(source: str | os.PathLike[str], **options: Any) -> ImageModel:
    """`options` are `device`, `dtype` and `allow_pickle`."""
    name = os.path.expanduser(source)
    load = load_diffusion if is_diffusion(name) else load_encoder
    model: ImageModel = load(name, **options)
    model.revision = hub.revision(model.name)  # now, since a later download moves it
    # A worker elsewhere has another working folder.
    model.reload = partial(load, os.path.abspath(name) if os.path.isdir(name) else name, **options)
    return model


def load_encoder(
    source: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    allow_pickle: bool = False,
) -> DualEncoder:
    target, precision = choose_device(device), choose_dtype(dtype or "float32")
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
    if dtype is None and target.type == "cuda":
        encoder.allow_half()
    return encoder


def wrap_model(model: Any, processor: Any) -> ImageModel:
    if hasattr(model, "components"):
        if processor is not None:
            raise UnghostError("A pipeline has its own tokenizer: leave out processor.")
        return wrap_pipeline(model)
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
