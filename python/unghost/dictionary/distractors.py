"""A dictionary of distractors: the forms in which users give one, and its files."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from unghost._utils.claims import is_sealed
from unghost._utils.errors import UnghostError
from unghost.data.files import describe
from unghost.data.labels import readable
from unghost.data.tables import header_rank, is_id
from unghost.data.text import parse_json, read_text, without_comments, write_readable_json
from unghost.data.words import parse_words
from unghost.dictionary.vocabulary import LabelIndex, as_classes, as_words, folded_name

_FORMAT = "unghost-dictionary"
_FORMAT_VERSION = 1
_LISTS_ONLY = (".csv", ".tsv", ".jsonl", ".ndjson")
_LIST_NAMES = ("dictionary", "vocabulary", "items", "data", "shared")
_MAY_BE_SHORTENED = re.compile("[,._/]")

Words = tuple[str, ...]
Entry = Iterable[str] | Mapping[str, Iterable[str]]


class Dictionary(Mapping[str, Words]):
    """An immutable mapping from each target to its distractors.

    A target's distractors are its own words, then the shared ones, without the target itself. It
    is found by its key, by its WordNet id, or by its name in any case.

    Args:
        entries: Each target's own words: a list, or named groups of lists.
        shared: Words for every target, stored once.
    """

    def __init__(self, entries: Mapping[str, Entry], *, shared: Iterable[str] = ()) -> None:
        if not isinstance(entries, Mapping):
            raise UnghostError(
                f"The entries must map each target to a list of words, not {repr(entries)[:60]}."
            )
        self._groups = {target: _checked(target, entry) for target, entry in entries.items()}
        self._own = {target: _flat(entry) for target, entry in self._groups.items()}
        self._shared = as_words(shared)
        if not self._shared and not any(self._own.values()):
            raise UnghostError("The dictionary is empty: give it words, or turn OSP off.")
        self._synonyms: dict[str, Words] = {}
        self._strategy = "custom"
        self._provenance: dict[str, Any] = {}

    @property
    def entries(self) -> dict[str, Words]:
        """A copy of each target's own words."""
        return dict(self._own)

    @property
    def shared(self) -> Words:
        """The words for every target."""
        return self._shared

    @property
    def provenance(self) -> dict[str, Any]:
        """The `strategy`, what it used, and under `missing` the classes it failed on, with why."""
        return {"strategy": self._strategy, "missing": {}} | deepcopy(self._provenance)

    @property
    def is_generated(self) -> bool:
        """Whether a strategy found its words, which may then hold the target's own meaning."""
        return self._strategy != "custom"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON that `load`, `OSP(dictionary=...)` and `--dictionary` read."""
        write_readable_json(os.path.expanduser(path), to_json(self))

    def get(self, prompt: str, default: Any = None) -> Any:
        """As `[prompt]`. Without an entry: the shared words or, if there are none, `default`."""
        target = self._find(prompt)
        if target is None and not (self._shared and isinstance(prompt, str)):
            return default
        own: Words = ()
        itself = {folded_name(prompt)}
        if target is not None:
            own = self._own[target]
            itself |= {self._index.name(target), folded_name(str(target))}
            itself |= set(map(str.casefold, self._synonyms.get(target, ())))
        return tuple(w for w in dict.fromkeys(own + self._shared) if w.casefold() not in itself)

    def __getitem__(self, prompt: str) -> Words:
        if prompt not in self:
            raise KeyError(prompt)
        words: Words = self.get(prompt)
        return words

    def __contains__(self, prompt: object) -> bool:
        return self._find(prompt) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._own)

    def __len__(self) -> int:
        return len(self._own)

    def __bool__(self) -> bool:
        return True  # it has words, even when it has no targets

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Dictionary):
            return self._content() == other._content()
        return super().__eq__(other)

    def __hash__(self) -> int:
        return hash(self._content())

    def __repr__(self) -> str:
        return f"<Dictionary: {len(self)} targets, {len(self._shared)} shared words>"

    def _content(self) -> tuple[object, ...]:
        return frozenset(self._own.items()), self._shared, frozenset(self._synonyms.items())

    def _find(self, prompt: object) -> str | None:
        if not isinstance(prompt, str):
            return None
        return prompt if prompt in self._own else self._index.find(prompt)

    @cached_property
    def _index(self) -> LabelIndex:
        return LabelIndex(self._own)


def _checked(target: object, entry: object) -> Words | dict[str, Words]:
    if not isinstance(target, str) or not target.strip():
        raise UnghostError(f"A dictionary's targets must be names such as 'cat', not {target!r}.")
    what = f"The distractors of {target[:60]!r}"
    if isinstance(entry, Mapping):
        return {str(group): as_words(words, what) for group, words in entry.items()}
    return as_words(entry, what)


def _flat(entry: Words | dict[str, Words]) -> Words:
    return tuple(dict.fromkeys(chain(*entry.values()))) if isinstance(entry, dict) else entry


def assemble(
    strategy: str,
    provenance: Mapping[str, Any],
    entries: Mapping[str, Entry],
    shared: Iterable[str] = (),
    synonyms: Mapping[str, Iterable[str]] | None = None,
) -> Dictionary:
    """A dictionary with its history. `synonyms` are the shared words that a target does not get."""
    made = Dictionary(entries, shared=shared)
    made._strategy, made._provenance = strategy, dict(provenance)
    made._synonyms = {t: as_words(words, "Synonyms") for t, words in (synonyms or {}).items()}
    return made


def from_classes(classes: Iterable[str]) -> Dictionary:
    """Make every class a distractor for all the others."""
    labels = as_classes(classes)
    return assemble("classes", {}, dict.fromkeys(labels, ()), shared=labels)


DictionaryLike = str | os.PathLike[str] | Iterable[str] | Mapping[str, Entry]
Distractors = tuple[str, ...] | Dictionary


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


def distractors_of(prompts: Iterable[str], distractors: Distractors) -> list[Words | None]:
    """Each prompt's words. A shared list stays the same object wherever it loses none.

    A list may spell a class as `sofa, couch` where the prompt's text is `sofa`, or the reverse.
    No limit on the cosine can tell that this word is the prompt itself.
    """
    if isinstance(distractors, Dictionary):
        return list(map(distractors.get, prompts))
    listed = set(map(str.casefold, distractors))
    long_names: dict[str, set[str]] = {}
    for word in filter(_MAY_BE_SHORTENED.search, distractors):
        long_names.setdefault(folded_name(word, readable), set()).add(word.casefold())

    def others(prompt: str) -> Words:
        if folded_name(prompt) in listed:  # so a namesake is another class
            return distractors
        name = folded_name(prompt, readable)
        itself = long_names.get(name, set()) | ({name} & listed)
        return (
            tuple(w for w in distractors if w.casefold() not in itself) if itself else distractors
        )

    return list(map(others, prompts))


def to_json(dictionary: Dictionary) -> dict[str, Any]:
    content = {
        "format": _FORMAT,
        "format_version": _FORMAT_VERSION,
        "strategy": dictionary._strategy,
        "provenance": dictionary._provenance,
        "shared": dictionary._shared,
        "entries": dictionary._groups,
        "synonyms": dictionary._synonyms,
    }
    return deepcopy(content)


def from_json(content: Mapping[str, Any]) -> Dictionary:
    if content.get("format") != _FORMAT:
        raise UnghostError(
            f"Its format is {repr(content.get('format'))[:60]}, not {_FORMAT!r}: "
            "check that it is the right file."
        )
    version = content.get("format_version")
    if type(version) is not int or version < 1:
        raise UnghostError(f"Its format_version is {repr(version)[:60]}: it should be 1.")
    if version > _FORMAT_VERSION:
        raise UnghostError(
            f"Its format version is {version}, and this unghost reads up to {_FORMAT_VERSION}: "
            "upgrade unghost."
        )
    kinds = {"strategy": str, "provenance": dict, "entries": dict, "synonyms": dict}
    for name, kind in kinds.items():
        if not isinstance(content.get(name, kind()), kind):
            wanted = "text" if kind is str else "a JSON object"
            raise UnghostError(f"Its {name!r} must be {wanted}: mend it, or make the file again.")
    return assemble(
        content.get("strategy", "custom"),
        content.get("provenance", {}),
        content.get("entries", {}),
        content.get("shared", ()),
        content.get("synonyms"),
    )


def load(path: str | os.PathLike[str]) -> Dictionary:
    """Read a saved dictionary, JSON that maps targets to words, or a list of shared words."""
    text = read_text(path)  # once, since it may be a pipe
    content = _json_object(text, path)
    words = parse_words(text, path) if content is None or _is_word_list(content) else None
    try:
        if content is None or words is not None:
            return Dictionary({}, shared=words or ())
        return from_json(content) if _has_format(content) else Dictionary(content)
    except UnghostError as error:
        raise UnghostError(f"{describe(path)}: {error}") from None


def is_saved_dictionary(path: Path) -> bool:
    """As `save` wrote it, and not edited since."""
    return is_sealed(path, _FORMAT)


def _json_object(text: str, path: str | os.PathLike[str]) -> dict[str, Any] | None:
    if Path(path).suffix.lower() in _LISTS_ONLY and f'"{_FORMAT}"' not in text:
        return None
    try:
        # In a text file, a line that holds some JSON is an entry like any other.
        is_json = Path(path).suffix.lower() == ".json"
        content = parse_json(without_comments(text), describe(path), in_prose=is_json)
    except UnghostError:
        return None  # parse_words tells a text file from broken JSON, and reports the latter
    return content if isinstance(content, dict) and content else None


def _has_format(content: dict[str, Any]) -> bool:
    return "format_version" in content or isinstance(content.get("format"), str)


def _is_word_list(content: dict[str, Any]) -> bool:
    """Tell {"words": ["dog"]} and {"0": "dog"} from {"cat": ["dog"]}, which is cat's entry."""
    if _has_format(content):
        return False
    nested = [key for key, value in content.items() if isinstance(value, list | dict)]
    if not nested:
        return all(map(is_id, content))
    name, rank = nested[0].lower(), header_rank(nested[0])
    # "label" and "text" are things to look for, and "labels" is a list of them.
    named_as_list = name in _LIST_NAMES or rank == 0 or (rank is not None and name.endswith("s"))
    return len(nested) == 1 and named_as_list
