"""Lists of words: the one that ships, users' own, and when two labels name one thing."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property
from importlib.resources import files
from itertools import islice

from unghost._utils.errors import UnghostError, UnghostWarning
from unghost.data.labels import QueryName, class_names, full_name, prompt_text
from unghost.data.wordnet import stated_sense

# Each takes about as much memory as a run's prompt does.
MAX_WORDS = 1_000_000


@cache
def default_vocabulary() -> tuple[str, ...]:
    """Return about 700 everyday visual concepts, in a fixed order. The list is model-written."""
    text = files("unghost.dictionary").joinpath("vocabulary.txt").read_text(encoding="utf-8")
    return tuple(line for line in text.splitlines() if line and not line.startswith("#"))


def as_words(words: object, what: str = "Distractors") -> tuple[str, ...]:
    """As the model is given them, in order and without duplicates."""
    return tuple(dict.fromkeys(map(prompt_text, _texts(words, what))))


def as_classes(classes: object) -> tuple[str, ...]:
    """Class labels as they are spelt, since the spelling may hold a WordNet id."""
    if not (labels := tuple(dict.fromkeys(_texts(classes, "The classes")))):
        raise UnghostError("There are no classes: give at least one, such as 'cat'.")
    return labels


def _texts(words: object, what: str) -> list[str]:
    if isinstance(words, str | bytes | Mapping) or not isinstance(words, Iterable):
        raise UnghostError(f"{what} must be a list of words, not {repr(words)[:60]}.")
    listed = list(islice(words, MAX_WORDS + 1))
    if len(listed) > MAX_WORDS:
        raise UnghostError(f"{what} are over the limit of {MAX_WORDS:,} words: keep fewer.")
    if isinstance(words, set | frozenset):
        listed.sort(key=str)
    for word in listed:
        if isinstance(word, QueryName):
            raise UnghostError(f"{what} must be a list of words, and {word!r:.60} is a Query.")
        if not isinstance(word, str) or not word.strip():
            raise UnghostError(f"{what} must be a list of words, and {repr(word)[:60]} is not one.")
    return listed


def folded_name(label: str, name: Callable[[str], str] = prompt_text) -> str:
    """Its text in lower case. An id that cannot be looked up stands for itself."""
    try:
        return name(label).casefold()
    except UnghostError:
        return label


def report_missing(missing: Mapping[str, str], total: int) -> None:
    """Warn of the targets that a strategy found no words for, or fail if that is all of them."""
    if not missing:
        return
    first, reason = next(iter(missing.items()))
    if len(missing) == total:
        raise UnghostError(f"No class got any words. For {first!r}: {reason}.")
    named = ", ".join(map(repr, list(missing)[:5])) + (", ..." if len(missing) > 5 else "")
    warnings.warn(
        f"{len(missing)} of {total} classes got no words of their own ({named}). "
        f"For {first!r}: {reason}.",
        UnghostWarning,
        stacklevel=3,
    )


class LabelIndex:
    """Finds the label that a prompt means, however either is spelt."""

    def __init__(self, labels: Iterable[str]) -> None:
        self._senses = {label: stated_sense(label) for label in labels}
        self._classes = dict(zip(self._senses, class_names(self._senses), strict=True))
        self._by_sense = {sense: label for label, sense in reversed(self._senses.items()) if sense}

    def name(self, label: str) -> str:
        """What one of the labels is called as a class, in lower case."""
        return folded_name(self._classes[label])

    def find(self, prompt: str) -> str | None:
        sense = stated_sense(prompt)
        if sense in self._by_sense:
            return self._by_sense[sense]
        named = self._by_name.get(folded_name(prompt, full_name))
        named = named or self._by_name.get(folded_name(prompt), [])
        if bare := [label for label in named if self._senses[label] is None]:
            return bare[0]
        # A crane is a bird or a machine: one sense never stands in for another, or for both.
        unambiguous = len({self._senses[label] for label in named}) == 1
        return named[0] if sense is None and unambiguous else None

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        """On demand, since naming ids opens WordNet."""
        by_name: dict[str, list[str]] = {}
        for label in self._senses:
            for name in {self.name(label), folded_name(label, full_name)}:
                by_name.setdefault(name, []).append(label)
        return by_name
