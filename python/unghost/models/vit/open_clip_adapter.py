"""Any model of open_clip, and the descriptions of its plain ViTs."""

import difflib
import json
from collections.abc import Sequence
from math import isqrt
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from unghost._utils.errors import UnghostError, import_extra
from unghost.models import hub
from unghost.models.base import UnreadableError
from unghost.models.vision import PixelFormat
from unghost.models.vit.encoder import DualEncoder, Tokens
from unghost.models.vit.heads import AttentionPoolHead, ClassTokenHead, Head
from unghost.models.vit.layers import Block, Linear, Norm, ResidualMlp
from unghost.models.vit.tower import Stem, VisionTower

CONFIG_FILE = "open_clip_config.json"
_SAFE_WEIGHTS = "open_clip_model.safetensors"
_PRECISION = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def load_tagged(name: str, dtype: torch.dtype, allow_pickle: bool) -> "OpenClipEncoder":
    """`name` is ARCHITECTURE/TAG, as `open_clip.list_pretrained()` gives them."""
    open_clip = import_extra("open_clip", "open-clip")
    architecture, _, tag = name.partition("/")
    config = open_clip.get_pretrained_cfg(architecture, tag)
    if not config:
        known = [f"{a}/{t}" for a, t in open_clip.list_pretrained()]
        near = difflib.get_close_matches(name, known, 1) or ["ViT-B-16/laion2b_s34b_b88k"]
        raise UnghostError(f"open_clip has no weights {name!r}: try open_clip:{near[0]}.")
    if not allow_pickle:
        repository, _, file = config.get("hf_hub", "").rpartition("/")
        safe_file = str(Path(file).with_suffix(".safetensors")) if file else _SAFE_WEIGHTS
        if not repository or hub.find(repository, safe_file) is None:
            raise hub.pickle_refused(name)
    # open_clip only warns when a tag was trained with the other GELU.
    options = {"pretrained": tag, "force_quick_gelu": config.get("quick_gelu", False)}
    text = (open_clip.get_model_config(architecture) or {}).get("text_cfg", {})
    return _create(architecture, f"open_clip:{name}", dtype, options, text)


def load(name: str, dtype: torch.dtype, allow_pickle: bool) -> "OpenClipEncoder":
    """`name` is a folder or a hub repository that holds an open_clip configuration."""
    config = hub.read_json(name, CONFIG_FILE)
    if '"trust_remote_code": true' in json.dumps(config):
        raise UnghostError(f"{name} runs remote code: load it yourself, and use from_model.")
    folder = Path(name)
    # open_clip prefers a pickle with a familiar name to safetensors with any other.
    may_hold_pickle = not folder.is_dir() or any(folder.glob("*.bin")) or any(folder.glob("*.pth"))
    if may_hold_pickle and not allow_pickle and hub.find(name, _SAFE_WEIGHTS) is None:
        raise hub.pickle_refused(name)
    if folder.is_dir():  # which holds the tokenizer too
        return _create(f"local-dir:{name}", name, dtype, {}, {})
    text = config.get("model_cfg", {}).get("text_cfg", {})
    return _create(f"hf-hub:{name}", name, dtype, {}, text)


def _create(
    source: str, name: str, dtype: torch.dtype, options: dict[str, Any], text: dict[str, Any]
) -> "OpenClipEncoder":
    open_clip = import_extra("open_clip", "open-clip")
    with hub.explained(name):
        model = open_clip.create_model(
            source, precision=_PRECISION[dtype], require_pretrained=True, **options
        )
        tokenizer = open_clip.get_tokenizer(source, **_tokenizer_options(text))
    return OpenClipEncoder(model.eval(), tokenizer, name)


def _tokenizer_options(text: dict[str, Any]) -> dict[str, Any]:
    """transformers looks for a config.json, and takes a mirror's 404 for a lost connection."""
    repository = text.get("hf_tokenizer_name")
    if not repository or hub.find_optional(repository, "config.json"):
        return {}
    import transformers

    return {"config": transformers.PreTrainedConfig()}


def wrap(model: Any, tokenizer: Any) -> "OpenClipEncoder":
    kinds = (*type(model).__mro__, *type(model.visual).__mro__)
    if not any(kind.__module__.startswith("open_clip") for kind in kinds):
        raise UnghostError(
            f"This {type(model).__name__} is from neither open_clip nor OpenAI's clip, so its "
            "preprocessing is unknown: load its weights with one of those."
        )
    if not hasattr(tokenizer, "context_length"):
        raise UnghostError(
            f"An open_clip model needs its tokenizer, not {type(tokenizer).__name__}: "
            "pass open_clip.get_tokenizer(...)."
        )
    return OpenClipEncoder(model, tokenizer, f"open_clip {type(model).__name__}")


class OpenClipEncoder(DualEncoder):
    model: Any
    vision_parts = ("visual",)

    def __init__(self, model: Any, tokenizer: Any, name: str) -> None:
        open_clip = import_extra("open_clip", "open-clip")
        config = getattr(model.visual, "preprocess_cfg", {})
        bilinear = config.get("interpolation") == "bilinear"
        pixel_format = PixelFormat(
            config.get("mean", open_clip.OPENAI_DATASET_MEAN),
            config.get("std", open_clip.OPENAI_DATASET_STD),
            Image.Resampling.BILINEAR if bilinear else Image.Resampling.BICUBIC,
        )
        super().__init__(model, name, pixel_format)
        self._tokenizer = tokenizer

    def tower(self) -> VisionTower:
        return read_tower(self.model.visual)

    def tokenize(self, text: str) -> Tokens:
        window = getattr(self.model, "context_length", None) or self._tokenizer.context_length
        ids = self._tokenizer([text], context_length=window)[0].tolist()
        longer = self._tokenizer([text], context_length=window + 1)[0].tolist()
        if longer[:window] == ids:
            return Tokens(tuple(ids))
        decoder = getattr(self._tokenizer, "tokenizer", self._tokenizer)
        body = [token for token in ids if token not in decoder.all_special_ids]
        return Tokens(tuple(ids), decoder.decode(body).strip())

    def _embed_tokens(self, batch: Sequence[tuple[int, ...]]) -> Tensor:
        return self.model.encode_text(torch.tensor(batch, device=self.device))

    def _embed_pixels(self, pixels: Tensor) -> Tensor:
        return self.model.encode_image(pixels)

    def _trained_size(self) -> tuple[int, int]:
        size = self.model.visual.image_size
        return (size, size) if isinstance(size, int) else tuple(size)


def read_tower(visual: Any) -> VisionTower:
    trunk = getattr(visual, "trunk", visual)
    if type(trunk).__name__ != "VisionTransformer":
        raise UnreadableError(f"it is a {type(trunk).__name__}")
    return _native_tower(visual) if trunk is visual else _timm_tower(trunk, visual.head)


def _native_tower(visual: Any) -> VisionTower:
    """Or that of OpenAI's clip, which has none of the options."""
    if getattr(visual, "attn_pool", None) or getattr(visual, "pool_type", "tok") != "tok":
        raise UnreadableError("it is not pooled by its class token")
    positions = visual.positional_embedding
    stem = Stem(
        visual.conv1.weight,
        visual.conv1.bias,
        positions[1:].unflatten(0, getattr(visual, "grid_size", (isqrt(len(positions) - 1), -1))),
        visual.class_embedding + positions[:1],
        _optional_norm(visual.ln_pre),
    )
    blocks = tuple(_native_block(block) for block in visual.transformer.resblocks)
    projections = () if visual.proj is None else (Linear(visual.proj.T),)
    return VisionTower(stem, blocks, ClassTokenHead(Norm.of(visual.ln_post), projections))


def _native_block(block: Any) -> Block:
    attention, mlp = block.attn, block.mlp
    query, key, value = Linear(attention.in_proj_weight, attention.in_proj_bias).split(3)
    out = Linear.of(attention.out_proj, _gain(getattr(block, "ls_1", None)))
    down = Linear.of(mlp.c_proj, _gain(getattr(block, "ls_2", None)))
    residual_mlp = ResidualMlp(Norm.of(block.ln_2), Linear.of(mlp.c_fc), mlp.gelu, down)
    return Block(Norm.of(block.ln_1), query, key, value, out, attention.num_heads, residual_mlp)


def _timm_tower(trunk: Any, outer_head: nn.Sequential) -> VisionTower:
    blocks = tuple(_timm_block(block) for block in trunk.blocks)
    return VisionTower(_timm_stem(trunk), blocks, _timm_head(trunk, outer_head))


def _timm_stem(trunk: Any) -> Stem:
    if trunk.pos_embed is None:
        raise UnreadableError("it has no table of positions")
    positions = trunk.pos_embed[0]
    extra = [token[0] for token in (trunk.cls_token, trunk.reg_token) if token is not None]
    prefix = torch.cat([positions[:0], *extra])
    if not trunk.no_embed_class:
        prefix, positions = prefix + positions[: len(prefix)], positions[len(prefix) :]
    conv, grid = trunk.patch_embed.proj, trunk.patch_embed.grid_size
    norm = _optional_norm(trunk.norm_pre)
    return Stem(conv.weight, conv.bias, positions.unflatten(0, grid), prefix, norm)


def _timm_block(block: Any) -> Block:
    attention = block.attn
    query, key, value = Linear.of(attention.qkv).split(3)
    out = Linear.of(attention.proj, _gain(block.ls1))
    mlp = _timm_mlp(block.norm2, block.mlp, _gain(block.ls2))
    return Block(Norm.of(block.norm1), query, key, value, out, attention.num_heads, mlp)


def _timm_mlp(norm: nn.Module, mlp: Any, gain: Tensor | None = None) -> ResidualMlp:
    return ResidualMlp(Norm.of(norm), Linear.of(mlp.fc1), mlp.act, Linear.of(mlp.fc2, gain))


def _timm_head(trunk: Any, outer_head: nn.Sequential) -> Head:
    if trunk.global_pool not in ("token", "map"):
        raise UnreadableError(f"it is pooled by {trunk.global_pool!r}")
    layers = [m for m in (trunk.head, *outer_head) if not isinstance(m, nn.Identity | nn.Dropout)]
    projections = tuple(Linear.of(layer) for layer in layers)
    if trunk.global_pool == "token":
        return ClassTokenHead(Norm.of(trunk.norm), projections)
    pooler = trunk.attn_pool
    key, value = Linear.of(pooler.kv).split(2)
    reads_prefix = getattr(trunk, "pool_include_prefix", True)
    return AttentionPoolHead(
        Norm.of(trunk.norm),
        pooler.latent.flatten(),
        Linear.of(pooler.q),
        key,
        value,
        Linear.of(pooler.proj),
        pooler.num_heads,
        _timm_mlp(pooler.norm, pooler.mlp),
        projections,
        0 if reads_prefix else trunk.num_prefix_tokens,
    )


def _optional_norm(module: nn.Module) -> Norm | None:
    return None if isinstance(module, nn.Identity) else Norm.of(module)


def _gain(layer_scale: Any) -> Tensor | None:
    return None if isinstance(layer_scale, nn.Identity | None) else layer_scale.gamma
