"""A sentence's clauses, as noun groups, verbs and the small words between them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from unghost.chat.words import ATTRIBUTE, GRAMMATICAL, NOUN, Word, gerund

_NOTHING = Word()
_LONGEST_GROUP = 12
_LONGEST_SUBJECT = 8  # in chunks: "the man in the red shirt"


@dataclass(frozen=True)
class Chunk:
    role: Literal["noun", "verb", "other"] = "other"
    words: list[Word] = field(default_factory=lambda: [_NOTHING])
    determiner: Word = _NOTHING

    @property
    def head(self) -> Word:
        return self.words[-1]

    @property
    def is_finite(self) -> bool:
        """Whether it is the verb of a clause: "is" and "runs", but not "running"."""
        is_verb = self.role == "verb" or (self.role == "other" and self.head.has("be", "auxiliary"))
        return is_verb and not self.head.has("ing", "past")


def clauses(sentence: list[Word]) -> Iterator[list[Chunk]]:
    found = chunks(sentence)
    clause: list[Chunk] = []
    has_verb = False
    for i, chunk in enumerate(found):
        joins = chunk.head.has("conjunction") or chunk.head.lower == "that"
        ahead = found[i + 1 : i + _LONGEST_SUBJECT]
        if chunk.head.has("clause") or (joins and has_verb and _opens_a_clause(ahead)):
            yield clause
            clause, has_verb = [], False
        clause.append(chunk)
        has_verb |= chunk.is_finite
    yield clause


def _opens_a_clause(ahead: list[Chunk]) -> bool:
    if not ahead or not (ahead[0].role == "noun" or ahead[0].head.has("pronoun")):
        return False
    ends = (c for c in ahead if c.is_finite or c.head.has("conjunction", "clause", "relative"))
    return next(ends, Chunk()).is_finite


def chunks(sentence: list[Word]) -> list[Chunk]:
    words = [*sentence, _NOTHING, _NOTHING]
    found: list[Chunk] = []
    i, determiner, before, has_verb = 0, _NOTHING, Chunk(), False
    while i < len(sentence):
        word, after = words[i], words[i + 1]
        if word.lower in ("'s", "'") and before.role == "noun":
            if not after.has("determiner", "action"):
                word = Word(word.start, word.end, "'s", frozenset({"definite"}))
        elif word.lower == "can" and (determiner.text or after.lower == "of"):
            word = words[i] = Word(word.start, word.end, word.text, frozenset({"thing"}))
        is_relative = word.has("relative") and (before.role != "other" or after.has("determiner"))
        if word.has("determiner", "definite") and not is_relative and _is_nominal(after, word):
            if word.has("denial") or word.text == "'s":
                found.append(Chunk("other", [word]))
            determiner, i = (determiner if determiner.has("definite") else word), i + 1
            continue
        if not determiner.text and _is_verb(word, before, after):
            chunk = Chunk("verb", [word])
        elif _is_nominal(word) and (determiner.text or not word.has("adverb")):
            chunk = Chunk("noun", _group(words, i, determiner, has_verb), determiner)
        else:
            chunk = Chunk("other", [word])
        found.append(chunk)
        i += len(chunk.words)
        if chunk.role != "other" or not word.has("adverb"):
            determiner, before = _NOTHING, chunk
            has_verb = chunk.is_finite or (has_verb and not word.has("clause", "conjunction"))
    return found


def _is_nominal(word: Word, determiner: Word = _NOTHING) -> bool:
    if determiner.text and (word.has("determiner", "adverb", "quote") or word.lower == "can"):
        return True
    content = word.has(*NOUN, *ATTRIBUTE, "adjective", "verb", "past")
    return content and not word.has(*GRAMMATICAL)


def _is_verb(word: Word, before: Chunk, after: Word) -> bool:
    """Of a word that no determiner precedes."""
    if not word.has("verb", "past") or word.has(*GRAMMATICAL):
        return False
    last = before.head
    if before.role == "noun" or last.has("relative", "pronoun"):
        return True
    if word.has(*ATTRIBUTE, "adjective") and not word.has("action") and not after.has("determiner"):
        return False
    if word.has("ing", "past"):
        return not word.has("thing") or (last.has("be") and bool(gerund(word.lower)))
    if after.has("determiner") or not word.has(*NOUN):
        return True
    if last.lower == "to" or (last.has("auxiliary") and not last.lower.startswith("ha")):
        return word.has("usually-verb") and not word.has("s")
    is_action = word.has("usually-verb") and bool(gerund(word.lower))
    return last.has("conjunction") and is_action and after.has("preposition")


def _group(words: list[Word], start: int, determiner: Word, has_verb: bool) -> list[Word]:
    """The modifiers and nouns from `start` on: "black and white soccer ball"."""
    end = start + 1
    while end - start < _LONGEST_GROUP:
        last, word, after = words[end - 1 : end + 2]
        is_modifier = last.has("colour") or not last.has(*NOUN)
        if is_modifier and word.lower in (",", "and"):
            step = 2 if after.lower == "and" else 1
            joined = words[end + step]
            if not joined.has(*(["colour"] if last.has(*NOUN) else [*ATTRIBUTE, "adjective"])):
                break
            end += step + 1
        elif _is_nominal(word) and _continues(last, word, after, determiner, has_verb):
            end += 1
        else:
            break
    return words[start:end]


def _continues(last: Word, word: Word, after: Word, determiner: Word, has_verb: bool) -> bool:
    """Whether `word` belongs to the noun group that has reached `last`."""
    if not last.has(*NOUN):
        return word.has("thing") or not (word.has("ing") and after.has("determiner", "preposition"))
    if last.has(*ATTRIBUTE) and word.has(*ATTRIBUTE):
        return True
    if last.has("plural") or not word.has(*NOUN):
        return False
    if word.has("ing", "past"):
        acts = last.has("living") or after.has("determiner")
        return word.has("thing", "unjudged") and not acts
    if not word.has("s"):
        acts = last.has("living") and word.has("usually-verb") and bool(gerund(word.lower))
        return not acts and not (word.has("verb") and after.has("one", "definite"))
    # A plural or a verb: "the tree leaves", "the train leaves".
    if determiner.has("one") or after.has("determiner"):
        return False
    if determiner.has("many") or after.has("be", "auxiliary") or has_verb:
        return True
    if last.has("living") or not word.has("thing"):
        return False
    return not determiner.text or not (word.has("usually-verb") or after.has("thing"))
