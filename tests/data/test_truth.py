import numpy as np
import pytest

from unghost.data.sources import Item
from unghost.data.truth import ABSENT, PRESENT, Truth

TENCH, CRANES = "tench, Tinca tinca", ["n02012849 crane", "n03126707 crane"]


def said(classes, prompts, labels, parts=(), **known):
    item = Item("a", "a", labels=labels, **known)
    states = Truth(classes, prompts, parts).of(item, np.arange(len(prompts)))
    return [{PRESENT: True, ABSENT: False}.get(state) for state in states]


@pytest.mark.parametrize(
    ("name", "prompts"),
    [
        (TENCH, ["tench", TENCH, "Tench"]),
        (f"n01440764 {TENCH}", ["tench", TENCH, f"n01440764 {TENCH}", "n01440764 tench"]),
        ("dog", ["dog.n.01", "n02084071 dog, domestic dog"]),
        ("traffic_light", ["Traffic light", "traffic_light", " traffic  light"]),
        ("cafe\u0301", ["Café"]),
        ("001.Black_footed_Albatross", ["black footed albatross"]),
    ],
)
def test_a_class_goes_by_each_of_its_names(name, prompts):
    for labels, expected in (((name,), True), (("bus",), False), ((), False), (None, None)):
        assert said([name, "bus"], prompts, labels) == [expected] * len(prompts)
    assert Truth([name], prompts).strangers == {}


@pytest.mark.parametrize("labels", [("person",), ("dog, grass",), ()])
def test_a_prompt_that_is_no_class_is_never_known(labels):
    classes = ["person", "dog, grass", "woman", *CRANES]
    prompts = ["a person", "dog", "woman, Indian sari", "crane"]
    assert said(classes, prompts, labels) == [None] * 4
    assert list(Truth(classes, prompts).strangers.values()) == [[], [], [], CRANES]


def test_a_class_that_a_label_may_mean_is_not_absent():
    assert said([*CRANES, "bus"], [*CRANES, "bus"], (CRANES[0],)) == [True, None, False]
    classes = ["dog", "grass", "dog, grass", "cat, grass"]
    assert said(classes, classes, ("dog, grass",)) == [None, None, True, False]


def test_two_spellings_are_one_class():
    assert said(["Hot_dog", "hot dog", "bus"], ["hot dog", "bus"], ("Hot_dog",)) == [True, False]


def test_only_what_was_looked_for_is_absent():
    classes = ["cat", "dog", "bus"]
    assert said(classes, classes, ("cat",), checked=("dog",)) == [True, False, None]
    assert said(classes, classes, ("cat",), checked=()) == [True, None, None]
    assert said(classes, classes, ("cat",), unknown=("dog",)) == [True, None, False]


def test_parts_go_by_their_own_names_or_with_the_whole():
    parts, prompts = ["head", "leg", "tail"], ["cat head", "cat leg", "cat tail", "cat"]
    assert said(["head", "cat leg"], prompts, ("head",), parts) == [True, False, None, None]
    assert Truth(["head", "cat leg"], prompts, parts).strangers == {"tail": []}
    classes = ["head", "leg", "cat", "dog"]
    assert said(classes, prompts, ("head", "cat"), parts) == [True, False, None, True]
    assert said(classes, prompts, ("head", "dog"), parts) == [None, False, None, False]
