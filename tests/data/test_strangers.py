import pytest

from unghost import UnghostWarning
from unghost.data.strangers import nearest_class, warn_of_strangers

CLASSES = ["soda", "hot dog", "dog", "person", "couch", "chair", "tv", "motorcycle", "cat, grass"]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a person", "person"),
        ("sofa", "couch"),
        ("a red sofa", "couch"),
        ("dogs", "dog"),
        ("a hot dog", "hot dog"),
        ("television", "tv"),
        ("motorcyle", "motorcycle"),
        ("cat", "cat, grass"),
        ("beagle", "dog"),
        ("woman", "person"),
    ],
)
def test_the_nearest_class(prompt, expected):
    assert nearest_class(prompt, CLASSES) == expected


def test_one_short_warning_for_any_number():
    strangers = {"crane": ["n1 crane", "n2 crane"]} | {f"sofa {n}": [] for n in range(2000)}
    with pytest.warns(UnghostWarning, match="fits both 'n1 crane' and .* 1,996 more") as caught:
        warn_of_strangers(strangers, CLASSES, "it is unknown")
    assert [len(str(each.message)) < 400 for each in caught] == [True]
    with pytest.warns(UnghostWarning, match="the labels name no class"):
        warn_of_strangers({"cat": []}, [], "it is unknown")
