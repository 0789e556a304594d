"""The models of OpenAI's own clip package."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost.models.vision import PixelFormat
from unghost.models.vit.encoder import DualEncoder, Tokens
from unghost.models.vit.open_clip_adapter import read_tower
from unghost.models.vit.tower import VisionTower

_PIXELS = PixelFormat((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))


def wrap(model: Any, given: Any) -> "OpenAiEncoder":
    """`given` may be the transform that `clip.load` returns, `clip.tokenize` or a tokenizer."""
    if isinstance(model, torch.jit.ScriptModule):
        raise UnghostError("This CLIP is compiled: load it with clip.load(name, jit=False).")
    norms = [step for step in getattr(given, "transforms", ()) if hasattr(step, "std")]
    form = PixelFormat(list(norms[0].mean), list(norms[0].std)) if norms else _PIXELS
    if not (hasattr(given, "encode") and hasattr(given, "encoder")):
        try:
            given = importlib.import_module("clip.simple_tokenizer").SimpleTokenizer()
        except ImportError as error:
            raise UnghostError(
                f"The tokenizer of clip cannot be imported ({error}): pass a SimpleTokenizer, "
                "such as open_clip's."
            ) from error
    return OpenAiEncoder(model, given, form)


class OpenAiEncoder(DualEncoder):
    model: Any
    vision_parts = ("visual",)

    def __init__(self, model: Any, tokenizer: Any, form: PixelFormat) -> None:
        super().__init__(model, f"clip {type(model.visual).__name__}", form)
        self._tokenizer = tokenizer

    def tower(self) -> VisionTower:
        return read_tower(self.model.visual)

    def tokenize(self, text: str) -> Tokens:
        ids, room = self._tokenizer.encode(text), self.model.context_length - 2
        end = len(self._tokenizer.encoder) - 1  # and the start token is the one before
        kept = self._tokenizer.decode(ids[:room]).strip() if len(ids) > room else None
        return Tokens((end - 1, *ids[:room], end), kept)

    def _embed_tokens(self, batch: Sequence[tuple[int, ...]]) -> Tensor:
        padded = [[*ids, *[0] * (self.model.context_length - len(ids))] for ids in batch]
        return self.model.encode_text(torch.tensor(padded, device=self.device))

    def _embed_pixels(self, pixels: Tensor) -> Tensor:
        return self.model.encode_image(pixels)

    def _trained_size(self) -> tuple[int, int]:
        return (self.model.visual.input_resolution,) * 2
