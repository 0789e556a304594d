"""InternVL: a photo is stretched over the grid nearest to its shape, and over a thumbnail."""

from math import isqrt

from torch import Tensor

from unghost.models.lvlm.families.base import Family, Prepared, chosen_layers
from unghost.models.lvlm.tiles import WHOLE, Box, grid_boxes


class InternVL(Family):
    needs = ("torchvision",)
    splitting = "crop_to_patches"

    @property
    def after_image(self) -> str:
        return str(self.processor.end_image_token)

    def tower(self, pixels: Tensor) -> Tensor:
        if self.model.config.vision_feature_layer != -1:
            return chosen_layers(self.model, pixels)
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
