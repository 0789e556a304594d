"""CLIP and SigLIP from transformers."""

from collections.abc import Sequence
from math import isqrt
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from unghost._utils.errors import UnghostError
from unghost.models import hub
from unghost.models.checkpoints import load_checkpoint, load_tokenizer
from unghost.models.vit.encoder import DualEncoder, PixelFormat, Tokens
from unghost.models.vit.heads import AttentionPoolHead, ClassTokenHead, Head
from unghost.models.vit.layers import Block, Linear, Norm, ResidualMlp
from unghost.models.vit.tower import Stem, VisionTower

_ADVICE = {
    "siglip2": "NaFlex checkpoints are not: use a fixed-resolution one, such as "
    "google/siglip2-base-patch16-224",
    "llava": "for LLaVA-1.5's vision tower, use openai/clip-vit-large-patch14-336",
    "clip_vision_model": "this is the vision tower alone, so load the whole CLIPModel",
    "siglip_vision_model": "this is the vision tower alone, so load the whole SiglipModel",
}


def load(name: str, dtype: torch.dtype, allow_pickle: bool) -> "TransformersEncoder":
    import transformers

    config = hub.read_json(name, "config.json")
    _require_supported(name, config.get("model_type"))
    model = load_checkpoint(
        transformers.AutoModel,
        name,
        dtype,
        allow_pickle,
        remedy="save the whole model, with both towers",
    )
    tokenizer = load_tokenizer(name)
    # Read as plain JSON: some of transformers' image processors need torchvision.
    image_config = hub.read_json(name, "preprocessor_config.json", "processor_config.json")
    image_config = image_config.get("image_processor", image_config)
    return TransformersEncoder(model, tokenizer, image_config, name)


def wrap(model: Any, processor: Any) -> "TransformersEncoder":
    name = model.config.name_or_path or type(model).__name__
    _require_supported(name, model.config.model_type)
    if not (hasattr(processor, "tokenizer") and hasattr(processor, "image_processor")):
        raise UnghostError(
            f"A transformers model needs its processor, not {type(processor).__name__}: "
            "pass AutoProcessor.from_pretrained(...)."
        )
    if not hasattr(model, "text_model"):
        raise UnghostError(f"{type(model).__name__} has no text tower: load it with AutoModel.")
    return TransformersEncoder(
        model, processor.tokenizer, processor.image_processor.to_dict(), name
    )


def _require_supported(name: str, model_type: str | None) -> None:
    if model_type not in ("clip", "siglip"):
        advice = _ADVICE.get(model_type or "", "choose one of those")
        raise UnghostError(
            f"{name} is of type {model_type!r}. CLIP, SigLIP and SigLIP 2 are supported; {advice}."
        )


class TransformersEncoder(DualEncoder):
    model: Any
    takes_any_size = True
    vision_parts = ("vision_model", "visual_projection")

    def __init__(self, model: Any, tokenizer: Any, image_config: dict[str, Any], name: str) -> None:
        super().__init__(model, name, _pixel_format(name, image_config))
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UnghostError(f"{name} has no tokenizer files: save its processor beside it.")
        self._tokenizer = tokenizer
        self.revision = getattr(model.config, "_commit_hash", None)
        self._siglip = model.config.model_type == "siglip"
        self._window = model.config.text_config.max_position_embeddings

    def tower(self) -> VisionTower:
        vision = self.model.vision_model
        blocks = tuple(_block(layer) for layer in vision.encoder.layers)
        return VisionTower(self._stem(vision), blocks, self._head(vision))

    def _stem(self, vision: Any) -> Stem:
        embeddings = vision.embeddings
        positions = embeddings.position_embedding.weight
        if self._siglip:
            prefix, norm = positions[:0], None
        else:
            prefix, norm = embeddings.class_embedding + positions[:1], Norm.of(vision.pre_layrnorm)
        patches = positions[len(prefix) :]
        conv = embeddings.patch_embedding
        return Stem(
            conv.weight, conv.bias, patches.unflatten(0, (isqrt(len(patches)), -1)), prefix, norm
        )

    def _head(self, vision: Any) -> Head:
        norm = Norm.of(vision.post_layernorm)
        if not self._siglip:
            return ClassTokenHead(norm, (Linear.of(self.model.visual_projection),))
        pooler, attention = vision.head, vision.head.attention
        query, key, value = Linear(attention.in_proj_weight, attention.in_proj_bias).split(3)
        out, mlp = Linear.of(attention.out_proj), _mlp(pooler.layernorm, pooler.mlp)
        probe = pooler.probe.flatten()
        return AttentionPoolHead(norm, probe, query, key, value, out, attention.num_heads, mlp)

    def tokenize(self, text: str) -> Tokens:
        # SigLIP 2 was trained on lower case, and its tokenizer does not always see to that.
        text = text.lower() if self._siglip else text
        ids = self._tokenizer(text, verbose=False)["input_ids"]
        if len(ids) <= self._window:
            return Tokens(tuple(ids))
        kept = (*ids[: self._window - 1], ids[-1])
        return Tokens(kept, self._tokenizer.decode(kept, skip_special_tokens=True))

    def _embed_tokens(self, batch: Sequence[tuple[int, ...]]) -> Tensor:
        # SigLIP attends to its padding and pools the last position, so it needs the trained
        # length and no mask. CLIP is causal: nothing after the end token reaches the result.
        length = self._window if self._siglip else max(map(len, batch))
        padding = self._tokenizer.pad_token_id if self._siglip else 0
        padded = [[*ids, *[padding] * (length - len(ids))] for ids in batch]
        ids = torch.tensor(padded, device=self.device)
        return self.model.get_text_features(input_ids=ids, return_dict=True).pooler_output

    def _embed_pixels(self, pixels: Tensor) -> Tensor:
        features = self.model.get_image_features(
            pixel_values=pixels, interpolate_pos_encoding=True, return_dict=True
        )
        return features.pooler_output

    def _padding(self) -> str:
        return str(self._tokenizer.pad_token_id)


def _pixel_format(name: str, config: dict[str, Any]) -> PixelFormat:
    resample = Image.Resampling(int(config.get("resample", Image.Resampling.BICUBIC)))
    if not config.get("do_normalize", True):
        return PixelFormat([0.0], [1.0], resample)
    if "image_mean" not in config or "image_std" not in config:
        raise UnghostError(f"The image processor of {name} needs image_mean and image_std.")
    return PixelFormat(config["image_mean"], config["image_std"], resample)


def _block(layer: Any) -> Block:
    attention = layer.self_attn
    return Block(
        Norm.of(layer.layer_norm1),
        Linear.of(attention.q_proj),
        Linear.of(attention.k_proj),
        Linear.of(attention.v_proj),
        Linear.of(attention.out_proj),
        attention.num_heads,
        _mlp(layer.layer_norm2, layer.mlp),
    )


def _mlp(norm: nn.Module, mlp: Any) -> ResidualMlp:
    return ResidualMlp(Norm.of(norm), Linear.of(mlp.fc1), mlp.activation_fn, Linear.of(mlp.fc2))
