"""What differs between model families: how they cut up an image, encode it, and read it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil, isqrt
from typing import Any, ClassVar

import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from unghost._utils.errors import UnghostError
from unghost.models.lvlm.tiles import WHOLE, Box, EncodedImage, Tile, grid_boxes, padded_box, within
from unghost.models.runtime import evaluating

_PICTURES_AT_ONCE = 16  # a split photo has up to 37


@dataclass(frozen=True, eq=False)
class Prepared:
    """One photo in its prompt, ready for the vision tower."""

    inputs: Mapping[str, Any]  # from the processor
    size: tuple[int, int]  # the photo's width and height, before any padding

    @property
    def pictures(self) -> int:
        return self.inputs["pixel_values"].shape[:-3].numel()


class Family:
    """A transformers model with its processor. Subclasses override what their family changes."""

    # Packages that transformers needs for this family, but does not install.
    needs: ClassVar[tuple[str, ...]] = ()
    # The processor's option that splits a photo.
    splitting: ClassVar[str | None] = None

    def __init__(self, model: Any, processor: Any) -> None:
        self.model, self.processor = model, processor

    @property
    def decoder(self) -> Any:
        return self.model.model.language_model

    @property
    def layers(self) -> nn.ModuleList:
        return self.decoder.layers

    @property
    def placeholder(self) -> str:
        """What the chat template writes for an image."""
        return self.image_token

    @property
    def image_token(self) -> str:
        return str(self.processor.image_token)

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

    # From a photo to patches

    def process(self, image: Image.Image, prompt: str, split: bool, **options: Any) -> Any:
        if self.splitting:
            options[self.splitting] = split
        return self.processor(images=[image], text=[prompt], return_tensors="pt", **options)

    def look(self, images: Sequence[Prepared]) -> list[tuple[Tensor, Sequence[Tensor]]]:
        """Run the vision tower: each image's patches, and its deepstack features if it has any."""
        pixels = torch.cat([image.inputs["pixel_values"].flatten(0, -4) for image in images])
        parts = pixels.to(self.device, self.model.dtype).split(_PICTURES_AT_ONCE)
        with _without_new_hooks(self.model):
            patches = torch.cat([self.tower(part) for part in parts])
        return [(own.flatten(0, 1), ()) for own in patches.split([x.pictures for x in images])]

    def tower(self, pixels: Tensor) -> Tensor:
        """[pictures, patches, vision width]."""
        return self.model.model.vision_tower(pixel_values=pixels).last_hidden_state

    # From patches to image tokens

    def connect(self, encoded: EncodedImage, patches: Tensor) -> Tensor:
        """The features that the connector makes of `patches`, in the caller's grad mode."""
        return self.project(patches.unflatten(0, (encoded.pictures, -1)), encoded.size)

    def project(self, patches: Tensor, size: tuple[int, int]) -> Tensor:
        """One photo's [pictures, patches, vision width] to [image tokens, width]."""
        return self.model.model.multi_modal_projector(patches).flatten(0, 1)

    # Their places in the photo

    def boxes(self, image: Prepared) -> list[Box]:
        """What each picture shows."""
        return [WHOLE]

    def tiles(self, image: Prepared, patches: int, tokens: int) -> list[Tile]:
        """Given how many patches and tokens the image has in all."""
        grids = zip(
            _squares(tokens, image.pictures), _squares(patches, image.pictures), strict=True
        )
        return [
            Tile(within(box, (0, 0, *[self.covered(image)] * 2)), *grid)
            for box, grid in zip(self.boxes(image), grids, strict=True)
        ]

    def covered(self, image: Prepared) -> float:
        """The share of a picture's side that whole patches cover: 378 of 384 pixels, for some."""
        side = image.inputs["pixel_values"].shape[-1]
        patch = getattr(self.model.config.vision_config, "patch_size", 1)
        return 1 - side % (patch if isinstance(patch, int) else patch[0]) / side

    # The language model

    def embed(self, ids: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(ids)

    def positions(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """[..., tokens], for the one prompt that the processor has made into `inputs`."""
        return torch.arange(inputs["input_ids"].shape[1])

    def seeing(self, images: Sequence[EncodedImage], is_image: Tensor) -> dict[str, Any]:
        """What else `decode` needs to read images. `is_image` is [rows, tokens]."""
        return {}

    def decode(
        self,
        ids: Tensor,
        embeddings: Tensor,
        mask: Tensor,
        positions: Tensor,
        cache: Any,
        **more: Any,
    ) -> Any:
        # By position: transformers has renamed the cache's keyword, and ignores an unknown one.
        return self.decoder(None, mask, positions, cache, embeddings, use_cache=True, **more)


class Idefics3(Family):
    splitting = "do_image_splitting"

    @property
    def decoder(self) -> Any:
        return self.model.model.text_model

    @property
    def after_image(self) -> str:
        return str(self.processor.fake_image_token)

    def tower(self, pixels: Tensor) -> Tensor:
        return self.model.model.vision_model(pixel_values=pixels).last_hidden_state

    def project(self, patches: Tensor, size: tuple[int, int]) -> Tensor:
        return self.model.model.connector(patches).flatten(0, 1)

    def boxes(self, image: Prepared) -> list[Box]:
        """The prompt names the row and the column of each part."""
        prompt = self.processor.tokenizer.decode(image.inputs["input_ids"][0])
        rows, columns = [(0, 0), *re.findall(r"<row_(\d+)_col_(\d+)>", prompt)][-1]
        return [*grid_boxes(int(rows), int(columns)), WHOLE]


class SmolVLM(Idefics3):
    needs = ("torchvision", "num2words")


class Llava(Family):
    def process(self, image: Image.Image, prompt: str, split: bool, **options: Any) -> Any:
        """Pad to a square, as LLaVA-1.5 was trained: the processor would cut the sides off."""
        if getattr(self.processor.image_processor, "do_center_crop", False):
            image = self.padded(image)
        return super().process(image, prompt, split, **options)

    def padded(self, image: Image.Image) -> Image.Image:
        side = min(max(image.size), 2048)
        mean = tuple(int(255 * channel) for channel in self.processor.image_processor.image_mean)
        return ImageOps.pad(image, (side, side), color=mean)

    def tower(self, pixels: Tensor) -> Tensor:
        return _chosen_layers(self.model, pixels)

    def boxes(self, image: Prepared) -> list[Box]:
        settings = self.processor.image_processor
        pads = hasattr(settings, "pad_to_square") and settings.do_pad
        crops = getattr(settings, "do_center_crop", False)
        return [padded_box(image.size) if pads or crops else WHOLE]


class OneVision(Llava):
    needs = ("torchvision",)

    def process(self, image: Image.Image, prompt: str, split: bool, **options: Any) -> Any:
        if split:
            return self.processor(images=[image], text=[prompt], return_tensors="pt", **options)
        # The processor splits every photo that comes alone. One of two is a single padded square.
        twice = prompt.replace(self.image_token, 2 * self.image_token)
        images = [[self.padded(image)] * 2]
        inputs = self.processor(images=images, text=[twice], return_tensors="pt", **options)
        slots = (inputs["input_ids"][0] == self.processor.image_token_id).nonzero()
        ids = inputs["input_ids"][:, : int(slots[len(slots) // 2])]
        return {"input_ids": ids, "pixel_values": inputs["pixel_values"][:1]}

    def project(self, patches: Tensor, size: tuple[int, int]) -> Tensor:
        core = self.model.model
        return self._pack(core.multi_modal_projector(patches), size, core.image_newline)

    def tiles(self, image: Prepared, patches: int, tokens: int) -> list[Tile]:
        """The whole photo, then the parts as one tile: the model joins them before it reads."""
        from transformers.models.llava_onevision import modeling_llava_onevision as library

        squares, covered = _squares(patches, image.pictures), self.covered(image)
        shown = padded_box(image.size) if image.pictures == 1 else WHOLE
        whole = Tile(within(shown, (0, 0, covered, covered)), squares[0], squares[0])
        if image.pictures == 1:
            return [whole]

        config, side, shape = self.model.config, squares.shape[-1], image.size[::-1]
        rows, columns = library.get_anyres_image_grid_shape(
            shape, config.image_grid_pinpoints, config.vision_config.image_size
        )
        joined = squares[1:].view(rows, columns, side, side).transpose(1, 2)
        joined = joined.reshape(rows * side, columns * side)
        kept = library.unpad_image(joined[None], shape)[0]
        if not kept.numel():  # a sliver, thinner than a patch
            return [whole]
        # The model may shrink the joined grid. Its newlines tell the shape that it ends with.
        marks = self._pack(torch.zeros(image.pictures, side**2, 1), image.size, torch.ones(1))[:, 0]
        cells = (marks == 0).nonzero()[side**2 :].view(int(marks.sum()), -1)

        def edge(cell: int, parts: int, beyond: int) -> float:
            return (cell // side + covered * (cell % side + beyond) / side) / parts

        top, left = (joined == kept[0, 0]).nonzero()[0].tolist()
        bottom, right = top + kept.shape[0] - 1, left + kept.shape[1] - 1
        box = (
            edge(left, columns, 0),
            edge(top, rows, 0),
            edge(right, columns, 1),
            edge(bottom, rows, 1),
        )
        return [whole, Tile(within(padded_box(image.size, (columns, rows)), box), cells, kept)]

    def _pack(self, features: Tensor, size: tuple[int, int], newline: Tensor) -> Tensor:
        limit = self.model.config.vision_aspect_ratio
        return self.model.model.pack_image_features([features], [size[::-1]], newline, limit)[0][0]


class InternVL(Family):
    needs = ("torchvision",)
    splitting = "crop_to_patches"

    @property
    def after_image(self) -> str:
        return str(self.processor.end_image_token)

    def tower(self, pixels: Tensor) -> Tensor:
        if self.model.config.vision_feature_layer != -1:
            return _chosen_layers(self.model, pixels)
        return super().tower(pixels)[:, 1:]  # after the final norm, without the class token

    def project(self, patches: Tensor, size: tuple[int, int]) -> Tensor:
        square = patches.unflatten(1, (isqrt(patches.shape[1]), -1))
        merged = self.model.model.pixel_shuffle(square, self.model.config.downsample_ratio)
        return super().project(merged.flatten(1, 2), size)

    def boxes(self, image: Prepared) -> list[Box]:
        from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

        if image.pictures == 1:
            return [WHOLE]
        settings, picture = self.processor.image_processor, image.inputs["pixel_values"].shape[-2:]
        columns, rows = get_optimal_tiled_canvas(
            image.size[::-1], tuple(picture), settings.min_patches, settings.max_patches
        )
        return [*grid_boxes(rows, columns), WHOLE]


class Qwen(Family):
    """One picture of any shape. The patches of each token follow one another."""

    needs = ("torchvision",)
    MAX_TOKENS = 512  # unless split: the stock processors allow 16,384

    def process(self, image: Image.Image, prompt: str, split: bool, **options: Any) -> Any:
        settings = self.processor.image_processor
        pixels = self.MAX_TOKENS * (settings.patch_size * settings.merge_size) ** 2
        scale = (pixels / (image.width * image.height)) ** 0.5
        if scale < 1 and not split:
            size = int(image.width * scale), int(image.height * scale)
            image = image.resize(size, Image.Resampling.BICUBIC)
        return super().process(image, prompt, split, **options)

    def look(self, images: Sequence[Prepared]) -> list[tuple[Tensor, Sequence[Tensor]]]:
        pixels = torch.cat([image.inputs["pixel_values"] for image in images])
        shapes = torch.cat([image.inputs["image_grid_thw"] for image in images])
        output = self.model.model.visual(
            pixels.to(self.device, self.model.dtype), grid_thw=shapes.to(self.device)
        )
        counts = shapes.prod(-1)
        layers = getattr(output, "deepstack_features", ())
        deepstack = [layer.split((counts // self._merge**2).tolist()) for layer in layers]
        patches = output.last_hidden_state.split(counts.tolist())
        return [(own, more) for own, *more in zip(patches, *deepstack, strict=True)]

    def project(self, patches: Tensor, size: tuple[int, int]) -> Tensor:
        return self.model.model.visual.merger(patches[0])

    def tiles(self, image: Prepared, patches: int, tokens: int) -> list[Tile]:
        (rows, columns), merge = self._shape(image), self._merge
        cells = torch.arange(patches).view(rows, columns, merge, merge).transpose(1, 2)
        return [Tile(WHOLE, torch.arange(tokens).view(rows, -1), cells.reshape(rows * merge, -1))]

    def positions(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Image tokens have a time, a row and a column."""
        keys = ("input_ids", "mm_token_type_ids", "image_grid_thw")
        return self.model.model.get_rope_index(**{key: inputs[key] for key in keys})[0][:, 0]

    @property
    def _merge(self) -> int:
        return self.model.config.vision_config.spatial_merge_size

    def _shape(self, image: Prepared) -> list[int]:
        """Rows and columns of tokens."""
        return (image.inputs["image_grid_thw"][0, 1:] // self._merge).tolist()


class Qwen25(Qwen):
    def look(self, images: Sequence[Prepared]) -> list[tuple[Tensor, Sequence[Tensor]]]:
        """The tower leaves its patches sorted by attention window: put them back."""
        config = self.model.config.vision_config
        side = config.window_size // self._merge // config.patch_size
        restored: list[tuple[Tensor, Sequence[Tensor]]] = []
        for image, (patches, _) in zip(images, super().look(images), strict=True):
            rows, columns = self._shape(image)
            windows = torch.arange(rows)[:, None] // side * columns + torch.arange(columns) // side
            places = windows.flatten().argsort(stable=True).argsort()
            restored.append((patches.unflatten(0, (rows * columns, -1))[places].flatten(0, 1), ()))
        return restored


class Qwen3(Qwen):
    def seeing(self, images: Sequence[EncodedImage], is_image: Tensor) -> dict[str, Any]:
        layers = torch.cat([image.deepstack for image in images], 1)
        return {"visual_pos_masks": is_image, "deepstack_visual_embeds": list(layers)}


class Gemma(Family):
    needs: ClassVar[tuple[str, ...]] = ("torchvision",)

    @property
    def image_token(self) -> str:
        return str(self.processor.tokenizer.image_token)

    @property
    def after_image(self) -> str:
        return self.processor.full_image_sequence.rpartition(self.image_token)[2]


class Gemma3(Gemma):
    splitting = "do_pan_and_scan"

    @property
    def placeholder(self) -> str:
        return str(self.processor.boi_token)

    def boxes(self, image: Prepared) -> list[Box]:
        """The whole photo, then crops along its longer side, of which the last may be shorter."""
        long, crops = max(image.size), image.pictures - 1
        step = ceil(long / max(crops, 1)) / long
        spans = [(crop * step, min((crop + 1) * step, 1.0)) for crop in range(crops)]
        wide = image.size[0] == long
        return [WHOLE, *((a, 0.0, b, 1.0) if wide else (0.0, a, 1.0, b) for a, b in spans)]

    def seeing(self, images: Sequence[EncodedImage], is_image: Tensor) -> dict[str, Any]:
        return {"token_type_ids": is_image.long()}

    def decode(
        self,
        ids: Tensor,
        embeddings: Tensor,
        mask: Tensor,
        positions: Tensor,
        cache: Any,
        **more: Any,
    ) -> Any:
        if not more:
            return super().decode(ids, embeddings, mask, positions, cache)
        # It is the outer model that lets the tokens of a picture attend to later ones.
        return self.model.model(
            None, None, mask, positions, cache, inputs_embeds=embeddings, use_cache=True, **more
        )


class Gemma3n(Gemma):
    needs = ("torchvision", "timm")

    def tower(self, pixels: Tensor) -> Tensor:
        output = self.model.model.vision_tower(pixel_values=pixels, do_pooling=False)
        return output.last_hidden_state.flatten(2).transpose(1, 2)

    def project(self, patches: Tensor, size: tuple[int, int]) -> Tensor:
        return self.model.model.embed_vision(inputs_embeds=patches * patches.shape[-1] ** 0.5)[0]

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
        self,
        ids: Tensor,
        embeddings: Tensor,
        mask: Tensor,
        positions: Tensor,
        cache: Any,
        **more: Any,
    ) -> Any:
        text_ids = ids.where(ids < self.model.model.vocab_size_per_layer_input, 0)
        per_layer = self.decoder.get_per_layer_inputs(text_ids)
        return self.decoder(None, per_layer, mask, positions, cache, embeddings, use_cache=True)


_FAMILIES: dict[str, type[Family]] = {
    "idefics3": Idefics3,
    "smolvlm": SmolVLM,
    "llava": Llava,
    "llava_onevision": OneVision,
    "internvl": InternVL,
    "qwen2_vl": Qwen,
    "qwen2_5_vl": Qwen25,
    "qwen3_vl": Qwen3,
    "qwen3_vl_moe": Qwen3,
    "gemma3": Gemma3,
    "gemma3n": Gemma3n,
}


def family_of(name: str, config: Mapping[str, Any]) -> type[Family]:
    kind = config.get("model_type")
    if kind == "internvl_chat":
        raise UnghostError(
            f"{name} needs its authors' own code, which is never run: use the checkpoint whose "
            "name ends in -hf, such as OpenGVLab/InternVL3-1B-hf."
        )
    if "mm_vision_tower" in config and "vision_config" not in config:
        raise UnghostError(
            f"{name} is saved for LLaVA's own code: use its conversion for transformers, such as "
            "llava-hf/llava-onevision-qwen2-0.5b-ov-hf."
        )
    if (config.get("vision_config") or {}).get("model_type") == "pixtral":
        kind = "pixtral"  # saved as a LLaVA, but its images are rows of tokens of any length
    if kind not in _FAMILIES:
        raise UnghostError(
            f"{name} is of type {kind!r}: use a Qwen2-VL, Qwen2.5-VL, Qwen3-VL, Gemma 3, Gemma-3n, "
            "LLaVA-1.5, LLaVA-OneVision, InternVL or SmolVLM chat model."
        )
    return _FAMILIES[kind]


def _chosen_layers(model: Any, pixels: Tensor) -> Tensor:
    """The vision tower's states that the configuration asks for, side by side."""
    states = model.model.vision_tower(pixels, output_hidden_states=True).hidden_states
    chosen = model.config.vision_feature_layer
    patches = torch.cat([states[i] for i in ([chosen] if isinstance(chosen, int) else chosen)], -1)
    return patches[:, 1:] if model.config.vision_feature_select_strategy == "default" else patches


def _squares(count: int, pictures: int) -> Tensor:
    """The numbers below `count` as [pictures, side, side], less any class token before each."""
    side = isqrt(count // pictures)
    return torch.arange(count).view(pictures, -1)[:, -(side**2) :].reshape(-1, side, side)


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
