"""An answer's sentences as words, each with the classes that it may belong to."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files

from unghost.data.lexicon import lexicon

GRAMMATICAL = frozenset(
    {"determiner", "pronoun", "relative", "preposition", "conjunction", "clause", "be", "auxiliary"}
)
ATTRIBUTE = frozenset({"colour", "size", "attribute"})
NOUN = frozenset({"thing", "abstract", "unjudged", "unknown"})
_PARTS_OF_SPEECH = GRAMMATICAL | ATTRIBUTE | NOUN | {"adjective", "adverb"}
# Markdown's marks of emphasis and of headings match nothing, and so part no words.
_TOKEN = re.compile(
    r"""(?P<quote>["“][^"“”\n]{1,80}["”])|e\.g\b\.?|i\.e\b\.?|\d+(?:[.,:]\d+)+"""
    r"|[^\W_]+?(?=n't\b)|n't\b|(?<=\w)'(?:s|re|m|ve|ll|d)\b|(?<=s)'(?= )"
    r"""|[^\W_]+(?:-[^\W_]+)*|[^\s*_`#"“”']|\n""",
    re.IGNORECASE,
)
_MARKUP = re.compile(r"(?:https?://|www\.)[^\s)]*[^\s).,]|</?[a-z][^<>\n]{0,200}>")
_LATIN = re.compile(r"[a-zà-ž][a-zà-ž\d-]{1,30}")
_LONGEST_NAME = 4
_ENDINGS = {
    "s": (("s", ""), ("es", ""), ("ies", "y"), ("ves", "f"), ("ves", "fe")),
    "ing": (("ing", ""), ("ing", "e"), ("ying", "ie")),
    "past": (("ed", ""), ("ed", "e"), ("ied", "y")),
}


@dataclass(frozen=True)
class Word:
    """A word, a mark, or several words that act as one: "hot dog", "in front of"."""

    start: int = 0
    end: int = 0
    text: str = ""
    classes: frozenset[str] = frozenset()

    @property
    def lower(self) -> str:
        return self.text.lower()

    def has(self, *classes: str) -> bool:
        return not self.classes.isdisjoint(classes)


def sentences(text: str) -> Iterator[list[Word]]:
    """The English sentences, each with the mark that ends it."""
    sentence: list[Word] = []
    plain = _MARKUP.sub(lambda match: " " * len(match[0]), text)  # every word keeps its place
    for word in _words(plain.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'") + "\n"):
        sentence.append(word)
        if word.text in ".!?\n。":
            if _is_english(sentence):
                yield list(_joined(sentence))
            sentence = []


def gerund(verb: str) -> str | None:
    """Of a visible action: "sits" gives "sitting"."""
    return next(filter(None, map(_gerunds().get, (verb, *_stems(verb, "s")))), None)


@lru_cache(maxsize=4096)
def classes_of(word: str) -> frozenset[str]:
    """Its listed classes, those of its stem, and its form: "s", "ing" or "past"."""
    found = set(_listed(word))
    if word[0].isdigit() and not word[-1].isalpha():
        return frozenset({"determiner", "one" if word == "1" else "many"})
    if found & GRAMMATICAL or not _LATIN.fullmatch(word):
        return frozenset(found)
    for form in _ENDINGS:
        if any("verb" in _table().get(stem, ()) for stem in _stems(word, form)):
            found |= {"verb", form}
    if word.endswith("s") and not word.endswith("ss") and "singular" not in found:
        inherited = {each for stem in _stems(word, "s") for each in _listed(stem)}
        found |= inherited & {*NOUN, "living", "body-part", "usually-verb"}
        if inherited & NOUN or not word.endswith(("us", "is")):
            found.add("plural")
    if not found & (_PARTS_OF_SPEECH | {"verb", "past"}):
        first, _, last = word.rpartition("-")
        found |= classes_of(last) - GRAMMATICAL if first else {"unknown"}
        if first and not found & {"thing", "unknown"}:  # snow-covered is seen; well-lit is a view
            is_opinion = "adverb" in _listed(first)
            found = (found - ATTRIBUTE) | {"adjective" if is_opinion else "attribute"}
    return frozenset(found)


@cache
def _table() -> dict[str, set[str]]:
    table: dict[str, set[str]] = {}
    for name in ("wordnet_classes.txt", "word_classes.txt"):
        text = re.sub(r"(?m)^#.*", "", files("unghost.chat").joinpath(name).read_text("utf-8"))
        listed = defaultdict(set)
        for label, words in re.findall(r"\[(.+)\]([^\[]*)", text):
            for word in words.split():
                listed[word.replace("_", " ")].add(label)
        for word, labels in listed.items():
            replaced = _PARTS_OF_SPEECH | {"past"} if labels & _PARTS_OF_SPEECH else set()
            table[word] = labels | (table.get(word, set()) - replaced)
    return table


def _listed(word: str) -> set[str]:
    found = _table().get(word, set())
    senses = lexicon().senses(word)[0]
    if senses and _LATIN.match(word) and not found & _PARTS_OF_SPEECH and not _is_inflected(word):
        found = found | {"thing"}
    if "thing" in found and senses and _living() & lexicon().broader(senses[0]):
        found = found | {"living"}
    return found


def _is_inflected(word: str) -> bool:
    """The lexicon would find "scenes" by a rare sense of "scene"."""
    return any(_table().get(stem, set()) & _PARTS_OF_SPEECH for stem in _stems(word, "s"))


@cache
def _living() -> frozenset[int]:
    return frozenset(lexicon().senses(name)[0][0] for name in ("person", "animal"))


@cache
def _gerunds() -> dict[str, str]:
    seen = [word for word, classes in _table().items() if classes & {"action", "motion"}]
    return {form: word for word in seen for form in (word, *_stems(word, "ing"))}


def _stems(word: str, form: str) -> list[str]:
    stems = [word.removesuffix(old) + new for old, new in _ENDINGS[form] if word.endswith(old)]
    if form == "s":  # "kites" are not kits
        return [s for s in stems if word != f"{s}es" or s.endswith(("s", "x", "z", "h", "o"))]
    return stems + [stem[:-1] for stem in stems if stem[-1:] == stem[-2:-1]]


def _words(text: str) -> Iterator[Word]:
    position, inscribed = 0, False
    while match := _TOKEN.search(text, position):
        position, word = match.end(), match[0].lower()
        if match["quote"] and inscribed and (inner := match[0][1:-1].rstrip(".,")).strip():
            yield Word(
                match.start() + 1, match.start() + 1 + len(inner), inner, frozenset({"quote"})
            )
            if match[0][-2] == ".":
                yield Word(position - 2, position - 1, ".")
                inscribed = False
        elif match["quote"]:
            position = match.start() + 1
        else:
            classes = classes_of(word.rstrip(".") or word)
            if "unknown" in classes and position == len(text) - 1 and _is_cut_off(word):
                classes = frozenset()
            inscribed = word not in ".!?\n" and (inscribed or "inscription" in classes)
            yield Word(*match.span(), match[0], classes)


def _is_cut_off(word: str) -> bool:
    return any(known.startswith(word) for known in _table())


def _is_english(sentence: list[Word]) -> bool:
    """Names are often unknown, and other languages share words with English: "pain", "die"."""
    score = 2
    for word in sentence:
        if word.has("foreign"):
            score -= 3
        elif word.has("unknown"):
            score -= 2 * word.text.islower()
        elif word.text.isalpha() and word.classes:
            score += 2 if word.has(*GRAMMATICAL) else 1
    return score >= 0


def _joined(words: list[Word]) -> Iterator[Word]:
    """Make one word of each fixed expression and compound noun, the longest first."""
    i, before = 0, Word()
    while i < len(words):
        word, length = words[i], 1
        for n in range(min(_LONGEST_NAME, len(words) - i - 1), 1, -1):
            run = words[i : i + n]
            text = " ".join(each.text for each in run).replace(" '", "'")
            classes = _table().get(text.lower(), set())
            if classes <= {"thing"}:
                is_one = _is_compound(text, run, before, words[i + n])
                head = run[0] if run[1].lower == "of" else run[-1]
                number = head.classes & {"plural", "mass", "invariant"}
                classes = {"thing", *number, *_listed(text.lower())} if is_one else set()
            if classes:
                word, length = Word(word.start, run[-1].end, text, frozenset(classes)), n
                break
        yield word
        i, before = i + length, word


def _is_compound(text: str, run: list[Word], before: Word, after: Word) -> bool:
    first, last = run[0], run[-1]
    if not re.fullmatch(r"\w[\w' -]*\w", text):
        return False
    if first.has("colour", "size") and not first.has("thing"):  # a white horse is not a wave
        return False
    if last.lower == "can":  # a trash can, but "trash can be seen"
        is_verb = after.has("usually-verb") and not after.has("s", "ing", "past", "be", "auxiliary")
        if is_verb or after.lower in ("be", "also", "not"):
            return False
    elif any(word.has(*GRAMMATICAL) for word in (first, last)):
        return False
    if any(word.has(*GRAMMATICAL) and word.lower not in ("of", "'s") for word in run[1:-1]):
        return False
    if first.has("action") and before.has("living", "be", "clause"):  # a man riding horses
        return False
    if last.has("s") and (
        (before.has("one") and after.classes) or after.has("determiner")
    ):  # a bus stops
        return False
    if last.has("ing") and first.has("living"):  # a bird feeding
        return False
    return bool(lexicon().senses(text)[0]) or "thing" in _table().get(text.lower().rstrip("s"), ())
