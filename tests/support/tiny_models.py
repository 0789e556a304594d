"""Small randomly initialised instances of the libraries' real classes."""

import io
import json
import string
from functools import cache

import numpy as np
import open_clip
import sentencepiece
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from unghost.attribution import methods
from unghost.dictionary import default_vocabulary

METHODS = {
    name: method for name, method in methods.METHODS.items() if name != "daam" and not method.fitted
}
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
VISION = {**TOWER, "num_hidden_layers": 4, "image_size": 32, "patch_size": 8}
TEXT = {**TOWER, "num_hidden_layers": 1, "max_position_embeddings": 40}

OPEN_CLIP_TEXT = {"context_length": 24, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1}
OPEN_CLIP_VISION = {"image_size": 32, "layers": 4, "width": 32, "head_width": 8, "patch_size": 8}


def photo(seed=0, width=48, height=36):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def scramble(model):
    """Libraries start biases at 0 and norms at 1, which would hide a dropped term."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.ndim >= 2:
                weight.copy_(noise * weight[0].numel() ** -0.5)
            else:
                weight.copy_(0.2 * noise + name.endswith(("weight", "gamma")))
    return model.eval()


def transformers_clip(**vision):
    letters = string.ascii_lowercase + string.digits + string.punctuation
    pieces = [*letters, *(c + "</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(vocab={p: i for i, p in enumerate(pieces)}, merges=[])
    ends = {"bos_token_id": len(pieces) - 2, "eos_token_id": len(pieces) - 1}
    config = transformers.CLIPConfig(
        text_config={**TEXT, **ends, "vocab_size": len(pieces)},
        vision_config={**VISION, **vision},
        projection_dim=24,
    )
    side = config.vision_config.image_size
    images = transformers.CLIPImageProcessor(size={"shortest_edge": side}, crop_size=side)
    return scramble(transformers.CLIPModel(config)), transformers.CLIPProcessor(images, tokenizer)


@cache
def _sentencepiece_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(f"a photo of a {word}" for word in default_vocabulary()),
        model_writer=model,
        vocab_size=300,
        minloglevel=2,
    )
    return model.getvalue()


def transformers_siglip(folder, **vision):
    (folder / "spiece.model").write_bytes(_sentencepiece_model())
    tokenizer = transformers.SiglipTokenizer(str(folder / "spiece.model"))
    ends = {"bos_token_id": 1, "eos_token_id": 2}
    config = transformers.SiglipConfig(
        text_config={**TEXT, **ends, "vocab_size": 300}, vision_config={**VISION, **vision}
    )
    side = config.vision_config.image_size
    images = transformers.SiglipImageProcessor(size={"height": side, "width": side})
    model = scramble(transformers.SiglipModel(config))
    return model, transformers.SiglipProcessor(images, tokenizer)


def open_clip_config(**vision):
    return {"embed_dim": 32, "vision_cfg": OPEN_CLIP_VISION | vision, "text_cfg": OPEN_CLIP_TEXT}


def timm_config(pool="map", projection="none", **trunk):
    small = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 4, "num_heads": 4}
    vision = {
        "image_size": 32,
        "timm_model_name": "vit_base_patch16_siglip_224",
        "timm_pool": pool,
        "timm_proj": projection,
        "timm_model_kwargs": small | trunk,
    }
    text = OPEN_CLIP_TEXT | {"no_causal_mask": True, "pool_type": "last", "proj_bias": True}
    return {"embed_dim": 32, "vision_cfg": vision, "text_cfg": text, "custom_text": True}


def open_clip_model(config):
    config = dict(config)
    kind = open_clip.CustomTextCLIP if config.pop("custom_text", False) else open_clip.CLIP
    return scramble(kind(**config)), _open_clip_tokenizer()


@cache
def _open_clip_tokenizer():
    return open_clip.SimpleTokenizer(context_length=OPEN_CLIP_TEXT["context_length"])


def save_open_clip(config, folder):
    model, tokenizer = open_clip_model(config)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    return model, tokenizer


BUILDERS = {
    "transformers-clip": lambda folder: transformers_clip(),
    "transformers-siglip": transformers_siglip,
    "open_clip-clip": lambda folder: open_clip_model(open_clip_config(ls_init_value=0.5)),
    "open_clip-siglip": lambda folder: open_clip_model(timm_config()),
    "open_clip-siglip-registers": lambda folder: open_clip_model(timm_config(reg_tokens=3)),
    "open_clip-timm-clip-registers": lambda folder: open_clip_model(
        timm_config("token", "linear", class_token=True, reg_tokens=2, pre_norm=True, init_values=1)
    ),
}


def pixels(explainer, image, size):
    """What the library's model is given for an image: [3, height, width]."""
    form = explainer.adapter.pixel_format
    resized = np.asarray(image.resize(size[::-1], form.resample)) / 255
    return torch.tensor((resized - form.mean) / form.std).float().permute(2, 0, 1)
