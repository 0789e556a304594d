"""From class names, as datasets spell them, to prompts that a text encoder can read."""

import re
import unicodedata
from itertools import chain, combinations

from unghost._utils.errors import UnghostError
from unghost.data.text import visible
from unghost.data.wordnet import NOUN_ID, first_lemma

# Hundreds of text windows. Up to here, a long prompt is cut with a warning.
MAX_PROMPT_CHARACTERS = 100_000

_ID_AND_NAMES = re.compile(r"n\d{8}[ ,:_-]+(\w.*)")  # ImageNet, Stanford Dogs
_SYNSET_NAME = re.compile(r"(\S+)\.[nvasr]\.\d\d")  # dog.n.01
_NUMBERED = re.compile(r"\d{3}\.([^\W\d].*)")  # CUB, Caltech-256
_SCENE_PATH = re.compile(r"/[a-z]/(\S+)")  # Places, SUN
# A genus and an epithet, one of them with a Latin ending that English words seldom have.
_SPECIES = re.compile(
    r"(?=.*(?:a|ae|i|is|us|um|[eiy]x|ens|[dpt]es|tor|o)\b)[A-Z][a-z]+( [a-z]+){1,2}"
)
_PHRASE_WORDS = re.compile(
    "an?|the|and|or|but|not?|with(out)?|in|on|at|by|near|under|behind|is|are"
)
_MOST_SYNONYMS = 30  # WordNet's largest synset has 28
_SURROGATE = re.compile("[\ud800-\udfff]")


def check_prompt(prompt: str) -> None:
    """Refuse text that no model could read. Unlike `readable`, this never needs WordNet."""
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise UnghostError(
            f"The text {prompt[:30]!r}... has {len(prompt):,} characters, over the limit of "
            f"{MAX_PROMPT_CHARACTERS:,}; shorten it or, if it is a list, give the entries apart."
        )
    if _SURROGATE.search(prompt):
        raise UnghostError(f"The text {prompt[:60]!r} has undecodable bytes; give it as UTF-8.")
    if all(c == "_" or unicodedata.category(c)[0] in "CZ" for c in prompt):
        raise UnghostError(
            f"The prompt {prompt[:60]!r} is empty; name what to look for, such as 'cat'."
        )


def readable(label: str) -> str:
    """Return the prompt for a class name. An ordinary phrase comes back as it is."""
    if not isinstance(label, str):
        raise UnghostError(
            f"A prompt must be text, not {type(label).__name__}; pass a string such as 'cat'."
        )
    check_prompt(label)
    text = " ".join(unicodedata.normalize("NFC", visible(label)).split())
    if NOUN_ID.fullmatch(text):
        text = first_lemma(text)
    elif match := _ID_AND_NAMES.fullmatch(text):
        text = match[1].split(",")[0]
    elif match := _SYNSET_NAME.fullmatch(text) or _NUMBERED.fullmatch(text):
        text = match[1]
    elif match := _SCENE_PATH.fullmatch(text):
        text = match[1].replace("/", " ")
    else:
        names = [name.strip() for name in text.replace("_", " ").split(", ")]
        if _are_synonyms(names):
            text = names[0]

    text = " ".join(text.replace("_", " ").split())
    check_prompt(text)
    return text


def _are_synonyms(names: list[str]) -> bool:
    """Tell a list of names for one thing from a phrase with commas.

    It takes evidence to say yes. A list left whole is still a fair prompt, while "fluffy, white
    dog" cut at its comma is another prompt.
    """
    words = [name.lower().split() for name in names]
    if not 2 <= len(names) <= _MOST_SYNONYMS or not all(words):
        return False
    if any(map(_PHRASE_WORDS.fullmatch, chain(*words))):
        return False
    if any(_SPECIES.fullmatch(name) for name in names[1:]):
        return True
    # Two names that only share a word are as likely two things: "red car, blue car".
    return any(
        _extends(a, b) or (len(names) > 2 and not set(a).isdisjoint(b))
        for a, b in combinations(words, 2)
    )


def _extends(a: list[str], b: list[str]) -> bool:
    """Tell whether one name is the other with other spacing, or with more before or after it."""
    short, long = sorted(("".join(name).replace("-", "") for name in (a, b)), key=len)
    extended = long.startswith(short) or long.endswith(short)
    return extended and (len(short) > 3 or (short in a and short in b))
