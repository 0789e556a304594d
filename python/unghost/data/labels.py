"""The text that a model is given for a prompt: what was typed, or a class's usual name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from unghost._utils.errors import UnghostError
from unghost.data.lexicon import lexicon
from unghost.data.text import visible
from unghost.data.wordnet import NOUN_ID, lemma_names

# Hundreds of text windows. Up to here, a long prompt is cut with a warning.
MAX_PROMPT_CHARACTERS = 100_000

_ID_AND_NAMES = re.compile(r"n\d{8}[ ,:_-]+(\w.*)")  # ImageNet, Stanford Dogs
_SYNSET_NAME = re.compile(r"(\S+)\.[nvasr]\.\d\d")  # dog.n.01
_NUMBERED = re.compile(r"\d{3}\.([^\W\d].*)")  # CUB, Caltech-256
_SCENE_PATH = re.compile(r"/[a-z]/(\S+)")  # Places, SUN
_JOINT = re.compile(r"(?<=[^_])_(?=[^_])")
_SURROGATE = re.compile("[\ud800-\udfff]")


class ClassName(str):
    """A dataset's spelling of a class. Unlike typed text, it is shortened as a prompt."""

    __slots__ = ()


class QueryName(str):
    """Stands for something that is no text, so it is never reworded."""

    __slots__ = ()


def class_names(classes: Iterable[str]) -> tuple[str, ...]:
    """Mark a dataset's classes as such, except those that only their full names tell apart."""
    listed = list(map(str, classes))
    # A bare id has no fuller name to keep, and looking it up takes seconds.
    named = (name for name in listed if not NOUN_ID.fullmatch(name))
    short = {name: _shortened(_tidy(name)).casefold() for name in named}
    meanings = defaultdict(set)
    for name, text in short.items():
        meanings[text].add(_spaced(_tidy(name)).casefold())
    alike = {name for name, text in short.items() if not text or len(meanings[text]) > 1}
    return tuple(name if name in alike else ClassName(name) for name in listed)


def prompt_text(prompt: str) -> str:
    """Return what goes into the template. Typed text is whole, unless it has a WordNet id."""
    if isinstance(prompt, QueryName):
        return prompt
    text = _tidy(prompt)
    if isinstance(prompt, ClassName) or _states_sense(text):
        return readable(prompt)
    check_prompt(prompt)
    # In a sentence, the spaces show that an underscore was meant.
    return text if " " in text else _JOINT.sub(" ", text)


def readable(label: str) -> str:
    """Return the usual name of a dataset's class. For a prompt, use `prompt_text`."""
    check_prompt(label)
    check_prompt(text := _shortened(_tidy(label)))
    return text


def full_name(label: str) -> str:
    """Return all the names that a class has, without its WordNet id."""
    if NOUN_ID.fullmatch(text := _tidy(label)):
        return ", ".join(lemma_names(text))
    match = _ID_AND_NAMES.fullmatch(text)
    return _spaced(match[1] if match else text)


def check_prompt(prompt: str) -> None:
    """Refuse text that no model could read. Unlike `prompt_text`, this never needs WordNet."""
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise UnghostError(
            f"The text {prompt[:30]!r}... has {len(prompt):,} characters, over the limit of "
            f"{MAX_PROMPT_CHARACTERS:,}; shorten it or, if it is a list, give the entries apart."
        )
    if _SURROGATE.search(prompt):
        raise UnghostError(f"The text {prompt[:60]!r} has undecodable bytes; give it as UTF-8.")
    if all(c == "_" or unicodedata.category(c)[0] in "CZ" for c in visible(prompt)):
        raise UnghostError(
            f"The prompt {prompt[:60]!r} is empty; name what to look for, such as 'cat'."
        )


def _tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", visible(text)).split())


def _spaced(text: str) -> str:
    return " ".join(text.replace("_", " ").split())


def _states_sense(text: str) -> bool:
    return any(form.fullmatch(text) for form in (NOUN_ID, _ID_AND_NAMES, _SYNSET_NAME))


def _shortened(text: str) -> str:
    if NOUN_ID.fullmatch(text):
        text = lemma_names(text)[0]
    elif match := _ID_AND_NAMES.fullmatch(text):
        text = match[1].split(",")[0]
    elif match := _SYNSET_NAME.fullmatch(text) or _NUMBERED.fullmatch(text):
        text = match[1]
    elif match := _SCENE_PATH.fullmatch(text):
        text = match[1].replace("/", " ")
    elif len(names := text.split(",")) > 1 and lexicon().are_synonyms(names):
        text = names[0]
    return _spaced(text)
