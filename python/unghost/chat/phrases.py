"""The words of an answer that claim something visible."""

import re
from dataclasses import dataclass

from unghost.data.lexicon import lexicon


@dataclass(frozen=True)
class Mention:
    start: int
    end: int
    claim: str  # what must be in the photo if the words are true, with no article
    subject: str  # the thing alone, without its attributes
    plural: bool


def mentions(answer: str) -> list[Mention]:
    words = re.finditer(r"[^\W\d_]{3,}", answer)
    return [mention_of(answer, *w.span()) for w in words if lexicon().senses(w[0])[0]]


def mention_of(answer: str, start: int, end: int) -> Mention:
    text = answer[start:end]
    return Mention(start, end, text, text, text.endswith("s"))


def with_article(noun_phrase: str) -> str:
    return f"{'an' if noun_phrase[0] in 'aeiou' else 'a'} {noun_phrase}"
