import pytest

from unghost.evaluation.class_mentions import ClassMentions

CLASSES = (
    *("person", "dog", "hot dog", "sandwich", "bear", "teddy bear", "orange", "cat", "train"),
    *("elephant", "toilet", "chair", "bowl", "couch", "horse", "bus", "bicycle", "motorcycle"),
    *("cake", "donut", "potted plant", "dining_table", "knife", "tv", "mouse", "car", "bed"),
)


def named(caption, classes=CLASSES):
    found = ClassMentions(classes).first(caption, "Describe this image.")
    return [(name, caption[p.start : p.end], caption[b.start : b.end]) for name, p, b in found]


@pytest.mark.parametrize(
    ("things", "classes"),
    [
        ("a man, a puppy and a sofa", ["person", "dog", "couch"]),
        ("two women, some knives and three buses", ["person", "knife", "bus"]),
        ("several people", ["person"]),
        ("a tennis player", ["person"]),
        ("a bread maker, white letters and a minimalist aesthetic", []),
        ("two hot dogs", ["hot dog"]),
        ("a teddy bear", ["teddy bear"]),
        ("a polar bear", ["bear"]),
        ("an orange cat", ["cat"]),
        ("a cat and an orange", ["cat", "orange"]),
        ("a bus. The bus is orange", ["bus"]),
        ("a train station", []),
        ("a baby elephant", ["elephant"]),
        ("a toilet seat", ["toilet"]),
        ("a toilet bowl", ["toilet"]),
        ("a white horse", ["horse"]),
        ("a sea horse and a flower bed", []),
        ("a doughnut", ["donut"]),
        ("a potted plant on a wooden dining table", ["potted plant", "dining_table"]),
        ("a plant on a table", []),
        ("a bike", []),
        ("a toy train and a stuffed dog", []),
        ("a flat-screen TV and a computer mouse", ["tv", "mouse"]),
        ("a cat. There is no dog", ["cat"]),
    ],
)
def test_classes(things, classes):
    assert [name for name, *_ in named(f"The image shows {things}.")] == classes


def test_the_first_mention_with_and_without_its_adjectives():
    caption = "A large brown dog sits near a young man. The puppy is next to a woman."
    assert named(caption) == [("dog", "large brown dog", "dog"), ("person", "young man", "man")]


def test_a_name_goes_to_the_narrowest_class():
    found = named("There is a poodle and a horse.", ["animal", "dog"])
    assert [(name, words) for name, words, _ in found] == [("dog", "poodle"), ("animal", "horse")]


def test_a_class_is_found_by_its_own_name_though_that_is_unclear_elsewhere():
    assert [name for name, *_ in named("There is a van.", ["van", "truck"])] == ["van"]
