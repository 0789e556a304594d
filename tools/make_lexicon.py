"""Writes python/unghost/data/lexicon.tsv from WordNet 3.0 and lexicon_corrections.tsv.

python tools/make_lexicon.py      # needs the `wordnet` extra, and WordNet's files
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

from unghost.data.lexicon import spelling
from unghost.data.wordnet import open_wordnet
from unghost.dictionary.wordnet import likeliest_sense

CORRECTIONS = Path(__file__).with_name("lexicon_corrections.tsv")
TABLE = Path(__file__).parents[1] / "python/unghost/data/lexicon.tsv"
VISIBLE = {"animal", "artifact", "body", "food", "object", "person", "plant"}
SIGNS = ("sign.n.02", "visual_signal.n.01")  # which WordNet files under communication
TAXA = ("taxonomic_group.n.01",)  # a genus or a family is not a thing to be seen
RUDE = ("disparagement.n.01", "ethnic_slur.n.01", "obscenity.n.02")
HEADER = """\
# Things that can be photographed. Made by tools/make_lexicon.py from WordNet 3.0 and model-written
# corrections: do not edit. A line is a sense, numbered from 0, with these fields: the names that
# mean it; the names that usually mean something else; its broader senses; the wholes that it is a
# part of; and how often WordNet's tagged texts use it or its kinds.
#
"""


class Senses:
    """Each is keyed by its synset's name or, where WordNet lacks it, by its word."""

    def __init__(self, reader: Any) -> None:
        self.reader = reader
        self.names: dict[str, list[str]] = {}
        self.parents: dict[str, set[str]] = defaultdict(set)
        self.wholes: dict[str, set[str]] = defaultdict(set)
        self.uses: dict[str, int] = defaultdict(int)
        self.meant: dict[str, list[str]] = {}  # by spelling, where it is corrected
        self.same: dict[str, str] = {}

    def add(self, synset: Any) -> str:
        if (key := synset.name()) not in self.names:
            self.names[key] = [name.replace("_", " ") for name in synset.lemma_names()]
            self.uses[key] = sum(lemma.count() for lemma in synset.lemmas())
            self.parents[key] = set(map(self.add, synset.hypernyms()))
            # That a thing is a part of "a whole" or "an organism" says nothing of a photo.
            wholes = (whole for whole in synset.part_holonyms() if whole.lexname() != "noun.Tops")
            self.wholes[key] = {whole.name() for whole in wholes}
        return key

    def correct(self, subject: str, relation: str, others: str) -> None:
        keys = [self.add(self.reader.synset(name)) for name in others.split()]
        if relation == "is a":
            self.names[subject], self.parents[subject] = [], set(keys)
            keys, relation = [subject], "means"
        if relation == "means":
            self.meant[spelling(subject)] = keys
            for key in keys:
                self.names[key].append(subject)
            return
        key = self.add(self.reader.synset(subject))
        if relation == "same as":
            self.same |= {other: self.merged(key) for other in map(self.merged, keys)}
        elif relation == "not a kind of":
            self.parents[key] -= set(keys)
        else:
            {"kind of": self.parents, "part of": self.wholes}[relation][key].update(keys)

    def merged(self, key: str) -> str:
        while self.same.get(key, key) != key:
            key = self.same[key]
        return key

    def means(self, name: str) -> list[str]:
        if spelling(name) not in self.meant:
            sense = self.kind_of_its_noun(name) or likeliest_sense(self.reader, name)
            self.meant[spelling(name)] = [sense.name()] if sense else []
        return [self.merged(key) for key in self.meant[spelling(name)]]

    def kind_of_its_noun(self, name: str) -> Any:
        """A red fox is a fox before it is a weed."""
        *modifiers, noun = name.split()
        senses = self.reader.synsets(name.replace(" ", "_"), "n") if modifiers else []
        for sense in senses if len(senses) > 1 else []:
            above = {self.merged(each.name()) for each in sense.closure(lambda s: s.hypernyms())}
            if above.intersection(self.means(noun)):
                return sense
        return None

    def lines(self) -> Iterator[str]:
        members = defaultdict(list)
        for key in sorted(self.names, key=lambda key: (self.merged(key) != key, key)):
            members[self.merged(key)].append(key)
        number = {key: i for i, key in enumerate(members)}

        def linked(key: str, links: dict[str, set[str]]) -> set[str]:
            others = {self.merged(other) for own in members[key] for other in links[own]}
            return (others & number.keys()) - {key}

        uses: dict[str, int] = defaultdict(int)
        for key, own in members.items():
            above, count = {key}, sum(self.uses[each] for each in own)
            while count and (more := {p for a in above for p in linked(a, self.parents)} - above):
                above |= more
            for each in above:
                uses[each] += count
        for key, own in members.items():
            names = dict.fromkeys(name for each in own for name in self.names[each])
            first = [name for name in names if key in self.means(name)]
            fields = ["|".join(first), "|".join(name for name in names if name not in first)]
            for links in (self.parents, self.wholes):
                fields.append(" ".join(map(str, sorted(map(number.get, linked(key, links))))))
            yield "\t".join([*fields, str(uses[key])])


def licence(reader: Any) -> str:
    """WordNet's, which heads its data files and must go with every copy."""
    with reader.open("data.noun") as file:
        lines = takewhile(lambda line: line.startswith("  "), file)
        return "".join(f"# {line.strip().partition(' ')[2]}".rstrip() + "\n" for line in lines)


def kinds_of(reader: Any, names: tuple[str, ...]) -> set[Any]:
    return {kind for name in names for kind in reader.synset(name).closure(lambda s: s.hyponyms())}


def main() -> None:
    reader = open_wordnet()
    senses = Senses(reader)
    signs, taxa = kinds_of(reader, SIGNS), kinds_of(reader, TAXA)
    for synset in reader.all_synsets("n"):
        visible = synset.lexname().removeprefix("noun.") in VISIBLE or synset in signs
        rude = any(domain.name() in RUDE for domain in synset.usage_domains())
        if visible and not rude and synset not in taxa and not synset.instance_hypernyms():
            senses.add(synset)
    for line in CORRECTIONS.read_text(encoding="utf-8").splitlines():
        if line and not line.startswith("#"):
            senses.correct(*line.split("\t"))
    lines = "".join(f"{line}\n" for line in senses.lines())
    TABLE.write_text(HEADER + licence(reader) + lines, encoding="utf-8")


if __name__ == "__main__":
    main()
