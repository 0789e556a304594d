"""The WordNet strategy."""

from collections.abc import Iterable
from typing import Any

from unghost._utils import checks
from unghost._utils.loops import progress
from unghost.data import wordnet
from unghost.dictionary.mapping import Dictionary, assemble
from unghost.dictionary.names import as_classes, folded_name, report_missing
from unghost.dictionary.senses import choose_sense, names

_MANY = 2000


def from_wordnet(
    classes: Iterable[str], *, include_classes: bool = True, per_relation: int | None = None
) -> Dictionary:
    """Give each class its WordNet hypernyms, hyponyms and siblings, but none of its synonyms.

    Args:
        classes: Names, WordNet ids (``n02084071``) or synset names (``dog.n.01``). A bare name
            takes its likeliest physical sense, which `provenance["senses"]` records.
        include_classes: Make every class a distractor for the others too.
        per_relation: The most words to take from each of the three relations.
    """
    labels = as_classes(classes)
    if per_relation is not None:
        per_relation = checks.whole_number(per_relation, "per_relation")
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
            if (sense := choose_sense(reader, label)) is None:
                missing[label] = "WordNet has no such noun; give an id, or a name such as dog.n.01"
            else:
                itself = names(sense) | {folded_name(label)}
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
