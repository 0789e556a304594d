"""What differs between model families: image preparation, embeddings and positions."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from unghost._utils.errors import UnghostError
from unghost.models.runtime import evaluating


class Family:
    """A transformers model with its processor. Subclasses override what their family changes."""

    # Packages that transformers needs for this family, but does not install.
    needs: ClassVar[tuple[str, ...]] = ()
    # The processor's outputs that the vision tower takes.
    vision_inputs: ClassVar[tuple[str, ...]] = ("pixel_values",)
    image_options: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, model: Any, processor: Any) -> None:
        self.model, self.processor = model, processor

    @property
    def decoder(self) -> Any:
        return self.model.model.language_model

    @property
    def after_image(self) -> str:
        """What the processor writes after the last image token."""
        return ""

    @property
    def device(self) -> torch.device:
        return self.model.get_input_embeddings().weight.device

    @contextmanager
    def running(self) -> Iterator[None]:
        """The model belongs to the user, and is left as it was."""
        # Not inference mode: callers differentiate the output head at the residuals.
        with torch.no_grad(), evaluating(self.model):
            yield

    def fit(self, image: Image.Image) -> Image.Image:
        return image

    def features(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """[image tokens, width], for all the images in turn."""
        output = self.model.model.get_image_features(**inputs).pooler_output
        return torch.cat([part.flatten(0, -2) for part in output])

    def embed(self, ids: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(ids)

    def decode(
        self, ids: Tensor, embeddings: Tensor, mask: Tensor, positions: Tensor, cache: Any
    ) -> Any:
        # By position: transformers has renamed the cache's keyword, and ignores an unknown one.
        return self.decoder(None, mask, positions, cache, embeddings, use_cache=True)

    def positions(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """[..., tokens], for the one prompt that the processor has made into `inputs`."""
        return torch.arange(inputs["input_ids"].shape[1])


class Idefics3(Family):
    vision_inputs = ("pixel_values", "pixel_attention_mask")
    image_options: ClassVar[Mapping[str, Any]] = {"do_image_splitting": False}

    @property
    def decoder(self) -> Any:
        return self.model.model.text_model

    @property
    def after_image(self) -> str:
        return str(self.processor.fake_image_token)


class SmolVLM(Idefics3):
    needs = ("torchvision", "num2words")


class Llava(Family):
    def fit(self, image: Image.Image) -> Image.Image:
        """Pad to a square, as LLaVA-1.5 was trained: the processor would cut the sides off."""
        settings = self.processor.image_processor
        if not getattr(settings, "do_center_crop", False):
            return image
        side = min(max(image.size), 2048)
        mean = tuple(int(255 * channel) for channel in settings.image_mean)
        return ImageOps.pad(image, (side, side), color=mean)

    def features(self, inputs: Mapping[str, Tensor]) -> Tensor:
        with _without_new_hooks(self.model):
            return super().features(inputs)


class Qwen(Family):
    needs = ("torchvision",)
    vision_inputs = ("pixel_values", "image_grid_thw")
    # About 512 tokens. The stock processors allow 16,384.
    MAX_PIXELS = 512 * 28 * 28

    def fit(self, image: Image.Image) -> Image.Image:
        scale = (self.MAX_PIXELS / (image.width * image.height)) ** 0.5
        if scale >= 1:
            return image
        size = int(image.width * scale), int(image.height * scale)
        return image.resize(size, Image.Resampling.BICUBIC)

    def positions(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Image tokens have a time, a row and a column."""
        keys = ("input_ids", "mm_token_type_ids", "image_grid_thw")
        return self.model.model.get_rope_index(**{key: inputs[key] for key in keys})[0][:, 0]


class Gemma3n(Family):
    needs = ("torchvision", "timm")

    @property
    def after_image(self) -> str:
        return self.processor.full_image_sequence.rpartition(self.processor.image_token)[2]

    def embed(self, ids: Tensor) -> Tensor:
        """The vocabulary ends with vision and audio tokens, which have tables of their own."""
        core = self.model.model
        embeddings = super().embed(ids)
        for table in (core.embed_vision, core.embed_audio):
            own = (ids >= table.vocab_offset) & (ids < table.vocab_offset + table.vocab_size)
            if own.any():
                embeddings[own] = table(input_ids=ids[own][None])[0].to(embeddings)
        return embeddings

    def decode(
        self, ids: Tensor, embeddings: Tensor, mask: Tensor, positions: Tensor, cache: Any
    ) -> Any:
        text_ids = ids.where(ids < self.model.model.vocab_size_per_layer_input, 0)
        per_layer = self.decoder.get_per_layer_inputs(text_ids)
        return self.decoder(None, per_layer, mask, positions, cache, embeddings, use_cache=True)


_FAMILIES: dict[str, type[Family]] = {
    "idefics3": Idefics3,
    "smolvlm": SmolVLM,
    "llava": Llava,
    "qwen2_vl": Qwen,
    "qwen2_5_vl": Qwen,
    "gemma3n": Gemma3n,
}


def family_of(name: str, config: Mapping[str, Any]) -> type[Family]:
    kind = config.get("model_type")
    if (config.get("vision_config") or {}).get("model_type") == "pixtral":
        kind = "pixtral"  # saved as a LLaVA, but its images are rows of tokens of any length
    if kind not in _FAMILIES:
        raise UnghostError(
            f"{name} is of type {kind!r}: use a Qwen2-VL, Qwen2.5-VL, Gemma-3n, LLaVA-1.5 or "
            "SmolVLM chat model."
        )
    return _FAMILIES[kind]


@contextmanager
def _without_new_hooks(model: nn.Module) -> Iterator[None]:
    """transformers collects hidden states through hooks, which it would leave in place."""
    mark = "_output_capturing_hooks_installed"
    before = [(part, set(part._forward_hooks), mark in vars(part)) for part in model.modules()]
    try:
        yield
    finally:
        for part, hooks, marked in before:
            for key in set(part._forward_hooks) - hooks:
                del part._forward_hooks[key]
            if not marked:
                vars(part).pop(mark, None)
