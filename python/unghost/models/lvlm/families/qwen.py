"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: a photo keeps its shape, and tokens know their place."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from unghost.models.lvlm.families.base import Family, Prepared
from unghost.models.lvlm.tiles import WHOLE, EncodedImage, Tile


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
