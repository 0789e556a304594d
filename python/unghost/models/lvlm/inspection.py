"""A chat model's outputs on one image, and their gradients back to the image's patches."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from unghost._utils.errors import UnghostError
from unghost._utils.loops import shared_length
from unghost.models.lvlm.decoder import DecoderBatch, KVCache
from unghost.models.lvlm.dialogue import ChatTemplate, ImagePrefix, Question, fitting
from unghost.models.lvlm.families import Family
from unghost.models.lvlm.tiles import EncodedImage
from unghost.models.runtime import fast_linear_layers, plain_computation


class Inspection:
    """One image as the language model read it. Any number of turns go on from there.

    States are what the output head reads: float32 [tokens, width], on the model's device.
    """

    def __init__(
        self, family: Family, template: ChatTemplate, encoded: EncodedImage, model: object
    ) -> None:
        self._family, self._template, self.encoded = family, template, encoded
        with self._running():
            batch = DecoderBatch(family, [KVCache()])
            self.image_states = batch.see([encoded])[0, encoded.slots].float()
        self.prefix = ImagePrefix(batch.caches([len(encoded.ids)])[0], model)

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

    def read(self, rows: Sequence[Sequence[int]]) -> list[Tensor]:
        """The states at each row's tokens."""
        with self._running():
            states = DecoderBatch(self._family, [self.prefix.cache] * len(rows)).read(rows)
        return [states[i, : len(row)].float() for i, row in enumerate(rows)]

    def patch_gradients(
        self, shown: EncodedImage, turns: Iterable[tuple[Sequence[int], Tensor]]
    ) -> Tensor:
        """[turns, vision width]: what to add to every patch, to raise each turn's score.

        A turn is its tokens after `shown`, and the weights that its last states are scored with.
        The gradient is taken halfway up the language model, averaged over the image tokens, and
        handed straight to the connector. The lower layers would mostly add noise.
        """
        family = self._family
        if any(weight.is_inference() for weight in family.model.parameters()):
            raise UnghostError(
                "The maps need gradients, which a model that was made in torch.inference_mode() "
                "cannot give: load it outside that mode."
            )
        with self._running():
            with _differentiated_from(family.halfway) as inputs:
                batch = DecoderBatch(family, [KVCache()])
                batch.see([shown])
                seen = batch.caches([len(shown.ids)])
            with torch.enable_grad():
                patches = self.encoded.patches.detach().requires_grad_()
                feature = family.connect(self.encoded, patches).float().mean(0)

            gradients = []
            for tokens, weights in turns:  # one by one, so that memory does not grow with them
                with torch.enable_grad():
                    batch = DecoderBatch(family, seen)
                with _differentiated_from(family.halfway):
                    score = (batch.read([tokens])[0, -len(weights) :] * weights).sum()
                (halfway,) = torch.autograd.grad(score, inputs[0], retain_graph=True)
                # Gemma-3n has four streams, of which the first holds the embeddings.
                shift = halfway.flatten(0, -3)[0, shown.slots].float().sum(0)
                (gradient,) = torch.autograd.grad(feature, patches, shift, retain_graph=True)
                gradients.append(gradient.float().sum(0))
        return torch.stack(gradients)

    @contextmanager
    def _running(self) -> Iterator[None]:
        device = self._family.device
        with plain_computation(device), self._family.running(), fast_linear_layers(device):
            yield


@contextmanager
def _differentiated_from(layer: nn.Module) -> Iterator[list[Tensor]]:
    """Autograd records from this layer's input on. Yields that input, once the layer has run."""
    inputs: list[Tensor] = []
    thread = threading.get_ident()

    def start(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if threading.get_ident() != thread:  # the user's model may serve others meanwhile
            return None
        torch.set_grad_enabled(True)
        inputs.append(args[0].detach().requires_grad_())
        return inputs[-1], *args[1:]

    with torch.no_grad(), layer.register_forward_pre_hook(start):
        yield inputs
