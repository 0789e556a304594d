"""SmolVLM and Idefics3: a photo is stretched over a grid of squares, and over one more."""

import re
from typing import Any

from torch import Tensor

from unghost.models.lvlm.families.base import Family, Prepared
from unghost.models.lvlm.tiles import WHOLE, Box, grid_boxes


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
