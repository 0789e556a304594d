"""Which of a dataset's classes the phrases of a caption name."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from unghost.chat.phrases import Mention, mentions
from unghost.data.labels import prompt_text
from unghost.data.lexicon import Sense, lexicon, singulars, spelling

_WORD = re.compile(r"\S+")
# The lists are model-written. WordNet has too many people: a "minimalist", a bread "maker".
_PEOPLE = (
    "person, people, individual, someone, man, woman, lady, gentleman, guy, adult, child, kid, "
    "boy, girl, baby, infant, toddler, teenager, mother, father, bride, crowd, player, athlete, "
    "batter, catcher, umpire, referee, spectator, skier, snowboarder, skateboarder, skater, "
    "surfer, swimmer, rider, cyclist, motorcyclist, biker, jockey, driver, passenger, pedestrian, "
    "tourist, customer, vendor, worker, chef, farmer, student, teacher, officer, policeman, "
    "firefighter, soldier, doctor, nurse, musician, dancer, visitor, user"
)
# What COCO's labels take a name for, and WordNet does not. For a dataset with such a class.
_ALSO = {
    "person": _PEOPLE,
    "mouse": "computer mouse",
    "tv": "monitor, computer monitor",
    "toilet": "toilet bowl, toilet seat",
    "train": "train car",
    "couch": "loveseat",
    "potted plant": "houseplant, pot plant",
    "sports ball": "tennis ball, soccer ball, golf ball, volleyball",
    "tennis racket": "racket, racquet",
    "baseball glove": "mitt",
}
# These may name either of two classes, or something that labels would not count as their class.
_UNCLEAR = (
    "bike, van, cab, ambulance, scooter, trolley, chicken, turkey, duck, calf, lamb, notebook, "
    "hammock, jug, cookie, biscuit, pancake, waffle, brownie, muffin, panda"
)
_LIKENESSES = frozenset({"toy", "stuffed", "plush", "model", "miniature", "cartoon"})


def _is_person(word: str) -> bool:
    return any(form in _PEOPLE.split(", ") for form in singulars(word))


class ClassMentions:
    def __init__(self, classes: Iterable[str]) -> None:
        spelt: dict[str, set[str]] = defaultdict(set)
        self._by_sense: dict[Sense, set[str]] = defaultdict(set)
        for name in classes:
            spelt[spelling(text := prompt_text(name))].add(name)
            for sense in lexicon().senses(text)[0]:
                self._by_sense[sense].add(name)
        self._listed: dict[str, set[str]] = {word: set() for word in _UNCLEAR.split(", ")}
        for name, words in _ALSO.items():
            if named := spelt.get(spelling(name)):
                self._listed |= dict.fromkeys(map(spelling, words.split(", ")), named)
        self._listed |= spelt

    def first(self, caption: str, question: str) -> Iterator[tuple[str, Mention, Mention]]:
        """Each class that the caption names, its first phrase, and the bare name in that phrase."""
        seen = set()
        for phrase in mentions(caption, question):
            if (found := self._named_by(caption, phrase)) and found[0] not in seen:
                seen.add(found[0])
                words = " ".join(caption[found[1] : phrase.end].split())
                words = words if words.isupper() else words.lower()
                yield found[0], phrase, replace(phrase, start=found[1], claim=words, subject=words)

    def _named_by(self, caption: str, phrase: Mention) -> tuple[str, int] | None:
        """The class, and where its name starts. The longest known ending of the phrase decides.

        So a "hot dog" is no dog, a "train station" no train, and a "baby elephant" no person.
        """
        subject = spelling(phrase.subject)
        if not spelling(caption[phrase.start : phrase.end]).endswith(subject):
            return None  # an action or an attribute: "the bus is orange"
        words = list(_WORD.finditer(caption, phrase.start, phrase.end))
        for i, word in enumerate(words):
            ending = caption[word.start() : phrase.end]
            classes = next((self._listed[s] for s in singulars(ending) if s in self._listed), None)
            # With its adjectives, a "white horse" would be a wave.
            if classes is None and len(spelling(ending)) <= len(subject):
                classes = self._kind_of(ending)
            if classes is not None:
                is_likeness = any(before[0].lower() in _LIKENESSES for before in words[:i])
                return None if is_likeness or len(classes) != 1 else (min(classes), word.start())
        return None

    def _kind_of(self, name: str) -> set[str] | None:
        """The narrowest classes that all its usual senses are kinds of. None if it is unknown."""
        words, each = lexicon(), []
        person = words.senses("person")[0][0]
        for sense in words.senses(name)[0]:
            if person in words.broader(sense) and not _is_person(name.split()[-1]):
                return set()
            above = words.broader(sense) & self._by_sense.keys()
            narrowest = above.difference(*(words.broader(s) - {s} for s in above))
            each.append({found for s in narrowest for found in self._by_sense[s]})
        return set.intersection(*each) if each else None
