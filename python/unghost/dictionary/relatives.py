"""What a prompt's words say of it: its kinds, and what it could be mistaken for.

A rival is never a synonym, a kind, a broader word, a part or a whole of anything that the prompt
names, since the same pixels may rightly be both.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import cache, lru_cache
from itertools import accumulate, chain, islice, permutations, takewhile
from typing import NamedTuple

import numpy as np

from unghost.data.lexicon import Sense, lexicon
from unghost.dictionary.vocabulary import default_vocabulary

MOST_NEIGHBOURS = 12  # each costs a text embedding
SMALL_GROUP = 10  # its members are as alike as things get
# Groups, by their number of senses. The largest that holds look-alikes is that of all implements;
# a larger one would make a kitchen the rival of an oven.
_LARGEST_GROUP = 6000
LARGEST_NEIGHBOURHOOD = 250  # all dogs; farther words are not worth their embeddings
_LARGEST_FAMILY = 40  # a broader word is no neighbour, since it scores on everything
_MOST_WORDS = 64  # about a text window
_LONGEST_NAME, _LONGEST_RECOLOURED = 4, 24  # in words
# The first of each is the one that stands as a rival. The others are too like it to be its rivals.
_SHADES = """
    black white gray/grey/silver red/maroon orange yellow/gold/golden green blue/navy/turquoise
    purple/violet pink brown/beige/tan
"""
COLOURS = tuple(tuple(family.split("/")) for family in _SHADES.split())
_COLOUR = {name: family for family in COLOURS for name in family}
_WORD = re.compile(r"\w+(?:[-.]\w+)*(?:['\u2019]s\b)?")
_OWNER = re.compile(r"['\u2019]s$")
_OPENING = re.compile(r"^((an?|the) )?((photo|picture|image) of )?((an?|the|some) )?")
_FUNCTION_WORDS = """
    a an the and or of in on at by with without near under over behind beside from that who which
    is are
"""
_ENDS_SUBJECT = frozenset(_FUNCTION_WORDS.split())


class Role(IntEnum):
    """What a word of the vocabulary is to a prompt."""

    UNRELATED = 0
    OVERLAPPING = 1  # broader than it, a part of it, or its whole
    KIND = 2  # or a synonym
    BODY = 3  # which it is a body part of


class Usage(Enum):
    """How strictly a prompt is meant, as against its neighbours."""

    EVERYDAY = auto()  # loosely: a worktable passes for a dining table
    SPECIALIST = auto()  # to the letter: who asks for a black stork does not mean any stork
    PHRASE = auto()  # it is no name


class _Noun(NamedTuple):
    span: range  # of the phrase's words
    usual: tuple[Sense, ...]
    possible: tuple[Sense, ...]  # with the usual ones


class _Phrase(NamedTuple):
    words: tuple[str, ...]
    nouns: tuple[_Noun, ...]
    head: _Noun | None  # what the phrase is about

    @property
    def is_name(self) -> bool:
        """It is its head and no more: "dog" and "hot dog", but not "small dog"."""
        return self.head is not None and len(self.head.span) == len(self.words)


@dataclass(frozen=True)
class Relatives:
    roles: np.ndarray  # of each word of the vocabulary
    groups: np.ndarray  # the size of the smallest group that holds the prompt and that word
    akin: np.ndarray  # the words that may be rivals, as indices
    neighbours: dict[str, int]  # other rivals, each with the size of that group
    _phrase: _Phrase

    @property
    def usage(self) -> Usage:
        if self._phrase.head is None or not self._phrase.is_name:
            return Usage.PHRASE
        sense = self._phrase.head.usual[0]
        is_common = sense in _vocabulary().senses or lexicon().familiarity(sense)[0]
        return Usage.EVERYDAY if is_common else Usage.SPECIALIST

    def admits(self, distractor: str) -> bool:
        """Whether a word that the user gave may be a rival. It is, unless it plainly overlaps."""
        own, other = self._phrase, _parse(distractor)
        if own.head is None or other.head is None or not (own.is_name or other.is_name):
            return True  # such as "red car" and "blue car"
        pairs = ((a, b) for a in own.head.usual for b in other.head.usual)
        return not any(lexicon().overlap(*pair) for pair in pairs)

    def group_with(self, word: str) -> int:
        """The smallest group that holds both; if either is unknown, they may be close."""
        own, other = self._phrase.head, _parse(word).head
        if own is None or other is None:
            return SMALL_GROUP
        shared = _broader(own.usual) & _broader(other.usual)
        return min(map(lexicon().size, shared), default=_LARGEST_GROUP)


@lru_cache(2**13)
def relatives(prompt: str, nearest: str) -> Relatives:
    """If the lexicon has none of its nouns, it is taken for a kind of the word `nearest` to it."""
    phrase, vocabulary = _parse(prompt), _vocabulary()
    head = phrase.head or _parse(nearest).head
    assert head is not None
    others = [noun for noun in phrase.nouns if noun != head]
    stated = [sense for noun in others for sense in noun.usual]

    roles = np.full(len(vocabulary.names), Role.UNRELATED, np.int8)
    roles[vocabulary.overlapping([*head.usual, *stated])] = Role.OVERLAPPING
    if _is_a(head.usual, "body part"):
        bodies = stated or lexicon().wholes(head.usual[0])
        roles[vocabulary.kinds(s for s in bodies if _is_a([s], "organism"))] = Role.BODY
    if phrase.is_name:
        roles[vocabulary.kinds(head.usual)] = Role.KIND
        for i in vocabulary.kinds(head.possible):  # a "computer mouse" is a "mouse" too
            if default_vocabulary()[i].split()[-1] == phrase.words[-1]:
                roles[i] = Role.KIND

    groups = _groups(head)
    may_rival = groups < _LARGEST_GROUP
    may_rival[vocabulary.overlapping(s for noun in (head, *others) for s in noun.possible)] = False
    may_rival[[vocabulary.names[word] for word in phrase.words if word in vocabulary.names]] = False
    akin = np.flatnonzero(may_rival).astype(np.int16)
    neighbours = dict(islice(_rivals(prompt, phrase), MOST_NEIGHBOURS))
    return Relatives(roles, groups, akin, neighbours, phrase)


def _groups(noun: _Noun) -> np.ndarray:
    table, vocabulary = lexicon(), _vocabulary()
    groups = np.full(len(vocabulary.names), _LARGEST_GROUP, np.int16)
    if _is_a(noun.usual, "person"):  # a doctor may be a woman, an athlete and a bride at once
        for own, other in permutations(("male person", "female person")):
            if _is_a(noun.usual, own):
                groups[vocabulary.kinds(table.senses(other)[0])] = SMALL_GROUP
        return groups
    for group in sorted(_broader(noun.usual), key=table.size, reverse=True):
        groups[vocabulary.kinds([group])] = min(table.size(group), _LARGEST_GROUP)
    return groups


def _rivals(prompt: str, phrase: _Phrase) -> Iterator[tuple[str, int]]:
    """Those that the vocabulary lacks."""
    if phrase.head and phrase.is_name:
        for name, group, common in _neighbours(phrase.head):
            if not common and name not in phrase.words:
                yield name, group
        return
    names = [noun for noun in phrase.nouns if len(noun.span) > 1 or noun == phrase.head]
    free = (word for i, word in enumerate(phrase.words) if not any(i in n.span for n in names))
    colours = [word for word in free if word in _COLOUR]
    if len(colours) == 1 and len(phrase.words) <= _LONGEST_RECOLOURED:
        yield from _recoloured(prompt, phrase, colours[0])


def _recoloured(prompt: str, phrase: _Phrase, colour: str) -> Iterator[tuple[str, int]]:
    """The same thing in other colours, then other things in the same colour."""
    after = range(phrase.words.index(colour) + 1, len(phrase.words))
    described = list(takewhile(lambda i: phrase.words[i] not in _ENDS_SUBJECT, after))
    if any(n.span[-1] in described and _is_a(n.usual, "person") for n in phrase.nouns):
        return  # a person's colour is a race, and most of the others would be slurs
    alone = re.compile(rf"(?i)(?<![\w-]){colour}(?![\w-])")  # not the one in "red-haired"
    for family in COLOURS:
        if colour not in family:
            yield alone.sub(family[0], prompt, count=1), SMALL_GROUP
    if phrase.head is not None and phrase.words[: phrase.head.span.start] == (colour,):
        yield from ((f"{colour} {name}", group) for name, group, _ in _neighbours(phrase.head))


def _neighbours(noun: _Noun) -> Iterator[tuple[str, int, bool]]:
    """Siblings, then cousins: the name, the size of the group, and if the vocabulary has it."""
    if _is_a(noun.usual, "person") or _is_a(noun.usual, "body part"):
        return  # WordNet's words for these overlap, and some are not polite
    table, rings = lexicon(), defaultdict[tuple[int, int], list[tuple[Sense, int]]](list)
    above, passed = list(noun.usual[:1]), set(noun.usual[:1])

    def step(senses: list[Sense], links: Callable[[Sense], list[Sense]]) -> list[Sense]:
        new = [sense for sense in dict.fromkeys(chain(*map(links, senses))) if sense not in passed]
        passed.update(new)
        return new

    for up in (1, 2, 3):
        above = [s for s in step(above, table.parents) if table.size(s) <= LARGEST_NEIGHBOURHOOD]
        for group in sorted(above, key=table.size):
            below = [group]
            for down in (1, 2, 3):
                below = step(below, table.children)
                rings[up + down, up] += [(sense, table.size(group)) for sense in below]
    for _, ring in sorted(rings.items()):
        for sense, size in sorted(ring, key=lambda each: table.familiarity(each[0]), reverse=True):
            name, common = table.name(sense), sense in _vocabulary().senses
            narrow = common or table.size(sense) <= _LARGEST_FAMILY
            apart = not any(table.overlap(sense, own) for own in noun.usual)
            if name and narrow and apart and sense not in noun.possible:
                yield name, size, common


@lru_cache(2**15)
def _parse(text: str) -> _Phrase:
    clauses = [_WORD.findall(each) for each in _OPENING.sub("", text.casefold()).split(",")]
    listed = list(chain(*clauses))[:_MOST_WORDS]
    # No name runs over a comma: "dog, grass" is not the weed called dog grass.
    starts = [0, *accumulate(map(len, clauses))]
    nouns, stop = list[_Noun](), len(listed)
    while stop:  # from the end, where English has its nouns; the longest name first
        first = max(stop - _LONGEST_NAME, *(start for start in starts if start < stop))
        spans = (range(start, stop) for start in range(first, stop))
        noun = next(filter(None, (_noun(listed, span) for span in spans)), None)
        nouns += [noun] if noun else []
        stop = noun.span.start if noun else stop - 1
    ends = (i for i, word in enumerate(listed) if word in _ENDS_SUBJECT)
    end = next((i for i in ends if not any(i in noun.span for noun in nouns)), len(listed))
    for noun in nouns:  # "woman cooking" is about a woman, and "oil painting" about a painting
        if (after := noun.span.stop) < end and listed[after].endswith("ing"):
            end = after if _is_a(noun.usual, "organism") else end
    head = next(iter([noun for noun in nouns if noun.span.stop <= end] or nouns[::-1]), None)
    if head:  # the hood of a car is not the one that is worn
        around = _broader(sense for noun in nouns if noun != head for sense in noun.usual)
        if parts := tuple(s for s in head.possible if lexicon().wholes(s) & around):
            nouns[nouns.index(head)] = head = head._replace(usual=parts)
    return _Phrase(tuple(_OWNER.sub("", word) for word in listed), tuple(nouns), head)


def _noun(listed: list[str], span: range) -> _Noun | None:
    words = listed[span.start : span.stop]
    if words[0] in _ENDS_SUBJECT or words[-1] in _ENDS_SUBJECT:
        return None
    if len(words) == 1 and words[0] in _COLOUR and span.stop < len(listed):
        return None
    usual, other = lexicon().senses(_OWNER.sub("", " ".join(words)))
    usual = usual or other[:1]
    if not usual or (len(words) == 2 and _only_coloured(words[0], words[1], usual)):
        return None
    return _Noun(span, tuple(usual), tuple(usual + other))


def _only_coloured(colour: str, noun: str, senses: list[Sense]) -> bool:
    """Storks are named by their colours. But a black cat is a cat, though WordNet has a marten."""
    if colour not in _COLOUR or colour == "orange" or noun not in _vocabulary().names:
        return False
    table, others = lexicon(), (name for name in _COLOUR if name not in _COLOUR[colour])
    named = _broader(sense for name in others for sense in table.senses(f"{name} {noun}")[0])
    return all(table.size(group) > _LARGEST_FAMILY for group in named & _broader(senses))


def _is_a(senses: Iterable[Sense], name: str) -> bool:
    return lexicon().senses(name)[0][0] in _broader(senses)


def _broader(senses: Iterable[Sense]) -> frozenset[Sense]:
    return frozenset().union(*map(lexicon().broader, senses))


class _Vocabulary:
    """Its words' indices, by their places in the lexicon."""

    def __init__(self) -> None:
        table = lexicon()
        self.names = {word: i for i, word in enumerate(default_vocabulary())}
        self.senses: dict[Sense, list[int]] = defaultdict(list)
        self._under: dict[Sense, list[int]] = defaultdict(list)
        self._parts: dict[Sense, list[int]] = defaultdict(list)
        self._parts_under: dict[Sense, list[int]] = defaultdict(list)
        for word, i in self.names.items():
            own = table.senses(word)[0]
            wholes = frozenset().union(*map(table.wholes, own))
            for index, senses in (
                (self.senses, own),
                (self._under, _broader(own)),
                (self._parts, wholes),
                (self._parts_under, _broader(wholes)),
            ):
                for sense in senses:
                    index[sense].append(i)

    def kinds(self, senses: Iterable[Sense]) -> list[int]:
        return _found(self._under, senses)

    def overlapping(self, senses: Iterable[Sense]) -> list[int]:
        """As `Lexicon.overlap` with each word would find."""
        own = frozenset(senses)
        around = own.union(*map(lexicon().wholes, own))
        nested = self.kinds(around) + _found(self.senses, _broader(around))
        return nested + _found(self._parts_under, own) + _found(self._parts, _broader(own))


def _found(index: dict[Sense, list[int]], senses: Iterable[Sense]) -> list[int]:
    return [i for sense in senses for i in index.get(sense, ())]


@cache
def _vocabulary() -> _Vocabulary:
    return _Vocabulary()
