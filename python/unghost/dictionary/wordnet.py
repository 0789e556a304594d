"""The WordNet strategy: which sense a class label means, and that sense's neighbours."""

from collections.abc import Callable, Iterable
from typing import Any

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost._utils.loops import progress
from unghost.data import wordnet
from unghost.data.labels import prompt_text
from unghost.data.lexicon import lexicon, spelling
from unghost.dictionary.distractors import Dictionary, assemble
from unghost.dictionary.vocabulary import as_classes, folded_name, report_missing

_MANY = 2000
# Lexicographer files of what can be photographed.
_PHYSICAL = frozenset(
    f"noun.{name}"
    for name in ("animal", "artifact", "body", "food", "object", "person", "plant", "substance")
)
# A person sense seen less often than this in WordNet's tagged texts is a figure of speech.
_ESTABLISHED = 3


def from_wordnet(
    classes: Iterable[str], *, include_classes: bool = True, per_relation: int | None = None
) -> Dictionary:
    """Give each class its WordNet hypernyms, hyponyms and siblings, but none of its synonyms.

    Args:
        classes: Names, WordNet ids (``n02084071``) or synset names (``dog.n.01``). A bare name
            takes its usual physical sense, which `provenance["senses"]` records.
        include_classes: Make every class a distractor for the others too.
        per_relation: The most words to take from each of the three relations.
    """
    labels = as_classes(classes)
    per_relation = checks.whole_number_or_none(per_relation, "per_relation")
    # An id that WordNet lacks has no name to share.
    named = [label for label in labels if not wordnet.NOUN_ID.fullmatch(folded_name(label))]
    shared = named if include_classes else []
    shared_names = set(map(folded_name, shared))

    entries, senses, synonyms, missing = {}, {}, {}, {}
    with (
        wordnet.reading() as reader,
        progress("Reading WordNet", len(labels), show=len(labels) > _MANY) as step,
    ):
        for label in labels:
            if (sense := likeliest_sense(reader, label, _is_usual)) is None:
                missing[label] = "WordNet has no such noun; give an id, or a name such as dog.n.01"
            else:
                itself = lemmas(sense) | {folded_name(label)}
                entries[label] = _neighbours(sense, itself, per_relation)
                senses[label] = _describe(sense)
                if also := (itself & shared_names) - {folded_name(label)}:
                    synonyms[label] = sorted(also)
            step(1)
    report_missing(missing, len(labels))
    provenance = {
        "wordnet": "3.0",
        "include_classes": bool(include_classes),
        "per_relation": per_relation,
        "senses": senses,
        "missing": missing,
    }
    return assemble("wordnet", provenance, entries, shared, synonyms)


def _neighbours(sense: Any, itself: set[str], most: int | None) -> dict[str, list[str]]:
    parents = sense.hypernyms() + sense.instance_hypernyms()
    relations = {
        "hypernyms": parents,
        "hyponyms": sense.hyponyms(),
        "siblings": [child for parent in parents for child in parent.hyponyms()],
    }
    groups = {}
    for relation, related in relations.items():
        # NLTK keeps links in sets, whose order changes from one process to the next.
        ordered = sorted(related, key=wordnet.noun_id)
        words = dict.fromkeys(each.lemma_names()[0].replace("_", " ") for each in ordered)
        groups[relation] = [word for word in words if word.lower() not in itself][:most]
    return groups


def _describe(sense: Any) -> dict[str, str]:
    return {"id": wordnet.noun_id(sense), "synset": sense.name(), "gloss": sense.definition()}


def likeliest_sense(
    reader: Any, label: str, is_usual: Callable[[Any, str], bool] = lambda sense, name: True
) -> Any:
    """The sense that the label states or else its likeliest physical one, or `None`."""
    if wordnet.stated_sense(label):
        return stated_synset(label)
    # "crane, hoist" means the sense that has both names.
    first, *others = [name.strip().lower() for name in label.replace("_", " ").split(",")]
    if others and (agreed := [s for s in _senses(reader, first) if lemmas(s) >= set(others)]):
        return min(agreed, key=lambda sense: _rank(sense, first))
    name = prompt_text(label).lower()
    senses = _senses(reader, name)
    senses = [sense for sense in senses if is_usual(sense, name)] or senses
    best = min(senses, key=lambda sense: _rank(sense, name), default=None)
    if best is not None and best.lexname() == "noun.plant":  # a banana is the fruit, not the herb
        return next((sense for sense in senses if sense.lexname() == "noun.food"), best)
    return best


def _is_usual(sense: Any, name: str) -> bool:
    """WordNet's order comes from old prose, where a cake is soap. The lexicon has corrected it."""
    known = lexicon()
    parents = (parent for meant in known.senses(name)[0] for parent in known.parents(meant))
    above = {each for parent in parents for each in known.spellings(parent)}
    return any(spelling(lemma) in above for each in sense.hypernyms() for lemma in lemmas(each))


def stated_synset(label: str) -> Any:
    """The sense that the label states, or `None` if it states none that can be looked up."""
    stated = wordnet.stated_sense(label)
    try:
        return wordnet.synset(stated) if stated else None
    except UnghostError:
        return None


def lemmas(sense: Any) -> set[str]:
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
    named = [lemma for lemma in sense.lemmas() if lemma.name().replace("_", " ") == name]
    try:
        return sum(lemma.count() for lemma in named or sense.lemmas()[:1])
    except OSError:  # a WordNet without cntlist.rev
        return 0
