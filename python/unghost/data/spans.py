"""Where words stand in a text, and which of its tokens spell them."""

import re
from collections.abc import Sequence

WORD = re.compile(r"[^\W_]+")


def words_of(text: str) -> list[str]:
    return WORD.findall(text.casefold())


def find_span(text: str, phrase: str) -> tuple[int, int] | None:
    """The first place where the phrase is mentioned."""
    match = phrase_pattern(phrase).search(text)
    return match.span() if match and words_of(phrase) else None


def phrase_pattern(phrase: str) -> re.Pattern[str]:
    """The phrase or its plural as whole words, however they are joined: hot dog, hotdogs."""
    spelt = r"[\W_]*".join(map(re.escape, WORD.findall(phrase)))
    if re.search(r"[^aeiou]y$", spelt):
        spelt = spelt[:-1] + "(?:y|ies)"
    else:
        spelt += "(?:e?s)?" if re.search(r"(?:[sxzo]|[cs]h)$", spelt) else "s?"
    return re.compile(rf"(?<![^\W_]){spelt}(?![^\W_])", re.IGNORECASE)


def tokens_in(pieces: Sequence[str], span: tuple[int, int]) -> list[int]:
    """The tokens that overlap a span of their joined text."""
    chosen, start = [], 0
    for i, piece in enumerate(pieces):
        # A token that holds only the first bytes of a character has an empty piece.
        if start < span[1] and start + max(len(piece), 1) > span[0]:
            chosen.append(i)
        start += len(piece)
    return chosen
