from pathlib import Path

import pytest

from support.tiny_wordnet import write_wordnet
from unghost import UnghostError, UnghostWarning
from unghost.dictionary import from_wordnet, load
from unghost.dictionary.distractors import to_json

DEBIAN = Path("/usr/share/wordnet")
# Lemmas, lexicographer file and parent. A name's senses come in this order.
NOUNS = [
    ("animal", 5, None),
    ("seal", 10, None),
    ("seal pinniped", 5, "animal"),
    ("dog hound", 5, "animal"),
    ("cat", 5, "animal"),
    ("puppy", 5, "dog hound"),
    ("hound hound_dog", 5, "dog hound"),
    ("toy_dog", 5, "dog hound"),
    ("seal stamp", 6, None),
    ("wineglass", 6, None),
    ("block", 6, None),
    ("cake bar", 6, "block"),
    ("baked_goods", 13, None),
    ("cake", 13, "baked_goods"),
]


@pytest.fixture(autouse=True)
def _tiny_wordnet(tmp_path, monkeypatch):
    write_wordnet(tmp_path, NOUNS)
    monkeypatch.setenv("WNSEARCHDIR", str(tmp_path))


def test_neighbours_and_classes_without_synonyms(tmp_path):
    from_wordnet(["dog", "Pinniped", "Hound", "wine_glass"]).save(tmp_path / "d.json")
    words = load(tmp_path / "d.json")
    assert words["dog"] == ("animal", "puppy", "toy dog", "seal", "cat", "Pinniped", "wine glass")
    assert words["wine glass"] == ("dog", "Pinniped", "Hound")


def test_the_authors_variant():
    words = from_wordnet(["dog", "cat"], include_classes=False, per_relation=1)
    assert words.shared == ()
    assert to_json(words)["entries"]["dog"] == {
        "hypernyms": ("animal",),
        "hyponyms": ("puppy",),
        "siblings": ("seal",),
    }


@pytest.mark.parametrize(
    ("label", "synset"),
    [
        ("seal", "seal.n.02"),
        ("cake", "cake.n.02"),
        ("Seals", "seal.n.02"),
        ("seal.n.03", "seal.n.03"),
        ("seal, stamp", "seal.n.03"),
        ("n00001800", "seal.n.03"),
        ("n00000400 seal", "seal.n.01"),
    ],
)
def test_the_sense_is_chosen_and_recorded(label, synset):
    assert from_wordnet([label, "cat"]).provenance["senses"][label]["synset"] == synset


def test_entries_are_found_by_sense():
    words = from_wordnet(["n00000600", "dog.n.01"], include_classes=False)
    assert words["seal.n.02"] == words["seal"] == ("animal", "dog", "cat")
    assert words["n00000800"] == words["dog"]
    assert words.get("seal.n.03") is None


def test_what_wordnet_lacks_is_reported():
    lacking = ["stop sign", "n99999999", "dog.n.09"]
    with pytest.warns(UnghostWarning, match="3 of 4 classes.*'stop sign'"):
        words = from_wordnet(["cat", *lacking])
    assert list(words.provenance["missing"]) == lacking
    assert words.get("stop sign") == ("cat", "dog")
    with pytest.raises(UnghostError, match="No class got any words"):
        from_wordnet(lacking)


@pytest.mark.skipif(not (DEBIAN / "data.noun").exists(), reason="needs Debian's wordnet-base")
def test_real_names_mean_things(monkeypatch):
    monkeypatch.setenv("WNSEARCHDIR", str(DEBIAN))
    expected = {
        "tiger": "tiger.n.02",
        "hot dog": "hotdog.n.02",
        "kite": "kite.n.03",
        "crane": "crane.n.04",
        "banana": "banana.n.02",
        "toilet": "toilet.n.02",
        "cake": "cake.n.03",
        "turtle": "turtle.n.02",
        "man": "man.n.01",
        "person": "person.n.01",
    }
    senses = from_wordnet(list(expected)).provenance["senses"]
    assert {label: sense["synset"] for label, sense in senses.items()} == expected
