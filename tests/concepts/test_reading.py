"""Reading what the model says: verdicts, names and words."""

import pytest

from unghost.concepts.prompts import is_settled, verdict
from unghost.concepts.words import (
    clean_words,
    is_repeating,
    named,
    vocabulary,
)
from unghost.data.spans import find_span, tokens_in

VERDICTS = {
    "cat": {
        True: [
            "Yes.",
            " YES",
            "**yes**",
            "Cat",
            '"cat".',
            "Cats!",
            "Answer: yes",
            "There is a cat on the sofa.",
        ],
        False: [
            *("No.", "no, a dog", "No-cat", "NO_CAT", "Nocat", "No-name", "UNK", "<unk>", "Thing."),
            *(
                "The image does not contain a cat.",
                "There isn't a cat.",
                "I see no cat",
                "It is nothing like a cat.",
            ),
        ],
        None: ["", "...", "A catalogue.", "Nobody knows", "Yesterday"],
    },
    "noodles": {True: ["Noodles", "noodles."], False: ["No", "No-noodles", "No noodles."]},
    "no parking sign": {
        True: ["No parking sign", "no-parking sign.", "Yes, a no parking sign"],
        False: ["No.", "No-no parking sign", "It does not show a no parking sign."],
    },
    "hot dog": {True: ["Hot dog", "hotdog", "Two hot-dogs"], False: ["No-hot dog"], None: ["Dog"]},
    "c++ (book)": {True: ["A C++ book."]},
}
CASES = [(c, a, v) for c, each in VERDICTS.items() for v, answers in each.items() for a in answers]


@pytest.mark.parametrize(("concept", "answer", "expected"), CASES)
def test_a_verdict_is_read_and_stopping_early_never_changes_it(concept, answer, expected):
    assert verdict(answer, concept) is expected
    for start in (answer[:end] for end in range(len(answer))):
        assert not is_settled(start, concept) or verdict(start, concept) is expected


@pytest.mark.parametrize("concept", ["cat", "---"])
def test_a_plain_verdict_ends_the_answer(concept):
    assert [is_settled(a, concept) for a in ("Yes,", "No.", "No", "The ")] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("answer", "names"),
    [
        ("Cat, Hot-Dog,  sofa.", ["cat", "hot dog", "sofa"]),
        ("1. cat\n2. red bus\n", ["cat", "red bus"]),
        ("Oven 2. Trash can, t-shirt, 3 cups", ["oven", "trash can", "t shirt", "cups"]),
        ("The image shows a cat on a sofa.", ["cat", "sofa"]),
        ("big old red double bus, x, 42, 猫", ["猫"]),
    ],
)
def test_names_are_normalised(answer, names):
    assert named(answer) == names


def test_a_name_that_was_cut_is_dropped_and_a_loop_is_noticed():
    assert named("cat, gira", cut_short=True) == named("cat,", cut_short=True) == ["cat"]
    assert is_repeating("cat, dog, cat, dog, cat, d")
    assert not is_repeating("cat, dog, cat, bus, ")


def test_spellings_merge_and_the_commonest_are_kept():
    per_image = [["cats", "cat", "hotdog"], ["cat", "hot dog"], ["cats", "hot dog", "bus"]]
    assert vocabulary(per_image, 2) == {"cat": {0, 1, 2}, "hot dog": {0, 1, 2}}


@pytest.mark.parametrize(
    "pair", ["buses bus", "benches bench", "berries berry", "knives knife", "people person"]
)
def test_a_plural_joins_its_singular(pair):
    plural, singular = pair.split()
    assert vocabulary([[plural], [singular]], 9) == {singular: {0, 1}}


@pytest.mark.parametrize("pair", ["kites kit", "tubes tub", "caves cafe", "glasses glass"])
def test_lookalikes_stay_apart(pair):
    assert len(vocabulary([[name] for name in pair.split()], 9)) == 2


def test_a_mention_is_the_word_or_its_plural():
    assert find_span("He cares for puppies", "puppy") == (13, 20)
    assert find_span("He cares for puppies", "car") is None


def test_a_phrase_is_its_whole_span_and_only_that():
    pieces = ["A", " hot", "dogger", "'s", " Hot", " do", "gs", "."]
    assert tokens_in(pieces, find_span("".join(pieces), "hot dog")) == [4, 5, 6]
    assert find_span("A catalogue, a bobcat", "cat") is None


def test_grounded_words_are_whole_words():
    words = clean_words([" gir", "affe", " the", ".", " Zebra", " zebra", "ing"], "giraffe")
    assert words == ["giraffe", "zebra"]
