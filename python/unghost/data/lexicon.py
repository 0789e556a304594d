"""What is a kind of what, a part of what, and next to what, among things that can be photographed.

The table ships with unghost, so that no default result depends on what else is installed.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.resources import files

Sense = int
_PLURALS = (("s", ""), ("es", ""), ("ies", "y"), ("ves", "f"), ("ves", "fe"), ("men", "man"))
_IRREGULAR = {
    "children": "child",
    "mice": "mouse",
    "geese": "goose",
    "feet": "foot",
    "teeth": "tooth",
    "oxen": "ox",
    "cacti": "cactus",
}


def spelling(name: str) -> str:
    """The same for "wine glass", "Wineglass" and "wine-glass"."""
    return re.sub(r"[\W_]", "", name.casefold())


class Lexicon:
    def __init__(self, table: str) -> None:
        rows = [line.split("\t") for line in table.splitlines() if not line.startswith("#")]
        self._rows = rows
        self._meant: dict[str, list[Sense]] = defaultdict(list)
        self._other: dict[str, list[Sense]] = defaultdict(list)
        self._children: dict[Sense, list[Sense]] = defaultdict(list)
        for column, index in enumerate((self._meant, self._other)):
            # As `spelling` does, but in one substitution for the whole column.
            spelt = re.sub(r"[^\w|\n]", "", "\n".join(row[column] for row in rows).casefold())
            for sense, names in enumerate(spelt.split("\n")):
                for name in filter(None, names.split("|")):
                    index[name].append(sense)
        for sense in range(len(rows)):
            for parent in self.parents(sense):
                self._children[parent].append(sense)
        self._broader: dict[Sense, frozenset[Sense]] = {}
        self._wholes: dict[Sense, frozenset[Sense]] = {}
        self._sizes: dict[Sense, int] = {}

    def senses(self, name: str) -> tuple[list[Sense], list[Sense]]:
        """What a name, singular or plural, usually means; and all else that it may mean."""
        meant: list[Sense] = []
        other: list[Sense] = []
        for form in singulars(name):
            (other if meant else meant).extend(self._meant.get(form, ()))
            other.extend(self._other.get(form, ()))
        return meant, other

    def singular(self, name: str) -> str:
        """In lower case: "school bus" for "School buses". "Glasses" names a thing as it is."""

        def known(word: re.Match[str]) -> str:
            return next(filter(self._meant.get, singulars(word[0])), word[0])

        return re.sub(r"[a-z]+$", known, name.lower())

    def are_synonyms(self, names: Iterable[str]) -> bool:
        """Whether all name one sense. One must usually mean it: "dog, hound" is not two cads."""
        found = [self.senses(name) for name in names]
        shared = set.intersection(*({*meant, *other} for meant, other in found))
        return any(shared.intersection(meant) for meant, _ in found)

    def name(self, sense: Sense) -> str | None:
        """`None` if every name of it usually means something else."""
        return self._rows[sense][0].partition("|")[0] or None

    def spellings(self, sense: Sense) -> set[str]:
        return {spelling(name) for names in self._rows[sense][:2] for name in names.split("|")}

    def familiarity(self, sense: Sense) -> tuple[int, int, int]:
        """For ranking. Most senses are too rare to be counted, but known things have more names."""
        meant, other, _, _, uses = self._rows[sense]
        return int(uses), self.size(sense), len(re.findall(r"[^|]+", f"{meant}|{other}"))

    def size(self, sense: Sense) -> int:
        """How many senses are kinds of it, with itself."""
        if sense not in self._sizes:
            self._sizes[sense] = len(_closure([sense], self.children))
        return self._sizes[sense]

    def parents(self, sense: Sense) -> list[Sense]:
        return list(map(int, self._rows[sense][2].split()))

    def children(self, sense: Sense) -> list[Sense]:
        return self._children.get(sense, [])

    def broader(self, sense: Sense) -> frozenset[Sense]:
        """The sense itself, and all that it is a kind of."""
        if sense not in self._broader:
            self._broader[sense] = _closure([sense], self.parents)
        return self._broader[sense]

    def wholes(self, sense: Sense) -> frozenset[Sense]:
        """All that it is a part of, or a part of a part of."""
        if sense not in self._wholes:
            self._wholes[sense] = _closure(self._own_wholes(sense), self._own_wholes)
        return self._wholes[sense]

    def overlap(self, first: Sense, second: Sense) -> bool:
        """Whether the same pixels may be both: one is a kind or a part of the other."""
        return self._nested(first, second) or any(
            self._nested(whole, other)
            for part, other in ((first, second), (second, first))
            for whole in self.wholes(part)
        )

    def _nested(self, first: Sense, second: Sense) -> bool:
        return first in self.broader(second) or second in self.broader(first)

    def _own_wholes(self, sense: Sense) -> list[Sense]:
        return [int(whole) for each in self.broader(sense) for whole in self._rows[each][3].split()]


@cache
def lexicon() -> Lexicon:
    return Lexicon(files("unghost.data").joinpath("lexicon.tsv").read_text(encoding="utf-8"))


def _closure(start: Iterable[Sense], step: Callable[[Sense], Iterable[Sense]]) -> frozenset[Sense]:
    found, waiting = set(), list(start)
    while waiting:
        if (sense := waiting.pop()) not in found:
            found.add(sense)
            waiting += step(sense)
    return frozenset(found)


def singulars(name: str) -> Iterator[str]:
    yield (spelt := spelling(name))
    for plural, singular in (*_PLURALS, *_IRREGULAR.items()):
        if spelt.endswith(plural) and not spelt.endswith("ss"):
            yield spelt.removesuffix(plural) + singular
