import pickle

import pytest

from unghost._utils.errors import UnghostError
from unghost.data.labels import class_names, prompt_text, readable


@pytest.mark.parametrize(
    ("label", "prompt"),
    [
        ("tench, Tinca tinca", "tench"),
        ("tabby, tabby cat", "tabby"),
        ("ashcan, trash can, garbage can", "ashcan"),
        ("hotdog, hot dog, red hot", "hotdog"),
        ("traffic_light", "traffic light"),
        ("bow_(weapon)", "bow (weapon)"),
        ("n01440764 tench, Tinca tinca", "tench"),
        ("n04256520\tsofa, couch, lounge", "sofa"),
        ("n02099601-golden_retriever", "golden retriever"),
        ("dog.n.01", "dog"),
        ("hot_dog.n.02", "hot dog"),
        ("001.Black_footed_Albatross", "Black footed Albatross"),
        ("/a/apartment_building/outdoor", "apartment building outdoor"),
        ("  cafe\u0301 \n table ", "café table"),
    ],
)
def test_dataset_spellings(label, prompt):
    assert readable(label) == prompt
    assert readable(prompt) == prompt
    assert [prompt_text(name) for name in class_names([label])] == [prompt]


@pytest.mark.parametrize(
    "phrase",
    [
        "a red, shiny car",
        "salt, pepper and oil",
        "fluffy, white dog",
        "tall, dark, handsome man",
        "a dog, a small dog",
        "red car, blue car",
        "dog, Christmas tree",
        "car, carpet",
        "dog, grass",
        "dog, hound",
        "woman, Indian sari",
        "bird, Canada goose",
        "red car, blue car, green car",
        "Paris, France",
        "1,000 balloons",
        "3.5mm jack",
        "t-shirt",
        "../<script>",
        "猫",
        "🐈",
    ],
)
def test_phrases_stay_whole(phrase):
    assert readable(phrase) == prompt_text(phrase) == phrase


@pytest.mark.parametrize(
    "typed",
    [
        "tench, Tinca tinca",
        "sofa, couch",
        "007.jpg",
        "/r/aww",
        "__init__",
        "a sign that says user_name",
    ],
)
def test_typed_text_is_whole_even_if_it_looks_like_a_class(typed):
    assert prompt_text(typed) == typed


@pytest.mark.parametrize(
    ("typed", "text"),
    [
        ("traffic_light", "traffic light"),
        ("n01440764 tench, Tinca tinca", "tench"),
        ("hot_dog.n.02", "hot dog"),
    ],
)
def test_typed_names_with_underscores_or_a_wordnet_id(typed, text):
    assert prompt_text(typed) == text


def test_two_classes_are_not_shortened_to_one_text():
    classes = ["cardigan", "Cardigan, Cardigan Welsh corgi", "001.Fox", "002.Fox", "sofa, couch"]
    names = pickle.loads(pickle.dumps(class_names(classes)))
    assert list(names) == classes
    assert list(map(prompt_text, names)) == [*classes[:4], "sofa"]


def test_a_long_list_is_not_cut_to_its_first_name():
    things = ", ".join(f"red thing{number}" for number in range(100))
    assert readable(things) == things


@pytest.mark.parametrize("label", ["", " \t\n", "___", "\u200b", "\x1b[0m"])
def test_blank(label):
    with pytest.raises(UnghostError, match="prompt"):
        readable(label)
