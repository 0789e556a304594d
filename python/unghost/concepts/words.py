"""From the model's text and tokens to phrases, concept names, and the words for a vector."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from importlib.resources import files

from torch import Tensor

from unghost.data.spans import WORD, words_of
from unghost.models.lvlm import LVLM

_TOP_TOKENS = 50
_VECTORS_AT_ONCE = 64  # each has a logit for the whole vocabulary
# Stop words that are none here: "t-shirt", and the "can" that ends "trash can".
_PART_OF_A_NAME = re.compile(r"[^\W_]-[^\W_]|(?<=[^\W_] )can(?=\s*(?:[,.;]|$))", re.IGNORECASE)
_MOST_PIECES = 4
_MOST_WORDS = 3
_NUMBERS = re.compile(r"^\d+ | \d+$")  # of a numbered list, or counts
_IRREGULAR = {"people": "person", "men": "man", "women": "woman", "children": "child"}
_PLURAL_ENDINGS = (
    ("s", ""),
    # Only these take "es": "kites" are not kits.
    *((f"{end}es", end) for end in ("s", "x", "z", "ch", "sh", "o")),
    ("ies", "y"),
    ("ves", "f"),
    ("ives", "ife"),
)
_BACKDROPS = {"background", "backgrounds", "backdrop", "backdrops"}
_NOT_PLURALS = {"glasses", "shorts", "pants", "news", "woods"}


@cache
def _stopwords() -> frozenset[str]:
    lines = files("unghost.concepts").joinpath("stopwords.txt").read_text("utf-8").splitlines()
    return frozenset(w for line in lines if not line.startswith("#") for w in line.split())


def phrase_spans(text: str) -> Iterator[tuple[int, int]]:
    """The runs of words between stop words and punctuation: "a [red bus] on the [road]"."""
    start = end = -1
    for word in WORD.finditer(text):
        if word[0].casefold() in _stopwords() and not _PART_OF_A_NAME.match(text, word.start()):
            continue
        if start >= 0 and text[end : word.start()] not in (" ", "-"):
            yield start, end
            start = -1
        start, end = word.start() if start < 0 else start, word.end()
    if start >= 0:
        yield start, end


def named(answer: str, *, cut_short: bool = False) -> list[str]:
    """The names in a list, or in the sentence that a small model writes in its place."""
    spans = list(phrase_spans(answer))
    if cut_short and spans and spans[-1][1] == len(answer.rstrip()):
        spans.pop()
    phrases = (
        _NUMBERS.sub("", answer[start:end].casefold().replace("-", " ")) for start, end in spans
    )
    return [
        phrase
        for phrase in phrases
        if len(phrase.split()) <= _MOST_WORDS and sum(map(str.isalpha, phrase)) > phrase.isascii()
    ]


def is_repeating(answer: str) -> bool:
    names = named(answer, cut_short=True)
    return len(names) - len(set(names)) >= 3


def is_backdrop(name: str) -> bool:
    """Beside any region, a model says yes to these, even if it does not on an empty picture."""
    return not _BACKDROPS.isdisjoint(name.split())


def vocabulary(per_image: Sequence[Collection[str]], most: int) -> dict[str, set[int]]:
    """The most frequent names, each with the images that it was given to."""
    seen = {name for names in per_image for name in names}
    merged = {name: _singular(name, seen) for name in sorted(seen)}
    # "hot dog" and "hotdog" become whichever is commoner.
    counts = Counter(merged[name] for names in per_image for name in set(names))
    spelling = {n.replace(" ", ""): n for n in sorted(counts, key=lambda n: (counts[n], n))}
    images: dict[str, set[int]] = {}
    for i, names in enumerate(per_image):
        for name in names:
            images.setdefault(spelling[merged[name].replace(" ", "")], set()).add(i)
    return {
        name: images[name] for name in sorted(images, key=lambda n: (-len(images[n]), n))[:most]
    }


def _singular(name: str, seen: Collection[str]) -> str:
    """Only a singular that the model also used: no rule can tell "bus" from "cups"."""
    if name in _IRREGULAR or name in _NOT_PLURALS or name.endswith("ss"):
        return _IRREGULAR.get(name, name)
    forms = (name.removesuffix(old) + new for old, new in _PLURAL_ENDINGS if name.endswith(old))
    return next((form for form in forms if form in seen), name)


def grounded_words(model: LVLM, vectors: Tensor, names: Sequence[str]) -> list[list[str]]:
    """Each vector's likeliest tokens under the model's output head, as clean words."""
    ranked = []
    for logits in map(model.logits, vectors.split(_VECTORS_AT_ONCE)):
        ranked += logits.topk(min(_TOP_TOKENS, logits.shape[-1])).indices.tolist()
    return [
        clean_words([model.token_text(token) for token in tokens], name)
        for tokens, name in zip(ranked, names, strict=True)
    ]


def clean_words(tokens: Sequence[str], name: str) -> list[str]:
    """Drop stop words, repeats and the middles of words, and join the pieces of a long name.

    A name of several tokens counts only if they are all there, and stands where the last does.
    """
    plain = [token.strip().casefold() for token in tokens]
    pieces = _pieces_of("".join(words_of(name)), plain)
    words = []
    for i, (token, word) in enumerate(zip(tokens, plain, strict=True)):
        if pieces and i == pieces[-1]:
            words.append(name.casefold())
        starts_a_word = token[:1].isspace() or not token[:1].islower()
        is_fragment = word in {plain[j] for j in pieces} and word not in words_of(name)
        long_enough = len(word) > 1 or not word.isascii()
        if starts_a_word and not is_fragment and long_enough and word.isalpha():
            words.append(word)
    return [word for word in dict.fromkeys(words) if word not in _stopwords()]


def _pieces_of(name: str, tokens: Sequence[str]) -> list[int]:
    """The sorted ranks of the tokens that spell the name soonest, or none."""
    ranks = {token: i for i, token in reversed(list(enumerate(tokens))) if token}

    def spellings(rest: str, most: int) -> Iterator[list[int]]:
        if not rest:
            yield []
        for length in range(1, len(rest) + 1 if most else 0):
            if rest[:length] in ranks:
                yield from ([ranks[rest[:length]], *s] for s in spellings(rest[length:], most - 1))

    return sorted(min(spellings(name, _MOST_PIECES), key=lambda s: max(s, default=0), default=[]))
