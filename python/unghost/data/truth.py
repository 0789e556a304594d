"""What a dataset's labels say of a prompt in an image: present, absent or unknown."""

import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from unghost.data.labels import full_name, prompt_text, readable
from unghost.data.text import visible

if TYPE_CHECKING:
    from unghost.data.sources.items import Item

PRESENT, ABSENT, UNKNOWN = 1, 0, -1
_NO_CLASS = -1


class Classes:
    """A dataset's classes, by every name that they have. Case and underscores do not matter."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = tuple(names)
        self._spelt: dict[str, list[str]] = {}
        self._short: dict[str, list[str]] = {}
        self._aliases: dict[str, dict[str, None]] = {}
        self._mentions: dict[str, set[str]] = {}
        for name in self.names:
            whole, short = _spelling(name), _spelling(readable(name))
            listed = _spelling(full_name(name))
            self._spelt.setdefault(whole, []).append(name)
            self._short.setdefault(short, []).append(name)
            self._mentions[name] = {short, *map(str.strip, listed.split(","))}
            for alias in (short, listed):
                self._aliases.setdefault(alias, {})[whole] = None

    def fitting(self, prompt: str) -> list[list[str]]:
        """The classes that a prompt may name, each with all its spellings in the dataset."""
        if (spelt := _spelling(prompt)) in self._spelt:
            return [self._spelt[spelt]]
        if self._aliases and spelt not in self._aliases:
            spelt = _spelling(prompt_text(prompt))
        return [self._spelt[whole] for whole in self._aliases.get(spelt, ())]

    def mentioned(self, labels: Iterable[str]) -> set[str]:
        """The classes whose prompt is one of the labels' names: none of these is absent.

        ImageNet has two cranes, and the label "dog, grass" may or may not mean a dog.
        """
        names = (
            name for label in labels for name in self._mentions.get(label) or [_spelling(label)]
        )
        return {other for name in names for other in self._short.get(name, ())}

    def absent(
        self, present: Iterable[str], checked: Collection[str] | None, unknown: Iterable[str]
    ) -> list[str]:
        """In the dataset's order. The arguments are as in a `Sample`."""
        doubtful = self.mentioned([*present, *unknown])
        return [n for n in self.names if n not in doubtful and (checked is None or n in checked)]


class Truth:
    """The labels' word on each of a run's prompts. It can be pickled."""

    def __init__(
        self, classes: Iterable[str], prompts: Sequence[str], parts: Sequence[str] = ()
    ) -> None:
        """With `parts`, the prompts are those as a whole's, and then the whole."""
        self.classes = Classes(classes)
        self.strangers: dict[str, list[str]] = {}
        """The prompts that are never known, each with the classes that it fits: none, or many."""
        self._numbers: dict[str, int] = {}
        self._class_of = np.full(len(prompts), _NO_CLASS)
        self._by_part: list[int] = []
        for row, prompt in enumerate(prompts):
            fitting = self.classes.fitting(prompt)
            if not fitting and row < len(parts):
                fitting = self.classes.fitting(prompt := parts[row])
                self._by_part.append(row)
            if len(fitting) == 1:
                number = self._numbers.get(fitting[0][0], len(self._numbers))
                self._numbers |= dict.fromkeys(fitting[0], number)
                self._class_of[row] = number
            elif not parts or row < len(parts):  # a dataset of parts seldom labels their whole
                self.strangers[prompt] = [spellings[0] for spellings in fitting]

    def of(self, item: "Item", rows: np.ndarray) -> np.ndarray:
        """`PRESENT`, `ABSENT` or `UNKNOWN` for each of these prompts, by their indices."""
        by_class = np.full(len(self._numbers) + 1, UNKNOWN, np.int8)  # the last is no class
        if item.labels is not None:
            by_class[slice(-1) if item.checked is None else self._numbered(item.checked)] = ABSENT
            doubtful = self.classes.mentioned([*item.labels, *item.unknown])
            by_class[self._numbered(doubtful)] = UNKNOWN
            by_class[self._numbered(item.labels)] = PRESENT
        states = by_class[self._class_of[rows]]
        if self._by_part and by_class[self._class_of[-1]] == ABSENT:
            # Where there is no cat, the label "head" is something else's.
            states[np.isin(rows, self._by_part) & (states == PRESENT)] = UNKNOWN
        return states

    def _numbered(self, names: Iterable[str]) -> list[int]:
        return [self._numbers[name] for name in names if name in self._numbers]


def _spelling(name: str) -> str:
    composed = unicodedata.normalize("NFC", visible(name).casefold())
    return " ".join(composed.replace("_", " ").split())
