"""From what a language model writes to checked groups of words."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from unghost._utils.errors import UnghostError

# The groups and their sizes are those of Bilgiç et al. (2026), Section 4.5.
CONFUSERS, CONTEXT, HIERARCHY = "visual_confusers", "co_occurring_context", "semantic_hierarchy"
SIZES = {CONFUSERS: 15, CONTEXT: 15, HIERARCHY: 10}

_GROUP_KEYS = {
    CONFUSERS: "confus",
    CONTEXT: "context|occur",
    HIERARCHY: "hierarch|hypernym|hyponym",
}
_REASONING = re.compile(r"\A.*</(?:think|thinking|reasoning)>|<think>.*", re.DOTALL)
_OBJECT = re.compile(r'\{(?=\s*")')
_MOST_OBJECTS = 100
_TRAILING_COMMA = re.compile(r'(?<=["\]}])\s*,(?=\s*[\]}])')
_MARKER = re.compile(r"\s*(?:\d+[.)]|[-*\u2022]\s)")
_EXPLANATION = re.compile(r"[:(]|\s[-\u2013\u2014]\s|\.\s")
_SEPARATOR = re.compile(r"[,;] *(?:and |or )?")
_ARTICLE = re.compile(r"(?:an?|the) ")
_TERM = re.compile(r"[^\W_]+(?:[ '-][^\W_]+){0,2}")
_LONGEST = 40
_SENTENCE_WORDS = re.compile(r"\b(?:is|are|was|it|they|this|these|that|you|etc|sure|none)\b")


class NoAnswerError(UnghostError):
    """One target went unanswered, and the others may fare better."""


@dataclass(frozen=True)
class Target:
    """A class to ask about. The gloss and synonyms are known where its label states a sense."""

    name: str
    gloss: str = ""
    synonyms: tuple[str, ...] = ()


class Collected:
    """One target's groups, filled over as many answers as it takes."""

    def __init__(self, target: Target) -> None:
        self.groups: dict[str, list[str]] = {group: [] for group in SIZES}
        self._taken = {_stem(name) for name in (target.name, *target.synonyms)}

    def add(self, group: str, items: Iterable[object], up_to: int | None = None) -> None:
        """Keep the items that are short terms, new, and not the target, while there is room."""
        kept = self.groups[group]
        for word in filter(None, map(_term, items)):
            if len(kept) < (up_to or SIZES[group]) and _stem(word) not in self._taken:
                self._taken.add(_stem(word))
                kept.append(word)

    def shortfall(self) -> str:
        """What is lacking, or "" once every group is full."""
        counts = ((len(self.groups[group]), size, group) for group, size in SIZES.items())
        return ", ".join(f"{n} of {size} {group}" for n, size, group in counts if n < size)


def json_groups(text: str) -> dict[str, list[object]]:
    """The groups in the last JSON object that has any: earlier ones are drafts."""
    text = _TRAILING_COMMA.sub("", _REASONING.sub("", text))
    best: dict[str, list[object]] = {}
    reach = 0
    for start in list(_OBJECT.finditer(text))[-_MOST_OBJECTS:]:
        with suppress(ValueError, RecursionError):
            if start.start() >= reach:
                value, end = json.JSONDecoder().raw_decode(text, start.start())
                if groups := _groups(value):
                    best, reach = groups, end
    return best


def listed_items(text: str) -> list[str]:
    """The items of a numbered, bulleted or comma-separated list, without their explanations."""
    items: list[str] = []
    for line in filter(str.strip, _REASONING.sub("", text).split("\n")):
        if marker := _MARKER.match(line):
            items += _SEPARATOR.split(_EXPLANATION.split(line[marker.end() :])[0])
        elif all(map(_term, parts := _SEPARATOR.split(line.strip(" ,;")))):
            items += parts
        elif items and not line.startswith(" "):
            break  # a closing remark, after which a small model drifts to other lists
    return items


def _groups(value: dict[str, Any]) -> dict[str, list[object]]:
    found = {
        group: [w for k, v in value.items() if re.search(pattern, k.lower()) for w in _leaves(v)]
        for group, pattern in _GROUP_KEYS.items()
    }
    return found if any(found.values()) else {}


def _leaves(value: object) -> Iterator[object]:
    """Models like to split the hierarchy into {"hypernyms": [...], "hyponyms": [...]}."""
    if isinstance(value, list):
        yield from value
    elif isinstance(value, dict):
        for item in value.values():
            yield from _leaves(item)


def _term(item: object) -> str | None:
    if not isinstance(item, str):
        return None
    text = unicodedata.normalize("NFC", item).replace("_", " ").replace("\u2019", "'")
    text = re.sub("[\u2010\u2011]", "-", " ".join(text.lower().split())).strip(" .*\"'`")
    text = text[article.end() :] if (article := _ARTICLE.match(text)) else text
    plausible = 1 < len(text) <= _LONGEST and _TERM.fullmatch(text) and not text.isdigit()
    return text if plausible and not _SENTENCE_WORDS.search(text) else None


def _stem(word: str) -> str:
    """The same for "Hot dogs" and "hot-dog", or "puppies" and "puppy"."""
    letters = re.sub(r"[\W_]", "", word.casefold())
    return re.sub(r"(?<=[sxh])es?$|(?<=[^s])s$", "", re.sub("ies$", "y", letters)).rstrip("s")
