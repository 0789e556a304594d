"""A pipeline's text side: a word's prompt, where its tokens lie, and the states of those."""

import re
import unicodedata
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from unghost._utils.errors import UnghostError
from unghost._utils.loops import batched, progress, shared_length
from unghost._utils.text import printable
from unghost.models.checkpoints import quiet_transformers
from unghost.models.probing import Stamp
from unghost.models.runtime import evaluating, plain_computation

_LETTER = r"[^\W_]"


@dataclass(frozen=True)
class KeyProjection:
    mode: str
    beta: float
    max_atoms: int
    max_cosine: float | None

    def among(self, distractors: int) -> dict[str, Any]:
        """As options of `ops.cross_attention`, which has a limit on `max_atoms`."""
        return asdict(self) | {"max_atoms": min(self.max_atoms, distractors)}


@dataclass(frozen=True)
class Phrase:
    """A word at one place in a prompt."""

    before: str
    word: str
    after: str = ""

    @property
    def prompt(self) -> str:
        return self.before + self.word + self.after


@dataclass(frozen=True)
class WordQuery:
    word: str
    template: str
    distractors: tuple[str, ...] = ()

    def phrase(self, word: str) -> Phrase:
        if self.template.count("{}") != 1:
            raise UnghostError(f"The template {self.template!r} must hold {{}} exactly once.")
        before, _, after = self.template.partition("{}")
        return Phrase(before, word, after)

    def in_prompt(self, projection: KeyProjection | None) -> list[Phrase]:
        """The target, then the distractors that share its prompt."""
        target = self.phrase(self.word)
        if projection is None or projection.mode != "sequential":
            return [target]
        places, prompt = [(len(target.before), self.word)], target.prompt
        for word in self.distractors[: projection.max_atoms]:
            places.append((len(prompt) + 2, word))
            prompt += f", {word}"
        return [Phrase(prompt[:at], word, prompt[at + len(word) :]) for at, word in places]

    def on_their_own(self, projection: KeyProjection | None) -> list[Phrase]:
        """The distractors that each get a prompt."""
        if projection is None or projection.mode == "sequential":
            return []
        return [self.phrase(word) for word in self.distractors]


def occurrences(word: str, prompt: str) -> list[Phrase]:
    """Where a word or phrase stands whole in the prompt, in any case and spacing."""
    parts = map(re.escape, unicodedata.normalize("NFC", word).split())
    return _matches(rf"(?<!{_LETTER})" + r"\s+".join(parts) + f"(?!{_LETTER})", prompt)


def words_of(prompt: str) -> list[Phrase]:
    return _matches(f"{_LETTER}+(?:['\u2019]{_LETTER}+)*", prompt)


def _matches(pattern: str, prompt: str) -> list[Phrase]:
    prompt = unicodedata.normalize("NFC", prompt)  # as the tokenizer does
    found = re.finditer(pattern, prompt, re.IGNORECASE)
    return [Phrase(prompt[: each.start()], each[0], prompt[each.end() :]) for each in found]


MOST_CACHED = 16_384  # 128 MiB of SDXL's states
_BATCH = 32
_FEWEST_WITH_PROGRESS = 100


class Text:
    def __init__(self, pipeline: Any, xl: bool, **options: Any) -> None:
        """`options` go to the pipeline's `encode_prompt`."""
        self._pipeline, self._xl, self._options = pipeline, xl, options
        self._cache: OrderedDict[Phrase, Tensor] = OrderedDict()
        self._stamp: Stamp | None = None

    @property
    def window(self) -> int:
        return int(self._pipeline.tokenizer.model_max_length)

    def length(self, prompt: str) -> int:
        """In tokens, with the start and end markers."""
        return len(self._tokens(prompt)) + 2

    def span(self, phrase: Phrase) -> range:
        """The positions of the word's tokens, which may lie beyond the window."""
        # Whatever the context's own tokens do not account for. Unlike character offsets, this
        # also holds for slow tokenizers and for textual inversion's added tokens.
        whole = self._tokens(phrase.prompt)
        start = shared_length(whole, self._tokens(phrase.before))
        tail = shared_length(reversed(whole[start:]), reversed(self._tokens(phrase.after)))
        return range(1 + start, 1 + len(whole) - tail)

    def fits(self, span: range) -> bool:
        return span.stop < self.window  # the last position is the end marker's

    def visible_span(self, phrase: Phrase) -> range:
        span, word = self.span(phrase), printable(phrase.word, 60)
        if not span:
            raise UnghostError(f"{word!r} has no tokens: give a word.")
        if not self.fits(span):
            raise UnghostError(
                f"{word!r} ends at token {span.stop - 1} of its prompt, and the text window holds "
                f"{self.window - 2}: shorten the prompt."
            )
        return span

    def encode(self, prompts: Sequence[str]) -> tuple[Tensor, Tensor | None]:
        """States [prompts, window, width], and SDXL's pooled embeddings."""
        pipeline, device = self._pipeline, self._pipeline._execution_device
        with plain_computation(device), evaluating(self._encoders()), quiet_libraries():
            # Through the class: a trace watches the calls made on the instance.
            encoded = type(pipeline).encode_prompt(
                pipeline,
                prompt=list(prompts),
                device=device,
                num_images_per_prompt=1,
                do_classifier_free_guidance=False,
                **self._options,
            )
        return encoded[0], encoded[2] if self._xl else None

    def word_states(self, phrases: Sequence[Phrase]) -> Tensor:
        """Each word's mean state in its own prompt: float32 [phrases, width], on the CPU."""
        found = {phrase: self._cache[phrase] for phrase in phrases if phrase in self._cache}
        new = [phrase for phrase in dict.fromkeys(phrases) if phrase not in found]
        spans = {phrase: self.visible_span(phrase) for phrase in new}
        show = len(new) >= _FEWEST_WITH_PROGRESS
        with progress("Encoding distractors", len(new), show=show) as advance:
            for batch in batched(new, _BATCH):
                states, _ = self.encode([phrase.prompt for phrase in batch])
                for phrase, state in zip(batch, states, strict=True):
                    found[phrase] = mean_state(state, spans[phrase]).cpu()
                advance(len(batch))
        for phrase, state in found.items():
            self._cache[phrase] = state
            self._cache.move_to_end(phrase)
        while len(self._cache) > MOST_CACHED:
            self._cache.popitem(last=False)
        return torch.stack([found[phrase] for phrase in phrases])

    def _tokens(self, text: str) -> list[int]:
        tokenizer = self._pipeline.tokenizer
        if any(token.endswith("_1") for token in tokenizer.added_tokens_encoder):
            text = self._pipeline.maybe_convert_prompt(text, tokenizer)  # one word, many vectors
        return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def _encoders(self) -> nn.Module:
        parts = ("text_encoder", "text_encoder_2") if self._xl else ("text_encoder",)
        return nn.ModuleList(getattr(self._pipeline, part) for part in parts)

    def modules(self) -> list[nn.Module]:
        return list(self._encoders().modules())

    def probe(self) -> list[Tensor]:
        return [self.encode(["a photo of a quick brown fox"])[0]]

    def keep_only_for(self, stamp: Stamp) -> None:
        """Forget the words' states if the encoders have changed."""
        if not stamp.matches(self._stamp):
            self._cache.clear()
            self._stamp = stamp


def mean_state(states: Tensor, span: range) -> Tensor:
    """Keys are linear in states, so the key of this mean is the mean of the span's keys."""
    return states[span.start : span.stop].float().mean(0)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    from diffusers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with quiet_transformers():
            yield
    finally:
        logging.set_verbosity(verbosity)
