"""Whose body a part belongs to. Asked about "a head" alone, a model denies a bird's."""

from collections.abc import Iterator

from unghost.chat.grammar import Chunk
from unghost.chat.words import Word

_POSSESSIVE = frozenset({"its", "his", "her", "their"})
_HAVING = frozenset({"has", "have", "having", "with"})
_PERSON = Word(text="person", classes=frozenset({"thing", "living"}))


class Owners:
    """Reads an answer's clauses in order."""

    def __init__(self) -> None:
        self._topic: Word | None = None  # what a pronoun stands for

    def read(self, clause: list[Chunk]) -> Iterator[tuple[Word, Word | None]]:
        """Each part of a body, and its owner if the words name one."""
        wholes: list[Word] = []
        padded, having = [Chunk(), Chunk(), *clause, Chunk(), Chunk()], False
        opening = True  # until the clause has named something
        for i, chunk in enumerate(clause):
            having |= chunk.head.lower in _HAVING
            whole = chunk.head if _is_whole(chunk) else None
            if opening and chunk.head.lower in ("he", "she", "it", "they"):
                whole = self._referent(chunk.head)
            if whole:
                wholes.append(whole)
                self._topic = whole if opening else self._topic
            elif chunk.role == "noun" and chunk.head.has("body-part"):
                yield chunk.head, _beside(*padded[i : i + 5]) or self._owner(chunk, wholes, having)
            opening &= not (whole or chunk.head.has("body-part", "relative"))

    def _owner(self, part: Chunk, wholes: list[Word], having: bool) -> Word | None:
        living = next((whole for whole in wholes if whole.has("living")), None)
        if part.determiner.lower in ("his", "her"):
            return living or self._referent(part.determiner)
        if having or part.determiner.lower in _POSSESSIVE:
            return living or (wholes[0] if wholes else self._topic)
        # "The tail is long" goes on about an animal, but "a phone and a hand" does not.
        goes_on = part.determiner.has("definite") and not wholes
        return self._topic if goes_on and self._topic and self._topic.has("living") else None

    def _referent(self, pronoun: Word) -> Word | None:
        is_someone = pronoun.lower in ("he", "she", "his", "her")
        is_living = self._topic and self._topic.has("living")
        return _PERSON if is_someone and not is_living else self._topic


def _beside(earlier: Chunk, before: Chunk, part: Chunk, after: Chunk, later: Chunk) -> Word | None:
    """As in "a bird's head", "a table with long legs" and "the legs of a horse"."""
    is_with = before.head.lower == "with" and part.determiner.lower in ("", "a", "an")
    if (is_with or before.head.text == "'s") and _is_whole(earlier):
        return earlier.head
    return later.head if after.head.lower == "of" and _is_whole(later) else None


def _is_whole(chunk: Chunk) -> bool:
    head = chunk.head
    is_thing = chunk.role == "noun" and head.has("thing", "unknown")
    return is_thing and not head.has("body-part", "unjudged")
