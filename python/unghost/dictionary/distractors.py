"""The forms in which users give distractors, reduced to two."""

import os
from collections.abc import Iterable, Mapping

from unghost._utils.errors import UnghostError
from unghost.dictionary.loading import load
from unghost.dictionary.mapping import Dictionary, Entry

PerPrompt = Dictionary
DictionaryLike = str | os.PathLike[str] | Iterable[str] | Mapping[str, Entry]
Distractors = tuple[str, ...] | PerPrompt


def as_distractors(dictionary: DictionaryLike) -> Distractors:
    """A tuple where all prompts share one list, which OMP then prepares once for all of them."""
    if isinstance(dictionary, Dictionary):
        read = dictionary
    elif isinstance(dictionary, str | os.PathLike):
        if not os.path.exists(os.path.expanduser(dictionary)):
            raise UnghostError(
                f"There is no dictionary file {os.fspath(dictionary)!r}: check the path, "
                "or give the words as a list."
            )
        read = load(dictionary)
    elif isinstance(dictionary, Mapping):
        read = Dictionary(dictionary)
    else:
        read = Dictionary({}, shared=dictionary)
    return read if any(read.entries.values()) else read.shared
