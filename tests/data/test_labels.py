import pytest

from unghost._utils.errors import UnghostError
from unghost.data.labels import readable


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
    assert readable(phrase) == phrase


def test_a_long_list_is_not_cut_to_its_first_name():
    things = ", ".join(f"red thing{number}" for number in range(100))
    assert readable(things) == things


@pytest.mark.parametrize("label", ["", " \t\n", "___", "\u200b", None, 3, b"cat", ["cat"]])
def test_blank_or_not_text(label):
    with pytest.raises(UnghostError, match="prompt"):
        readable(label)
