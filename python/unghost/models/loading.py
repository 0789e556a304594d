"""Chooses the adapter for a name, a folder or a loaded model."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from unghost._utils.errors import UnghostError
from unghost.models import adapters, hub, sentence
from unghost.models.base import ImageModel
from unghost.models.diffusion.loading import is_diffusion, load_diffusion, wrap_pipeline
from unghost.models.runtime import choose_device, choose_dtype
from unghost.models.vit import classifier, open_clip_adapter, openai_adapter, transformers_adapter
from unghost.models.vit.encoder import DualEncoder


def load_model(source: str | os.PathLike[str], **options: Any) -> ImageModel:
    """`options` are `device`, `dtype` and `allow_pickle`."""
    name = os.path.expanduser(source)
    load: Callable[..., ImageModel] = load_diffusion if is_diffusion(name) else load_encoder
    if load is load_encoder and _is_classifier(name):
        load = classifier.load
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
    encoder = _read(os.path.expanduser(source), precision, allow_pickle)
    encoder.model.to(target)
    encoder.verify(stock=True)
    if dtype is None and target.type == "cuda":
        encoder.allow_half()
    return encoder


def _read(name: str, dtype: torch.dtype, allow_pickle: bool, processor: str = "") -> DualEncoder:
    """`processor` is set for an adapter's base model, and says where that is."""
    if name.startswith("open_clip:"):
        return open_clip_adapter.load_tagged(name.partition(":")[2], dtype, allow_pickle)
    if name.startswith(("hf-hub:", "local-dir:")):
        return open_clip_adapter.load(name.partition(":")[2], dtype, allow_pickle)
    layout = _layout(name)
    if layout == open_clip_adapter.CONFIG_FILE:
        return open_clip_adapter.load(name, dtype, allow_pickle)
    if layout == adapters.CONFIG_FILE and not processor:
        base = adapters.base_model(name)
        has_processor = hub.find_optional(name, "tokenizer_config.json") and any(
            hub.find_optional(name, f"{kind}processor_config.json") for kind in ("pre", "")
        )
        encoder = _read(base, dtype, allow_pickle, name if has_processor else base)
        encoder.model = adapters.merged(encoder.model, name, allow_pickle)
    elif layout == sentence.MODULES_FILE:
        encoder = transformers_adapter.load(
            sentence.folder(name, allow_pickle), dtype, allow_pickle
        )
    else:
        return transformers_adapter.load(name, dtype, allow_pickle, processor)
    encoder.name = name
    return encoder


def wrap_model(model: Any, processor: Any) -> ImageModel:
    if hasattr(model, "components"):
        if processor is not None:
            raise UnghostError("A pipeline has its own tokenizer: leave out processor.")
        return wrap_pipeline(model)
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if classifier.is_model(model):
        return classifier.wrap(model, processor)
    encoder: DualEncoder
    if sentence.is_model(model):
        model, processor = sentence.unwrap(model)
    if hasattr(model, "visual") and hasattr(model, "encode_text"):
        library = openai_adapter if hasattr(model.visual, "input_resolution") else open_clip_adapter
        encoder = library.wrap(model, processor)
    elif hasattr(getattr(model, "config", None), "model_type"):
        encoder = transformers_adapter.wrap(model, processor)
    else:
        raise UnghostError(
            "from_model takes a model of transformers, open_clip, clip or sentence-transformers, "
            f"not {type(model).__name__}; for a name or a folder, use from_pretrained."
        )
    encoder.verify()
    return encoder


def _is_classifier(name: str) -> bool:
    is_tagged = name.startswith(hub.OPEN_CLIP_PREFIXES)
    return not is_tagged and _layout(name) == "config.json" and classifier.is_saved(name)


def _layout(name: str) -> str:
    """The file that says what the model is."""
    others = open_clip_adapter.CONFIG_FILE, sentence.MODULES_FILE, adapters.CONFIG_FILE
    try:
        path = hub.find(name, "config.json")
    except UnghostError:
        # Offline, only the cache can tell; if it cannot, the first failure is the one to report.
        if cached := [file for file in others if hub.is_cached(name, file)]:
            return cached[0]
        raise
    if path is not None and "model_type" in hub.read_json(str(path.parent), path.name):
        # Further modules of sentence-transformers may follow a model that is at the root.
        return (
            sentence.MODULES_FILE if hub.find_optional(name, sentence.MODULES_FILE) else path.name
        )
    return next((file for file in others if hub.find(name, file)), "config.json")
