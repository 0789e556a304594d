"""What is read from the lexicon for a prompt: its kinds, parts and rivals."""

from itertools import product

import pytest

from unghost.data.lexicon import lexicon
from unghost.dictionary import default_vocabulary
from unghost.dictionary.relatives import COLOURS, MOST_NEIGHBOURS, Role, relatives

WORDS = default_vocabulary()


def meant(name):
    return lexicon().senses(name)[0]


def of(prompt):
    return relatives(prompt, "cat")


def role(word, prompt):
    return of(prompt).roles[WORDS.index(word)]


def rivals(prompt):
    return {*(WORDS[i] for i in of(prompt).akin), *of(prompt).neighbours}


def test_every_word_of_the_vocabulary_is_a_name_and_no_rival_of_itself():
    for i, word in enumerate(WORDS):
        kin = of(word)
        assert meant(word), word
        assert kin.roles[i] == Role.KIND, word
        assert (kin.roles[kin.akin] == Role.UNRELATED).all(), word
        assert word not in kin.neighbours
        assert len(kin.neighbours) <= MOST_NEIGHBOURS == 12


@pytest.mark.parametrize("prompt", ["dog", "car", "wheel", "person", "hand", "furniture", "leaf"])
def test_the_vocabularys_index_finds_what_overlap_does(prompt):
    def overlaps(word):
        return any(lexicon().overlap(*pair) for pair in product(meant(prompt), meant(word)))

    others = [word for word in WORDS if not word.endswith(f" {prompt}")]
    found = [word for word in others if role(word, prompt) != Role.UNRELATED]
    assert found == list(filter(overlaps, others))
    assert 1 < len(found) < len(WORDS) / 2


def test_a_word_keeps_the_senses_that_the_vocabulary_spells_out():
    assert role("computer mouse", "mouse") == role("baseball bat", "bat") == Role.KIND
    assert role("sea lion", "lion") == Role.UNRELATED


@pytest.mark.parametrize(
    ("prompt", "rival"), [("red fox", "Arctic fox"), ("orange juice", "apple juice")]
)
def test_a_name_with_a_colour_in_it_has_siblings(prompt, rival):
    assert rival in rivals(prompt)


def test_who_does_something_is_the_head_of_a_phrase():
    assert rivals("woman cooking") == {"man"}


@pytest.mark.parametrize(
    ("word", "prompt", "expected"),
    [
        ("man", "person", Role.KIND),
        ("man", "a photo of a person", Role.KIND),
        ("man", "tall person", Role.OVERLAPPING),
        ("dog", "beagle", Role.OVERLAPPING),
        ("car", "wheel", Role.OVERLAPPING),
        ("man", "person arm", Role.BODY),
        ("dog", "dog's head", Role.BODY),
        ("dog", "person head", Role.UNRELATED),
        ("dog", "hot dog", Role.UNRELATED),
    ],
)
def test_roles(word, prompt, expected):
    assert role(word, prompt) == expected


@pytest.mark.parametrize(
    ("prompt", "some", "never"),
    [
        ("black stork", {"white stork"}, {"stork", "bird"}),
        ("sheep", {"dog", "goat"}, {"lamb", "animal", "kitchen"}),
        ("car", {"bus", "truck"}, {"wheel", "taxi", "vehicle"}),
        ("man", {"woman"}, {"person", "doctor"}),
        ("cat next to a dog", {"fox"}, {"cat", "dog"}),
    ],
)
def test_rivals(prompt, some, never):
    assert some <= rivals(prompt)
    assert not never & rivals(prompt)


@pytest.mark.parametrize("prompt", ["person", "man", "woman", "doctor", "children", "arm"])
def test_people_have_no_neighbours(prompt):
    assert of(prompt).neighbours == {}


@pytest.mark.parametrize("prompt", ["white man", "a black woman", "dog with a tall white man"])
def test_people_are_not_recoloured(prompt):
    assert of(prompt).neighbours == {}


@pytest.mark.parametrize(
    "prompt", ["man in a {} shirt", "{} car by a man", "red-haired girl in {}"]
)
def test_the_things_around_people_are(prompt):
    assert prompt.format("blue") in of(prompt.format("red")).neighbours


def test_a_colour_is_a_claim_unless_it_is_in_a_name():
    others = {f"a {family[0]} car" for family in COLOURS if "silver" not in family}
    assert others <= of("a Silver car").neighbours.keys()
    assert "a gray car" not in of("a Silver car").neighbours
    assert "white cat" in of("black cat").neighbours
    for prompt in ("black stork", "orange", "golden retriever", "red and blue car"):
        assert not any(word.startswith("pink ") for word in of(prompt).neighbours), prompt


def test_an_unknown_word_has_the_rivals_of_the_nearest_known_one():
    unknown = relatives("zzyzx", "sheep")
    assert unknown.akin.tolist() == of("sheep").akin.tolist()
    assert Role.KIND not in unknown.roles
