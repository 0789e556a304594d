"""The cross-attention of one pipeline call, kept per image and token."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from unghost import ops
from unghost._utils.errors import UnghostError
from unghost._utils.text import printable
from unghost.models.diffusion.heat import HeatMean
from unghost.models.diffusion.processor import Layer
from unghost.models.diffusion.queries import KeyProjection, Phrase, occurrences
from unghost.models.diffusion.text import Text


class Recording:
    def __init__(
        self,
        text: Text,
        prompts: Sequence[str],
        grid: tuple[int, int],
        distractors: Mapping[str, Sequence[str]],
        projection: KeyProjection,
    ) -> None:
        """`prompts` has one entry for each image."""
        self.text, self.prompts, self._projection = text, list(prompts), projection
        self._tokens = max(2, min(text.window, max(map(text.length, set(prompts)))))
        self._mean = HeatMean(grid)
        self._purified = [
            each for word, others in distractors.items() for each in self._purify(word, others)
        ]

    def positions(self, word: str, image: int) -> list[int]:
        """The tokens of every occurrence of the word that the text encoder saw whole."""
        prompt = self.prompts[image]
        if not (places := occurrences(word, prompt)):
            raise _absent(word, prompt)
        spans = [self.text.visible_span(places[0]), *map(self.text.span, places[1:])]
        return [position for span in spans if self.text.fits(span) for position in span]

    def heat(self, word: str, image: int) -> Tensor:
        positions = self.positions(word, image)
        if self._mean.empty:
            raise UnghostError("The pipeline stopped before any attention ran: call it again.")
        return self._mean.maps((image, positions)).mean(0)

    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Record a layer. With guidance, the batch is the unconditional rows, then ours."""
        batch, heads, window, _ = k.shape
        first, keys = batch - len(self.prompts), k.clone()
        for images, positions, states in self._purified:
            rows = [first + image for image in images]
            targets = torch.zeros(len(rows), window, dtype=torch.bool, device=k.device)
            targets[:, positions] = True
            # Only the keys are wanted here, so one query will do.
            keys[rows] = ops.cross_attention(
                q[rows, :, :1],
                keys[rows],
                v[rows],
                targets,
                layer.keys(states.to(k)[None]),
                **self._projection.among(len(states)),
            ).keys.to(k.dtype)
        each = torch.eye(self._tokens, window, dtype=torch.bool, device=k.device)
        none = each.new_zeros(batch, window)
        result = ops.cross_attention(q, keys, v, none, heat_tokens=each.expand(batch, -1, -1))
        if layer.mapped:
            self._mean.add(result.heat[first:], heads)
        return result.output

    def _purify(
        self, word: str, others: Sequence[str]
    ) -> list[tuple[list[int], list[int], Tensor]]:
        """For each prompt with the word: its images, the word's tokens, the distractors' states."""
        places = {prompt: occurrences(word, prompt) for prompt in self.prompts}
        if not any(places.values()):
            raise _absent(word, self.prompts[0])
        purified = []
        for prompt, found in places.items():
            if found and others:
                images = [image for image, own in enumerate(self.prompts) if own == prompt]
                positions = self.positions(word, images[0])
                # The encoder is causal: what follows a word has no bearing on its state.
                states = self.text.word_states([Phrase(found[0].before, o) for o in others])
                purified.append((images, positions, states))
        return purified


def _absent(word: str, prompt: str) -> UnghostError:
    return UnghostError(
        f"{printable(word, 60)!r} is not in the prompt {printable(prompt, 100)!r}: "
        "give a whole word or phrase of it."
    )
