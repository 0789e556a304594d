"""Where words stand in a text, and which of its tokens spell them."""

import re
import unicodedata
from collections.abc import Sequence

WORD = re.compile(r"[^\W_]+")


def words_of(text: str) -> list[str]:
    return WORD.findall(text.casefold())


def find_span(text: str, phrase: str) -> tuple[int, int] | None:
    """The first place where the phrase is mentioned."""
    match = phrase_pattern(phrase).search(text)
    return match.span() if match and words_of(phrase) else None


def find_words(text: str, words: str) -> tuple[int, int] | None:
    """Where a user's words stand, in any script and with their signs: "C++", "5%".

    As they are spelt, or else as `find_span` has them, or else among letters that no space parts.
    """
    if not (words := words.strip().strip(' .,;:!?"“”') or words.strip()):
        return None
    forms = (words, *(unicodedata.normalize(form, words) for form in ("NFC", "NFD")))
    found = re.finditer("|".join(map(re.escape, forms)), text, re.IGNORECASE)
    spans = [match.span() for match in found]

    def first_unless_cutting(letters: str) -> tuple[int, int] | None:
        def cuts(at: int) -> bool:
            pair = text[max(at - 1, 0) : at + 1]
            is_mark = len(pair) == 2 and unicodedata.category(pair[1]).startswith("M")
            return is_mark or bool(re.fullmatch(letters * 2, pair))

        return next((span for span in spans if not any(map(cuts, span))), None)

    # `find_span` passes over signs, and over marks such as Hindi's vowels.
    loosely = find_span(text, words) if re.fullmatch(r"[\w\s'\u2019.,-]+", words) else None
    return first_unless_cutting(r"[^\W_]") or loosely or first_unless_cutting("[A-Za-z0-9]")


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
