"""A chat model's inner states on one image, and their gradients back to the image's patches."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from unghost._utils.loops import shared_length
from unghost.models.lvlm.decoder import DecoderBatch, KVCache
from unghost.models.lvlm.dialogue import ChatTemplate, ImagePrefix, Question, fitting
from unghost.models.lvlm.families import Family
from unghost.models.lvlm.tiles import EncodedImage
from unghost.models.runtime import fast_linear_layers, plain_computation


@dataclass(frozen=True, eq=False)
class States:
    """Float32 [tokens, width], on the model's device."""

    middle: Tensor  # the residual stream, halfway through the layers
    final: Tensor  # what the output head reads


class Inspection:
    """One image as the language model read it. Any number of turns go on from there."""

    def __init__(
        self, family: Family, template: ChatTemplate, encoded: EncodedImage, model: object
    ) -> None:
        self._family, self._template, self.encoded = family, template, encoded
        with self._running() as middle:
            batch = DecoderBatch(family, [KVCache()])
            final = batch.see([encoded])
        self.prefix = ImagePrefix(batch.caches([len(encoded.ids)])[0], model)
        self.image = States(middle[0][0, encoded.slots].float(), final[0, encoded.slots].float())

    def tokens(self, question: str, reply: str = "") -> list[int]:
        """What follows the image in a turn."""
        tokens = self._template.tokens(Question(self.prefix, question), reply)
        fitting(self._family, len(self.encoded.ids) + len(tokens))
        return tokens

    def span(self, question: str, reply: str, start: int, end: int) -> range:
        """Which of the turn's tokens spell `reply[start:end]`."""
        whole = self.tokens(question, reply)
        before, through = (self.tokens(question, reply[:at]) for at in (start, end))
        first, last = shared_length(whole, before), shared_length(whole, through)
        last += last < len(through)  # a token that runs on beyond the words
        if first + 1 < last and self._template.decode([whole[first]]) == " ":
            first += 1  # a space that is a token of its own says nothing of the words
        return range(first, max(last, first + 1))

    def read(self, rows: Sequence[Sequence[int]]) -> list[States]:
        with self._running() as middle:
            final = DecoderBatch(self._family, [self.prefix.cache] * len(rows)).read(rows)
        return [
            States(middle[0][i, : len(row)].float(), final[i, : len(row)].float())
            for i, row in enumerate(rows)
        ]

    @contextmanager
    def _running(self) -> Iterator[list[Tensor]]:
        layers, device = self._family.layers, self._family.device
        with (
            plain_computation(device),
            self._family.running(),
            fast_linear_layers(device),
            _outputs_of(layers[(len(layers) - 1) // 2]) as middle,
        ):
            yield middle


@contextmanager
def _outputs_of(layer: nn.Module) -> Iterator[list[Tensor]]:
    outputs: list[Tensor] = []
    thread = threading.get_ident()

    def keep(module: nn.Module, inputs: Any, output: Any) -> None:
        if threading.get_ident() == thread:  # the user's model may serve others meanwhile
            state = output[0] if isinstance(output, tuple) else output
            outputs.append(state if state.ndim == 3 else state[0])  # Gemma-3n has four streams

    with layer.register_forward_hook(keep):
        yield outputs
