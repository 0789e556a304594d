"""Any dual encoder of transformers, and the descriptions of CLIP and SigLIP."""

from collections.abc import Sequence
from inspect import signature
from itertools import groupby
from math import isqrt
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from unghost._utils.errors import UnghostError
from unghost.models import hub
from unghost.models.base import UnreadableError
from unghost.models.checkpoints import load_checkpoint, load_tokenizer, quiet_transformers
from unghost.models.vision import PixelFormat
from unghost.models.vit.encoder import DualEncoder, Tokens
from unghost.models.vit.heads import AttentionPoolHead, ClassTokenHead, Head
from unghost.models.vit.layers import Block, Linear, Norm, ResidualMlp
from unghost.models.vit.tower import Stem, VisionTower

_DESCRIBED = ("clip", "siglip")
_BLIP_RETRIEVAL = "BlipForImageTextRetrieval"
_ADVICE = {
    "llava": "for LLaVA-1.5's vision tower, use openai/clip-vit-large-patch14-336",
    "clip_vision_model": "this is the vision tower alone, so load the whole CLIPModel",
    "siglip_vision_model": "this is the vision tower alone, so load the whole SiglipModel",
}


def load(
    name: str, dtype: torch.dtype, allow_pickle: bool, processor: str | None = None
) -> "TransformersEncoder":
    """`processor` is where that is, if not with the model."""
    import transformers

    config = hub.read_json(name, "config.json")
    architectures = config.get("architectures") or ()
    _require_supported(name, config.get("model_type"), architectures)
    is_retrieval = _BLIP_RETRIEVAL in architectures
    model = load_checkpoint(
        getattr(transformers, _BLIP_RETRIEVAL if is_retrieval else "AutoModel"),
        name,
        dtype,
        allow_pickle,
        remedy="save the whole model, with both towers",
    )
    tokenizer = load_tokenizer(processor := processor or name)
    if config["model_type"] not in _DESCRIBED:
        with hub.explained(processor, "the image processor of "), quiet_transformers():
            images = transformers.AutoImageProcessor.from_pretrained(
                processor, trust_remote_code=False
            )
        return (BlipEncoder if is_retrieval else OtherEncoder)(model, tokenizer, images, name)
    return TransformersEncoder(model, tokenizer, image_config_of(processor), name)


def image_config_of(name: str) -> dict[str, Any]:
    """Read as plain JSON: some of transformers' image processors need torchvision."""
    config = hub.read_json(name, "preprocessor_config.json", "processor_config.json")
    return config.get("image_processor", config)


def wrap(model: Any, processor: Any) -> "TransformersEncoder":
    name = model.config.name_or_path or type(model).__name__
    _require_supported(name, model.config.model_type, [type(model).__name__])
    if not (hasattr(processor, "tokenizer") and hasattr(processor, "image_processor")):
        raise UnghostError(
            f"A transformers model needs its processor, not {type(processor).__name__}: "
            "pass AutoProcessor.from_pretrained(...)."
        )
    if model.config.model_type == "blip" and hasattr(model, "text_proj"):
        return BlipEncoder(model, processor.tokenizer, processor.image_processor, name)
    if not hasattr(model, "text_model"):
        # AutoModel would fill a tower that the checkpoint lacks with random weights.
        raise UnghostError(
            f"{type(model).__name__} has no text tower of its own: give its name or folder to "
            "from_pretrained, which takes both towers if the checkpoint has them."
        )
    if model.config.model_type not in _DESCRIBED:
        return OtherEncoder(model, processor.tokenizer, processor.image_processor, name)
    return TransformersEncoder(
        model, processor.tokenizer, processor.image_processor.to_dict(), name
    )


def _require_supported(name: str, model_type: str | None, classes: Sequence[str]) -> None:
    if model_type in _DESCRIBED:
        return
    if any(each.endswith("ForImageClassification") for each in classes):
        raise UnghostError(
            f"{name} is a classifier of type {model_type!r}, which does not embed images and texts "
            "in one space: use a CLIPForImageClassification or a SiglipForImageClassification."
        )
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    kind = getattr(transformers, str(MODEL_MAPPING_NAMES.get(model_type or "")), None)
    if not (hasattr(kind, "get_image_features") and hasattr(kind, "get_text_features")):
        advice = _ADVICE.get(model_type or "", "choose one that does, such as CLIP or SigLIP")
        raise UnghostError(
            f"{name} is of type {model_type!r}, which does not embed images and texts in one "
            f"space: {advice}."
        )


class TransformersEncoder(DualEncoder):
    model: Any
    takes_any_size = True
    vision_parts = ("vision_model", "visual_projection")

    def __init__(self, model: Any, tokenizer: Any, image_config: dict[str, Any], name: str) -> None:
        super().__init__(model, name, pixel_format(name, image_config))
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UnghostError(f"{name} has no tokenizer files: save its processor beside it.")
        self._tokenizer = tokenizer
        self.revision = getattr(model.config, "_commit_hash", None)
        self._siglip = model.config.model_type in ("siglip", "siglip2")
        self._pads_left = model.config.model_type == "siglip2" and tokenizer.padding_side == "left"
        self._window: int = model.config.text_config.max_position_embeddings

    def tower(self) -> VisionTower:
        vision = self.model.vision_model
        return describe_tower(vision, self._siglip, self._head(vision))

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
        pads = (((padding,) * (length - len(ids)), tuple(ids)) for ids in batch)
        padded = [pad + ids if self._pads_left else ids + pad for pad, ids in pads]
        ids = torch.tensor(padded, device=self.device)
        return self.model.get_text_features(input_ids=ids, return_dict=True).pooler_output

    def _embed_pixels(self, pixels: Tensor) -> Tensor:
        features = self.model.get_image_features(
            pixel_values=pixels, interpolate_pos_encoding=True, return_dict=True
        )
        return features.pooler_output

    def _padding(self) -> str:
        return str(self._tokenizer.pad_token_id) + " on the left" * self._pads_left

    def _trained_size(self) -> tuple[int, int]:
        side = self.model.config.vision_config.image_size
        return side, side


class OtherEncoder(TransformersEncoder):
    """Any other model with `get_image_features` and `get_text_features`."""

    def __init__(self, model: Any, tokenizer: Any, images: Any, name: str) -> None:
        if not (hasattr(model, "vision_model") and hasattr(model.config, "text_config")):
            raise UnghostError(f"{name} has no vision_model and text_config: choose another model.")
        image_pass = getattr(model, "get_image_features", model.vision_model.forward)
        self._takes = set(signature(image_pass).parameters)
        self._is_naflex = "spatial_shapes" in self._takes
        if self._is_naflex:
            side = isqrt(images.max_num_patches) * images.patch_size
            form, self._size = images.to_dict(), (side, side)
        else:
            form, self._size = _measured(images, name)
        super().__init__(model, tokenizer, form, name)
        # RoBERTa's positions begin after its padding token's.
        text = getattr(model, "text_model", None)
        is_roberta = "roberta" in type(text).__name__.lower() or hasattr(text, "roberta")
        self._window = min(self._window - 2 * is_roberta, tokenizer.model_max_length)

    def tower(self) -> VisionTower:
        raise UnreadableError("it is neither CLIP nor SigLIP")

    def _embed_tokens(self, batch: Sequence[tuple[int, ...]]) -> Tensor:
        if self._siglip:
            return super()._embed_tokens(batch)
        # Texts of one length go together, since what padding does depends on the model.
        order, parts = sorted(range(len(batch)), key=lambda i: len(batch[i])), []
        for _, alike in groupby((batch[i] for i in order), len):
            ids = torch.tensor(list(alike), device=self.device)
            parts.append(self._text_features(input_ids=ids, attention_mask=torch.ones_like(ids)))
        return torch.cat(parts)[torch.tensor(order).argsort()]

    def _embed_pixels(self, pixels: Tensor) -> Tensor:
        more: dict[str, Any] = {}
        if self._is_naflex:  # all views of a job have one grid, so none is padded
            side = self.model.config.vision_config.patch_size
            patches = pixels.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
            grids = torch.tensor([patches.shape[1:3]] * len(pixels), device=pixels.device)
            pixels = patches.flatten(3).flatten(1, 2)
            mask = torch.ones(pixels.shape[:2], dtype=torch.int32, device=pixels.device)
            more = {"spatial_shapes": grids, "pixel_attention_mask": mask}
        elif "interpolate_pos_encoding" in self._takes and pixels.shape[2:] != self._size:
            more = {"interpolate_pos_encoding": True}
        return self._image_features(pixel_values=pixels, **more)

    def _text_features(self, **given: Any) -> Tensor:
        return _pooled(self.model.get_text_features(**given))

    def _image_features(self, **given: Any) -> Tensor:
        return _pooled(self.model.get_image_features(**given))

    def _trained_size(self) -> tuple[int, int]:
        return self._size


class BlipEncoder(OtherEncoder):
    """BLIP for retrieval, whose forward pass gives only the cosine of its two embeddings."""

    vision_parts = ("vision_model", "vision_proj")

    def _text_features(self, **given: Any) -> Tensor:
        return self.model.text_proj(self.model.text_encoder(**given)[0][:, 0])

    def _image_features(self, **given: Any) -> Tensor:
        return self.model.vision_proj(self.model.vision_model(**given)[0][:, 0])


def _pooled(features: Any) -> Tensor:
    return features if isinstance(features, Tensor) else features.pooler_output


def _measured(images: Any, name: str) -> tuple[dict[str, Any], tuple[int, int]]:
    """What an image processor makes of black and of white, whatever its options are called."""
    flat = [Image.new("RGB", (256, 256), colour) for colour in ("black", "white")]
    pixels = images(images=flat, return_tensors="pt")["pixel_values"].double()
    if pixels.ndim != 4:
        raise UnghostError(f"{name} does not take an image whole: choose another model.")
    height, width = pixels.shape[2:]
    black, white = pixels[:, :, height // 2, width // 2]
    # Rounded, so that the model's fingerprint is the same on any machine.
    spread = 1 / (white - black)
    mean, std = (part.round(decimals=5).tolist() for part in (-black * spread, spread))
    resample = getattr(images, "resample", Image.Resampling.BICUBIC)
    return {"image_mean": mean, "image_std": std, "resample": resample}, (height, width)


def pixel_format(name: str, config: dict[str, Any]) -> PixelFormat:
    resample = Image.Resampling(int(config.get("resample", Image.Resampling.BICUBIC)))
    if not config.get("do_normalize", True):
        return PixelFormat([0.0], [1.0], resample)
    if "image_mean" not in config or "image_std" not in config:
        raise UnghostError(f"The image processor of {name} needs image_mean and image_std.")
    return PixelFormat(config["image_mean"], config["image_std"], resample)


def describe_tower(vision: Any, siglip: bool, head: Head) -> VisionTower:
    return VisionTower(_stem(vision, siglip), tuple(map(_block, vision.encoder.layers)), head)


def _stem(vision: Any, siglip: bool) -> Stem:
    embeddings = vision.embeddings
    positions = embeddings.position_embedding.weight
    if siglip:
        prefix, norm = positions[:0], None
    else:
        prefix, norm = embeddings.class_embedding + positions[:1], Norm.of(vision.pre_layrnorm)
    patches = positions[len(prefix) :]
    conv = embeddings.patch_embedding
    return Stem(
        conv.weight, conv.bias, patches.unflatten(0, (isqrt(len(patches)), -1)), prefix, norm
    )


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
