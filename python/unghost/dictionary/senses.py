"""Which WordNet sense a class label means."""

from typing import Any

from unghost._utils.errors import UnghostError
from unghost.data import wordnet
from unghost.data.labels import readable

# Lexicographer files of what can be photographed.
_PHYSICAL = frozenset(
    f"noun.{name}"
    for name in ("animal", "artifact", "body", "food", "object", "person", "plant", "substance")
)
# A person sense seen less often than this in WordNet's tagged texts is a figure of speech.
_ESTABLISHED = 3


def choose_sense(reader: Any, label: str) -> Any:
    """The sense that the label states or else its likeliest physical one, or `None`."""
    if stated := wordnet.stated_sense(label):
        try:
            return wordnet.synset(stated)
        except UnghostError:
            return None
    # "crane, hoist" means the sense that has both names.
    first, *others = [name.strip().lower() for name in label.replace("_", " ").split(",")]
    if others and (agreed := [s for s in _senses(reader, first) if names(s) >= set(others)]):
        return min(agreed, key=lambda sense: _rank(sense, first))
    name = readable(label).lower()
    senses = _senses(reader, name)
    best = min(senses, key=lambda sense: _rank(sense, name), default=None)
    if best is not None and best.lexname() == "noun.plant":  # a banana is the fruit, not the herb
        return next((sense for sense in senses if sense.lexname() == "noun.food"), best)
    return best


def names(sense: Any) -> set[str]:
    return {lemma.replace("_", " ").lower() for lemma in sense.lemma_names()}


def _senses(reader: Any, name: str) -> list[Any]:
    """Most frequent first. WordNet spells "wine glass" as one word, and "t shirt" with a hyphen."""
    spellings = dict.fromkeys(name.replace(" ", joint) for joint in ("_", "", "-"))
    return [sense for spelling in spellings for sense in reader.synsets(spelling, "n")]


def _rank(sense: Any, name: str) -> int:
    """Things, then figures of speech (a fierce person is a "tiger"), abstractions, proper names."""
    if sense.instance_hypernyms():
        return 3
    if sense.lexname() == "noun.person":
        return 0 if _uses(sense, name) >= _ESTABLISHED else 1
    if sense.lexname() == "noun.Tops":  # "person" and "animal", but also "time"
        ancestors = {step.name() for path in sense.hypernym_paths() for step in path}
        return 0 if "physical_entity.n.01" in ancestors else 2
    return 0 if sense.lexname() in _PHYSICAL else 2


def _uses(sense: Any, name: str) -> int:
    lemmas = [lemma for lemma in sense.lemmas() if lemma.name().replace("_", " ") == name]
    try:
        return sum(lemma.count() for lemma in lemmas or sense.lemmas()[:1])
    except OSError:  # a WordNet without cntlist.rev
        return 0
