import json
import os
import pickle
import sys

import pytest

from support import SHARED_DATA
from unghost import UnghostError
from unghost.data.labels import class_names
from unghost.dictionary import Dictionary, from_classes, load
from unghost.dictionary.distractors import as_distractors

AUTHORS = SHARED_DATA / "dictionaries"
TENCH, CRANE_BIRD, CRANE_MACHINE = "n01440764", "n02012849", "n03126707"

# Users keep such files. Never edit this one: a new format gets a new sample beside it.
VERSION_1 = """{
  "format": "unghost-dictionary",
  "format_version": 1,
  "strategy": "wordnet",
  "provenance": {"wordnet": "3.0", "missing": {"stop sign": "WordNet has no such noun"}},
  "shared": ["sofa", "couch", "café", "stop sign"],
  "entries": {"sofa": {"hypernyms": ["seat"], "siblings": ["bench"]}, "café": ["bistro"]},
  "synonyms": {"sofa": ["couch"]}
}"""


@pytest.fixture(autouse=True)
def _names_from_timm(monkeypatch):
    monkeypatch.setitem(sys.modules, "nltk.data", None)


def test_a_version_1_file_still_opens(tmp_path):
    (tmp_path / "d.json").write_text(VERSION_1, encoding="utf-8")
    words = load(tmp_path / "d.json")
    assert dict(words) == {
        "sofa": ("seat", "bench", "café", "stop sign"),
        "café": ("bistro", "sofa", "couch", "stop sign"),
    }
    assert words.provenance == {"strategy": "wordnet", **json.loads(VERSION_1)["provenance"]}


def test_a_list_can_come_through_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, b"dog\nsofa\n")
    os.close(writer)
    with open(reader):
        assert as_distractors(f"/dev/fd/{reader}") == ("dog", "sofa")


def test_own_words_then_shared_without_the_target():
    words = Dictionary({"Hot_Dog": ["bun", "hot dog", "cat"]}, shared=["cat", "Hot dog", "ice_tea"])
    assert words["hot dog"] == words.get("HOT DOG") == ("bun", "cat", "ice tea")
    assert words.get("cat") == ("Hot dog", "ice tea")
    assert list(words) == ["Hot_Dog"]
    assert "cat" not in words
    with pytest.raises(KeyError):
        words["cat"]
    assert Dictionary({"cat": ["dog"]}).get("bus") is None


@pytest.mark.parametrize("key", [TENCH, f"{TENCH} tench", "tench, Tinca tinca", "Tench"])
@pytest.mark.parametrize("prompt", [TENCH, f"{TENCH} tench, Tinca tinca", "TENCH"])
def test_any_spelling_finds_the_entry(key, prompt):
    assert Dictionary({key: ["carp"], "n99999999": ["x"]}).get(prompt) == ("carp",)


@pytest.mark.parametrize("key", [TENCH, f"{TENCH} tench, Tinca tinca", "Tench, Tinca_tinca"])
def test_all_the_names_of_a_class_find_its_entry(key):
    assert Dictionary({key: ["carp"]}).get("tench, Tinca tinca") == ("carp",)


def test_a_key_is_never_matched_by_cutting():
    assert Dictionary({"bird, Canada goose": ["duck"]}).get("bird") is None
    assert Dictionary({"bird": ["bat"]}).get("bird, Canada goose") is None
    assert Dictionary({"cardigan": ["coat"]}).get("Cardigan, Cardigan Welsh corgi") is None
    both = Dictionary({"Cardigan, Cardigan Welsh corgi": ["fox"], "cardigan": ["coat"]})
    assert both.get("CARDIGAN") == ("coat",)


def test_a_saved_class_is_not_its_own_distractor(tmp_path):
    from_classes(class_names(["sofa, couch", "cat"])).save(tmp_path / "d.json")
    assert dict(load(tmp_path / "d.json")) == {"sofa, couch": ("cat",), "cat": ("sofa",)}


def test_one_sense_never_stands_for_another():
    both = Dictionary({CRANE_BIRD: ["heron"], CRANE_MACHINE: ["hoist"]})
    assert both.get(f"{CRANE_MACHINE} crane") == ("hoist",)
    assert both.get("crane") is None
    assert Dictionary({CRANE_BIRD: ["heron"]}).get(CRANE_MACHINE) is None


def test_is_an_immutable_value():
    source = {"cat": ["dog"]}
    words = Dictionary(source)
    source["cat"].append("bus")
    words.entries.clear()
    words.provenance.clear()
    assert words == {"cat": ("dog",)}
    assert words.get("CAT") == ("dog",)
    assert {pickle.loads(pickle.dumps(words)), words} == {Dictionary({"cat": ["dog"]})}
    assert words != Dictionary({"cat": ["dog"]}, shared=["bus"])


def test_saving_keeps_the_groups(tmp_path):
    words = Dictionary({"café": {"near": ["bar"], "far": ["bar", "inn"]}}, shared=["bus"])
    words.save(tmp_path / "a.json")
    again = load(tmp_path / "a.json")
    again.save(tmp_path / "b.json")
    saved = json.loads((tmp_path / "b.json").read_text("utf-8"))
    assert again == words
    assert again.entries == {"café": ("bar", "inn")}
    assert (saved["format"], saved["format_version"]) == ("unghost-dictionary", 1)
    assert saved["entries"] == {"café": {"near": ["bar"], "far": ["bar", "inn"]}}


def test_class_names_are_stored_once(tmp_path):
    classes = [f"class {number}" for number in range(20_000)]
    from_classes(classes).save(tmp_path / "d.json")
    assert (tmp_path / "d.json").stat().st_size < 60 * len(classes)
    words = load(tmp_path / "d.json")
    assert words["class 0"] == tuple(classes[1:])
    assert words.provenance == {"strategy": "classes", "missing": {}}
    assert as_distractors(words) == tuple(classes)


@pytest.mark.parametrize("classes", ["cat", [], ["cat", " "], ["cat", 3], None])
def test_bad_classes(classes):
    with pytest.raises(UnghostError, match="classes"):
        from_classes(classes)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("d.txt", "dog\nhot_dog\n", ("dog", "hot dog")),
        ("d.csv", "id;word\n1;dog\n2;bus\n", ("dog", "bus")),
        ("d.txt", 'sign: {"a": ["b"]}\ndog', ('sign: {"a": ["b"]}', "dog")),
        ("d.json", '{"cat": ["dog"], "cat": ["fox"]}', {"cat": ("dog", "fox")}),
        ("d.json", '["dog"]', ("dog",)),
        ("d.json", r'["\u001b[32mdog\u001b[0m", "dog\u0000"]', ("dog",)),
        ("d.json", '{"note": "mine", "distractors": ["dog"]}', ("dog",)),
        ("d.json", '{"0": "dog"}', ("dog",)),
        ("d.json", '{"cat": ["dog"]}', {"cat": ("dog",)}),
        ("d.json", '{"label": ["sticker"]}', {"label": ("sticker",)}),
        ("d.json", '{"format": ["dog"]}', {"format": ("dog",)}),
        ("d.txt", '\ufeffHere:\r\n```json\r\n{"cat": {"a": ["dog"]}}\r\n```', {"cat": ("dog",)}),
    ],
)
def test_forms_of_file(tmp_path, name, text, expected):
    (tmp_path / name).write_bytes(text.encode())
    assert as_distractors(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "unghost-dictionary", "format_version": 2}', "version is 2.*upgrade"),
        ('{"format": "unghost-dictionary", "format_version": "1"}', "format_version"),
        ('{"format": "other", "format_version": 1, "words": ["a"]}', "right file"),
        ('{"format": "unghost-dictionary", "format_version": 1, "entries": []}', "'entries'"),
        ('{"cat": ["dog"], "bus": "car"}', "'bus' must be a list of words"),
        ('{"cat": ["dog", null]}', "'cat'.*None is not one"),
        ('{"cat": []}', "empty"),
        ('{"cat": ["dog"], "bus": ["car"', "line 1.*not valid JSON"),
    ],
)
def test_bad_files_are_named(tmp_path, text, message):
    (tmp_path / "d.json").write_text(text)
    with pytest.raises(UnghostError, match=rf"d\.json.*{message}"):
        load(tmp_path / "d.json")


@pytest.mark.skipif(not AUTHORS.is_dir(), reason="needs the OSP authors' dictionaries")
@pytest.mark.parametrize("model", ["gemini", "gpt-oss"])
@pytest.mark.parametrize(
    ("dataset", "targets", "prompt"), [("coco", 79, "Dining_table"), ("imagenet-seg", 445, "pup")]
)
def test_the_authors_files(model, dataset, targets, prompt):
    words = as_distractors(AUTHORS / f"{model}-{dataset}.json")
    assert isinstance(words, Dictionary)
    assert len(words) == targets
    assert 35 <= len(words.get(prompt)) <= 42
