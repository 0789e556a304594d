"""Gemma 3 and Gemma-3n: a photo is stretched over a square, and Gemma 3 may add crops."""

from collections.abc import Sequence
from math import ceil
from typing import Any, ClassVar

from torch import Tensor

from unghost.models.lvlm.families.base import Family, Prepared
from unghost.models.lvlm.tiles import WHOLE, Box, EncodedImage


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
