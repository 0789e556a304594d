"""LLaVA-1.5 and LLaVA-OneVision: a photo is padded, and each patch makes a token."""

from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

from unghost.models.lvlm.families.base import Family, Prepared, chosen_layers, square_grids
from unghost.models.lvlm.tiles import WHOLE, Box, Tile, padded_box, within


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
        return chosen_layers(self.model, pixels)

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

        squares, covered = square_grids(patches, image.pictures), self.covered(image)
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
