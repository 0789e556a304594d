"""What the model is given for a prompt, and that every result shows it."""

import json
import re

import numpy as np
import pytest
import torch

import unghost
from support.tiny_datasets import write_coco
from support.tiny_models import photo
from unghost import OSP, UnghostError, UnghostWarning, evaluation
from unghost.data.datasets import open_dataset
from unghost.data.labels import class_names
from unghost.dictionary import Dictionary, from_classes
from unghost.dictionary.relatives import Usage, relatives
from unghost.report.page import write_report

WHOLE = ["woman, Indian sari", "bird, Canada goose", "red car, blue car, green car", "sofa, couch"]
SPELT, READ = ["n04256520 sofa, couch", "hot_dog"], ["sofa", "hot dog"]


@pytest.fixture
def coco(tmp_path):
    folder = write_coco(tmp_path / "data", images=3)
    document = json.loads((folder / "instances.json").read_text())
    document["categories"][-1]["name"] = "sofa, couch"
    (folder / "instances.json").write_text(json.dumps(document))
    return folder


def test_typed_text_reaches_the_library_whole(tiny, explainer):
    case, texts = tiny("transformers-siglip"), [text.lower() for text in WHOLE]
    tokens = case.processor.tokenizer(
        texts, padding="max_length", max_length=40, return_tensors="pt"
    )
    with torch.no_grad():
        expected = torch.nn.functional.normalize(
            case.model.text_model(tokens.input_ids).pooler_output
        )
    plan = explainer.embedding_plan(WHOLE, explainer.settings({"template": "{}"}))
    torch.testing.assert_close(plan.targets, expected)
    assert (plan.texts, OSP(WHOLE).dictionary) == (WHOLE, tuple(WHOLE))


def test_results_in_one_image_show_the_text(explainer):
    result = explainer.explain(photo(), SPELT)
    torch.testing.assert_close(result.grids, explainer.explain(photo(), READ).grids)
    assert (result.prompts, result.texts) == (SPELT, READ)
    assert [each["text"] for each in result.to_dict()["prompts"]] == READ
    parts = explainer.segment(photo(), ["front_leg", "head"], within="hot_dog").to_dict()
    assert [each["text"] for each in parts["prompts"]] == ["hot dog front leg", "hot dog head"]
    assert explainer.compare(photo(), *SPELT).to_dict()["texts"] == READ
    leaks = evaluation.leakage(explainer, [*SPELT, "cat"])
    assert leaks.to_dict()["texts"] == dict(zip(SPELT, READ, strict=True))
    assert evaluation.ghost_sources(explainer, photo(), "hot_dog").to_dict()["text"] == "hot dog"


@pytest.mark.parametrize("command", ["explain", "segment", "compare", "run"])
def test_commands_print_the_text(run_cli, model_folder, command):
    photo().save("a.png")
    done = run_cli(command, "a.png", "-p", "hot_dog", "-p", "cat", "--model", model_folder)
    assert (done.status, done.out.count("read as"), "read as “hot dog”" in done.out) == (0, 1, True)


@pytest.mark.parametrize("kind", ["transformers-siglip", "open_clip-clip"])
def test_a_prompt_that_the_window_cuts_shows_what_is_left(tiny, kind):
    explainer = tiny(kind).explainer
    with pytest.warns(UnghostWarning, match="was cut"):
        result = explainer.explain(photo(), "dog " * 100 + "cat", osp=False)
    (text,) = result.texts
    assert set(text.split()) == {"dog"}
    again = explainer.explain(photo(), text, osp=False, template="a photo of a {}")
    torch.testing.assert_close(again.similarity, result.similarity)


def test_a_datasets_classes_are_shortened_and_shown(explainer, coco, tmp_path):
    dataset, texts = open_dataset(coco), {"sofa, couch": "sofa"}
    assert explainer.explain(photo(), dataset.classes[-1:]).texts == ["sofa"]
    result = evaluation.evaluate(explainer, dataset, protocols="absent", limit=2)
    assert result.to_dict()["texts"] == texts
    assert "sofa, couch: read as “sofa”" in result.table()
    run = unghost.run(explainer, coco / "instances.json", out=tmp_path / "run")
    assert run.manifest["texts"] == texts
    result.save(tmp_path / "evaluation")
    for folder in ("run", "evaluation"):
        assert re.search('"text": ?"sofa"', write_report(tmp_path / folder).read_text())
    typed = list(map(str, dataset.classes))
    with pytest.raises(UnghostError, match="'sofa, couch' as another text"):
        unghost.run(explainer, coco / "instances.json", typed, out=tmp_path / "run")


@pytest.mark.parametrize(("phrase", "name"), [("dog, grass", "dog grass"), ("hot, dog", "hot dog")])
def test_no_name_runs_over_a_comma(phrase, name):
    assert relatives(name, "cat").usage is not Usage.PHRASE
    kin = relatives(phrase, "cat")
    assert (kin.usage, kin.neighbours) == (Usage.PHRASE, {})


def test_classes_that_only_their_ids_tell_apart_are_named(explainer):
    with pytest.warns(UnghostWarning, match="'n02012849 crane' and 'n03126707 crane' as 'crane'"):
        explainer.explain(photo(), class_names(["n02012849 crane", "n03126707 crane"]), osp=False)


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ({"dog": torch.ones(32)}, "mapping.*Query"),
        (unghost.dictionary.from_classes(["cat", "dog"]), "mapping"),
        (torch.ones(512), "Tensor.*Query"),
        (np.ones((2, 512)), "ndarray.*Query"),
        (["cat", torch.ones(300, 3)], "Prompt 2 .*Query"),
        ([("dog", np.ones(512))], "Prompt 1 .*Query"),
        ({"cat", "dog"}, "sorted"),
        (b"cat", "b'cat': give text"),
    ],
)
def test_what_is_not_text_gets_one_short_line(explainer, prompts, message):
    with pytest.raises(UnghostError, match=message) as caught:
        explainer.explain(photo(), prompts)
    assert len(str(caught.value)) < 200
    assert "\n" not in str(caught.value)


def test_an_array_of_strings_is_a_list(explainer):
    assert explainer.explain(photo(), np.array(["cat", "dog"]), osp=False).texts == ["cat", "dog"]


@pytest.mark.parametrize(
    ("osp", "cause"),
    [
        (OSP(["cat"]), "no distractor other than itself"),
        (OSP(["cat"], max_cosine=1), "no distractor other than itself"),
        (OSP(["cat"], max_cosine=0.5), "no distractor other than itself"),
        (OSP({"cat": ["Cat"]}), "no distractor other than itself"),
        (OSP(["cat!"], max_cosine=0.9995), "reads every distractor as the prompt itself"),
    ],
)
def test_a_distractor_equal_to_its_prompt(tiny, osp, cause):
    with pytest.warns(UnghostWarning, match=f"{cause}. Add other words"):
        tiny("open_clip-siglip").explainer.explain(photo(), "cat", osp=osp)


@pytest.mark.parametrize("as_class", [False, True])
@pytest.mark.parametrize("spelt", ["sofa, couch", "001.Black_footed_Albatross"])
def test_a_class_is_not_its_own_distractor_in_another_spelling(explainer, spelt, as_class):
    typed, classes = [spelt, "cat", "bus"], class_names([spelt, "cat", "bus"])
    prompt, listed = (classes[0], typed) if as_class else (spelt, classes)
    expected = explainer.explain(photo(), prompt, osp=OSP(["cat", "bus"]), scale="raw")
    for words in (listed, from_classes(listed), Dictionary({spelt: ["cat"]}, shared=listed)):
        result = explainer.explain(photo(), prompt, osp=OSP(words), scale="raw")
        assert {word for word, _ in result.removed[0]} == {"cat", "bus"}
        torch.testing.assert_close(result.grids, expected.grids, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(result.presence, expected.presence)


def test_two_listed_classes_that_start_alike_are_each_others_distractors(explainer):
    classes = class_names(["sofa", "sofa, couch"])
    result = explainer.explain(photo(), classes, osp=OSP(from_classes(classes)))
    assert [[word for word, _ in each] for each in result.removed] == [["sofa, couch"], ["sofa"]]
