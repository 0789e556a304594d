"""The warning for prompts that are none of a dataset's classes, with the nearest class to each."""

import difflib
import re
from collections.abc import Mapping, Sequence
from itertools import islice

from unghost.data.files import warn
from unghost.data.labels import readable
from unghost.data.lexicon import Sense, lexicon

_MOST_NAMED = 5
_MISSPELT = 0.8  # difflib's ratio


def warn_of_strangers(
    strangers: Mapping[str, Sequence[str]], classes: Sequence[str], consequence: str
) -> None:
    """`strangers` has the classes that each prompt fits: none, or more than one."""
    if not strangers:
        return
    named = [
        f"{prompt[:60]!r} ({_hint(prompt, fitting, classes)})"
        for prompt, fitting in islice(strangers.items(), _MOST_NAMED)
    ]
    more = f" and {len(strangers) - len(named):,} more" * (len(strangers) > len(named))
    warn(f"No single class of the dataset is called {', '.join(named)}{more}, so {consequence}.")


def _hint(prompt: str, fitting: Sequence[str], classes: Sequence[str]) -> str:
    if fitting:
        return f"it fits both {fitting[0][:60]!r} and {fitting[1][:60]!r}"
    if not classes:
        return "the labels name no class"
    return f"nearest class: {nearest_class(prompt, classes)[:60]!r}"


def nearest_class(prompt: str, classes: Sequence[str]) -> str:
    """A synonym; else one with its words in it, or in its words; a misspelling; a relative."""
    table, words = lexicon(), _words(prompt)
    own, text = set(_senses(words)), " ".join(words)
    above = {each for sense in own for each in table.broader(sense)}

    def distance(name: str) -> tuple[bool, bool, bool, float, float]:
        theirs = _words(readable(name))
        senses = _senses(theirs)
        same = set(table.senses(text)[0]) & set(table.senses(" ".join(theirs))[0])
        nested = set(theirs) <= set(words) or set(words) <= set(_words(name))
        likeness = difflib.SequenceMatcher(None, text, " ".join(theirs)).ratio()
        groups = (each for sense in senses for each in table.broader(sense) & above)
        group = min(map(table.size, groups), default=float("inf"))
        return not same, not nested, likeness < _MISSPELT, group, -likeness

    return min(classes, key=distance)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name[:200].casefold())


def _senses(words: list[str]) -> list[Sense]:
    """Of the longest name that the words end in: English has its nouns last."""
    endings = (" ".join(words[start:]) for start in range(len(words)))
    return next(filter(None, (lexicon().senses(ending)[0] for ending in endings)), [])
