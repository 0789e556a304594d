"""A UNet's cross-attention: handed to a function of ours, and averaged into maps."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from unghost._utils.errors import UnghostError


@dataclass(frozen=True)
class Layer:
    module: Any  # diffusers' Attention
    mapped: bool  # the mid block's coarse maps are left out of the mean

    def keys(self, states: Tensor) -> Tensor:
        """[batch, heads, tokens, d] from text states [batch, tokens, width]."""
        return self._split(self.module.to_k(states))

    def inputs(self, pixels: Tensor, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, values = self.module.to_q(pixels), self.module.to_v(states)
        return self._split(queries), self.keys(states), self._split(values)

    def _split(self, values: Tensor) -> Tensor:
        return values.unflatten(-1, (self.module.heads, -1)).transpose(1, 2)


Attend = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]  # q, k, v to the output, per head


def cross_attention_layers(unet: Any) -> list[Layer]:
    unet = getattr(unet, "_orig_mod", unet)  # torch.compile's wrapper
    layers = [
        Layer(module, mapped=not path.startswith("mid_block"))
        for path, module in unet.named_modules()
        if path.endswith(".attn2") and module.is_cross_attention
    ]
    if not any(layer.mapped for layer in layers):
        raise UnghostError("This UNet has no cross-attention to read: use Stable Diffusion's.")
    return layers


class Processor:
    def __init__(self, layer: Layer, attend: Attend) -> None:
        self._layer, self._attend = layer, attend

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        require_no_mask(attention_mask)
        inputs = self._layer.inputs(hidden_states, encoder_hidden_states)
        output = self._attend(self._layer, *inputs).transpose(1, 2).flatten(2)
        for step in attn.to_out:
            output = step(output)
        return output


def require_no_mask(attention_mask: Tensor | None) -> None:
    if attention_mask is not None:
        raise UnghostError("Masked cross-attention is not supported: pass no attention mask.")


@contextmanager
def installed(layers: list[Layer], attend: Attend) -> Iterator[None]:
    """Replace the layers' processors, and put the user's own back whatever happens."""
    with ExitStack() as undo:
        for layer in layers:
            undo.callback(layer.module.set_processor, layer.module.processor)
            layer.module.set_processor(Processor(layer, attend))
        yield


class HeatMean:
    """Sums at each layer's own resolution: upsampling is linear, so it can wait until the end."""

    def __init__(self, size: tuple[int, int]) -> None:
        self._size = size
        self._sums: dict[int, Tensor] = {}
        self._heads = 0

    def add(self, heat: Tensor, heads: int) -> None:
        """`heat` is [..., pixels], a mean over `heads`."""
        pixels = heat.shape[-1]
        self._sums[pixels] = heads * heat.detach().float() + self._sums.get(pixels, 0)
        self._heads += heads

    @property
    def empty(self) -> bool:
        return not self._heads

    def maps(self, index: tuple[int | list[int], ...] = ()) -> Tensor:
        """Float32 [..., latent height, latent width] on the CPU, for `index` into the `...`."""
        first, *rest = (self._upsampled(total[index].cpu()) for total in self._sums.values())
        return sum(rest, first) / self._heads

    def _upsampled(self, total: Tensor) -> Tensor:
        height, width = self._size
        while height * width > total.shape[-1]:
            height, width = (height + 1) // 2, (width + 1) // 2  # as the UNet's strided convolution
        if height * width != total.shape[-1]:
            raise UnghostError(
                f"A layer's {total.shape[-1]} positions do not form a grid of the {self._size} "
                "latent: turn off token merging or tiling, or choose a rounder size."
            )
        grids = total.reshape(1, -1, height, width)
        return F.interpolate(grids, self._size, mode="bilinear").reshape(
            *total.shape[:-1], *self._size
        )
