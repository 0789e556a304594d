"""What is asked of a diffusion model, and the prompt that asks it."""

import re
import unicodedata
from dataclasses import asdict, dataclass
from typing import Any

from unghost._utils.errors import UnghostError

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
class Query:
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
