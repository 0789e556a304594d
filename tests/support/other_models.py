"""Small random instances of the real classes of models that unghost has no description of."""

import importlib
import string
import sys
from functools import cache
from types import SimpleNamespace

import numpy as np
import open_clip
import packaging.version
import torch
import transformers

from support import tiny_models
from support.tiny_models import TEXT, TOWER, VISION

_TEXT = tiny_models.OPEN_CLIP_TEXT
_BRANCHES = ("gamma", "bn3.weight", "attn.proj.weight", "mlp.fc2.weight", "mlp.fc2.bias")


def _settled(model):
    """With statistics of its own in each BatchNorm, and with residual branches that are small, as
    in a trained model. Otherwise a cell of a random one would answer to the whole image."""
    tiny_models.scramble(model)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            if ".running_" in name:
                buffer.add_(0.2 * torch.rand(buffer.shape, generator=generator))
        for name, weight in model.named_parameters():
            if name.endswith(_BRANCHES) and name != "visual.bn3.weight":  # which is the stem's
                weight.mul_(0.1)
        for conv in model.modules():
            if isinstance(conv, torch.nn.Conv2d) and conv.groups > 1:  # as wide as the whole grid
                middle = conv.kernel_size[0] // 2
                own = slice(middle, middle + conv.stride[0])
                conv.weight.mul_(0.1)[..., own, own] = conv.stride[0] ** -2
    return model


def native(kind=open_clip.CLIP, more=(), **vision):
    config = tiny_models.open_clip_config(**{"layers": 2} | vision) | dict(more)
    return _settled(kind(**config)), tiny_models._open_clip_tokenizer()


def timm(name, size, pool, projection="linear", **trunk):
    vision = {"timm_model_name": name, "timm_pool": pool, "timm_proj": projection}
    return native(image_size=size, timm_model_kwargs=trunk, **vision)


def timm_vit(name, pool, projection, **trunk):
    small = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
    return timm(name, 32, pool, projection, **small | trunk)


def coca(**vision):
    more = {"multimodal_cfg": _TEXT, "text_cfg": _TEXT | {"embed_cls": True, "output_tokens": True}}
    pooler = {"attentional_pool": True, "attn_pooler_heads": 2, "attn_pooler_queries": 16}
    return native(open_clip.CoCa, more, output_tokens=True, **pooler | vision)


@cache
def clip_package():
    """It imports `packaging` from pkg_resources, which setuptools no longer has."""
    sys.modules["pkg_resources"] = SimpleNamespace(packaging=packaging)
    try:
        return importlib.import_module("clip")
    finally:
        del sys.modules["pkg_resources"]


def openai(size, layers, width, patch):
    model = clip_package().model.CLIP(32, size, layers, width, patch, 24, 49408, 16, 2, 1)
    return _settled(model), clip_package().clip._transform(size)


def naflex():
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *string.ascii_lowercase]
    tokenizer = transformers.Siglip2Tokenizer({p: i for i, p in enumerate(pieces)}, merges=[])
    config = transformers.Siglip2Config(
        text_config={**TEXT, "bos_token_id": 1, "eos_token_id": 2, "vocab_size": 300},
        vision_config={**TOWER, "num_hidden_layers": 2, "num_patches": 16, "patch_size": 8},
    )
    images = transformers.Siglip2ImageProcessor(patch_size=8, max_num_patches=16)
    return _settled(transformers.Siglip2Model(config)), transformers.Siglip2Processor(
        images, tokenizer
    )


def paired(vision):
    """Any backbone of transformers with BERT."""
    processor = tiny_models.transformers_clip(image_size=vision.image_size)[1]
    text = transformers.BertConfig(**TEXT, vocab_size=len(processor.tokenizer))
    config = transformers.VisionTextDualEncoderConfig.from_vision_text_configs(
        vision, text, projection_dim=24
    )
    model = _settled(transformers.VisionTextDualEncoderModel(config))
    return model, transformers.VisionTextDualEncoderProcessor(
        processor.image_processor, processor.tokenizer
    )


def blip(kind=transformers.BlipModel):
    processor = tiny_models.transformers_clip()[1]
    config = transformers.BlipConfig(
        text_config={**TEXT, "vocab_size": len(processor.tokenizer)},
        vision_config=VISION | {"num_hidden_layers": 2},
        projection_dim=24,
    )
    images = transformers.BlipImageProcessor(size={"height": 32, "width": 32})
    return _settled(kind(config)), transformers.BlipProcessor(images, processor.tokenizer)


_STAGES = {"depths": (1, 1, 1, 1), "dims": (8, 16, 24, 32)}
BUILDERS = {
    "resnet": lambda: native(image_size=128, layers=[1, 1, 1, 1], width=4, head_width=16),
    "convnext": lambda: timm("convnext_base", 128, "", **_STAGES),
    "convnext-avgmax": lambda: timm("convnext_base", 128, "avgmax", "mlp", **_STAGES),
    "eva02": lambda: timm_vit("eva02_base_patch16_clip_224", "token", None),
    "pe-core": lambda: timm_vit("vit_pe_core_base_patch16_224", "map", None, attn_pool_num_heads=2),
    "mobileclip": lambda: timm(
        "fastvit_mci1", 128, "avg", None, layers=(1, 1, 1, 1), embed_dims=(16, 16, 32, 32)
    ),
    "mean-pooled": lambda: native(pool_type="avg", final_ln_after_pool=True),
    "mean-pooled-registers": lambda: timm_vit(
        "vit_base_patch16_224", "avg", "linear", reg_tokens=8
    ),
    "swin": lambda: timm(
        "swin_tiny_patch4_window7_224",
        32,
        "",
        img_size=32,
        embed_dim=8,
        depths=(1, 1),
        num_heads=(1, 2),
        window_size=4,
    ),
    "coca": coca,
    "openai-resnet": lambda: openai(128, (1, 1, 1, 1), 4, None),
    "naflex": naflex,
    "blip": blip,
    "dinov2-bert": lambda: paired(transformers.Dinov2Config(**VISION | {"num_hidden_layers": 2})),
}


def library_pixels(model, processor, image, size):
    """The keywords of the library's own image pass, for the image squashed to `size`."""
    if hasattr(processor, "image_processor"):
        images = processor.image_processor
        return dict(images(image.resize(size[::-1], images.resample), return_tensors="pt"))
    values = np.asarray(image.resize(size[::-1], 3)) / 255
    values = (values - open_clip.OPENAI_DATASET_MEAN) / open_clip.OPENAI_DATASET_STD
    return {"image": torch.tensor(values).float().permute(2, 0, 1)[None]}


def library_image(model, processor, image, size):
    given = library_pixels(model, processor, image, size)
    if "image" in given:
        return model.encode_image(given["image"])[0]
    return model.get_image_features(**given).pooler_output[0]


def library_text(model, processor, text):
    if hasattr(processor, "transforms"):
        return model.encode_text(clip_package().tokenize(text, model.context_length))[0]
    if not hasattr(processor, "tokenizer"):
        return model.encode_text(processor([text]))[0]
    padded = (
        {"padding": "max_length", "max_length": 40} if "siglip" in model.config.model_type else {}
    )
    ids = processor.tokenizer([text], return_tensors="pt", **padded)["input_ids"]
    return model.get_text_features(input_ids=ids).pooler_output[0]
