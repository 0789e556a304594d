"""What a family of models may change: how it cuts up an image, encodes it, and reads it."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import isqrt
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from PIL import Image
from torch import Tensor, nn

from unghost.models.lvlm.tiles import WHOLE, Box, EncodedImage, Tile, within
from unghost.models.runtime import evaluating

_PICTURES_AT_ONCE = 16  # a split photo has up to 37
_LOCKS: "WeakKeyDictionary[nn.Module, threading.RLock]" = WeakKeyDictionary()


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
    def halfway(self) -> nn.Module:
        """The first layer past the middle, or the last that makes its own keys of the image."""
        count = len(self.layers)
        own_keys = count - (getattr(self.decoder.config, "num_kv_shared_layers", 0) or 0)
        return self.layers[min(count // 2 + 1, own_keys - 1)]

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

    @property
    def lock(self) -> "threading.RLock":
        """Threads take turns, since a pass changes the model's modes and hooks for a while."""
        return _LOCKS.setdefault(self.model, threading.RLock())

    @contextmanager
    def running(self) -> Iterator[None]:
        """The model belongs to the user, and is left as it was."""
        # Not inference mode: callers differentiate the output head at the residuals.
        with self.lock, torch.no_grad(), evaluating(self.model):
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
            square_grids(tokens, image.pictures), square_grids(patches, image.pictures), strict=True
        )
        covered = self.covered(image)
        return [
            Tile(within(box, (0, 0, covered, covered)), *grid)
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


def chosen_layers(model: Any, pixels: Tensor) -> Tensor:
    """The vision tower's states that the configuration asks for, side by side."""
    states = model.model.vision_tower(pixels, output_hidden_states=True).hidden_states
    chosen = model.config.vision_feature_layer
    patches = torch.cat([states[i] for i in ([chosen] if isinstance(chosen, int) else chosen)], -1)
    return patches[:, 1:] if model.config.vision_feature_select_strategy == "default" else patches


def square_grids(count: int, pictures: int) -> Tensor:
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
