import tarfile

import pytest
import torch
from PIL import Image

from support.scripted_lvlm import NAMES, Misnaming, ScriptedLVLM, scene, write_classes
from support.tiny_datasets import write_coco
from support.tiny_scorers import save_tiny_bert
from unghost import UnghostError, UnghostWarning, concepts


@pytest.fixture(scope="module")
def judges(model_folder, tmp_path_factory):
    bert = save_tiny_bert(tmp_path_factory.mktemp("bert"))
    return {"clip_model": str(model_folder), "bert_model": str(bert)}


@pytest.fixture
def classes(tmp_path):
    return write_classes(tmp_path / "classes")


def test_only_new_images_of_the_concepts_are_measured(found, classes, judges, tmp_path):
    scene(0, "cat", "dog").save(classes / "cat" / "discovered on.png")
    scene(9, "dog").save(classes / "cat" / "mislabelled.png")
    (classes / "dog" / "bad.png").write_text("hello")
    (classes / "zebra").mkdir()
    scene(8).save(classes / "zebra" / "0.png")
    found.save(tmp_path / "saved")
    opened = concepts.load(tmp_path / "saved", model=ScriptedLVLM())
    with torch.inference_mode():
        content = concepts.evaluate(opened, classes, batch_size=3, **judges).to_dict()
    left_out = {"unreadable": 1, "discovered_on": 1, "with_another_subject": 1}
    assert content["images"] == {"offered": 10, "used": 7, **left_out}
    assert [each["item"] for each in content["skipped"]] == ["dog/bad.png"]
    (result,) = content["results"]
    assert result["top1"]["image"]["mean"] == pytest.approx(6 / 7)
    assert result["top1"]["text"]["mean"] == 1
    assert result["named_in_top_five"] == 3
    deletion, insertion = result["deletion"][0], result["insertion"][0]
    assert deletion[0] == insertion[-1] > 0.85
    assert deletion[-1] == insertion[0] == pytest.approx(1 / 12)  # uniform over the vocabulary


@pytest.mark.parametrize("kind", ["glob", "manifest", "tars"])
def test_labels_come_from_any_source_that_has_them(found, classes, judges, tmp_path, kind):
    dataset, options = f"{classes}/*/*.png", {}
    if kind == "manifest":
        dataset, options = tmp_path / "labels.csv", {"images": classes}
        rows = [f"{name}/{i}.png,{name}" for name in NAMES for i in (0, 1)]
        dataset.write_text("\n".join(["image,label", *rows]))
    elif kind == "tars":
        dataset = tmp_path / "shards"
        for name in NAMES:
            (dataset / name).mkdir(parents=True)
            with tarfile.open(dataset / name / "0.tar.gz", "w:gz") as tar:
                tar.add(classes / name, name)
    rows = concepts.evaluate(found, dataset, **options, **judges).rows()
    pairs = sorted((row["label"], row["concept"]) for row in rows if row["mode"] == "image")
    assert pairs == sorted(2 * [(name, name) for name in NAMES])


def test_an_unknown_subject_and_a_concept_that_is_no_class(found, classes, judges):
    rows = ["cat/0.png,cat", "cat/1.png,cat;bus", "dog/0.png,beagle", "dog/1.png,[]"]
    (manifest := classes / "labels.csv").write_text("\n".join(["image,label", *rows]))
    with pytest.warns(UnghostWarning, match=r"'dog' \(nearest class: 'beagle'\)"):
        counts = concepts.evaluate(found, manifest, **judges).to_dict()["images"]
    assert [counts[n] for n in ("used", "with_another_subject", "without_a_known_subject")] == [
        1,
        1,
        2,
    ]


def test_two_classes_are_not_shortened_to_one_subject(found, classes, judges, tmp_path):
    manifest = tmp_path / "labels.csv"
    manifest.write_text('image,label\ndog/0.png,dog\ndog/1.png,"dog, domestic dog"')
    rows = concepts.evaluate(found, manifest, images=classes, **judges).rows()
    assert {(row["image"], row["label"]) for row in rows} == {("dog/0.png", "dog")}


def test_a_coco_file_may_have_its_images_elsewhere(scenes, judges, tmp_path):
    write_coco(tmp_path, images=2)
    (tmp_path / "images").rename(tmp_path / "elsewhere")
    made = concepts.discover(scenes, ScriptedLVLM())
    result = concepts.evaluate(
        made, tmp_path / "instances.json", images=tmp_path / "elsewhere", **judges
    )
    assert result.to_dict()["images"]["used"] == 2


def test_clip_score_is_the_models_own_cosine(found, classes, judges, tiny):
    clip = tiny("transformers-siglip")
    rows = [r for r in concepts.evaluate(found, classes, **judges).rows() if r["mode"] != "text"]
    inputs = clip.processor(
        text=[f"a photo of {', '.join(row['words'].split())}." for row in rows],
        images=[Image.open(classes / row["image"]) for row in rows],
        padding="max_length",
        max_length=clip.model.config.text_config.max_position_embeddings,
        return_tensors="pt",
    )
    with torch.no_grad():
        # SigLIP is trained without an attention mask.
        output = clip.model(input_ids=inputs.input_ids, pixel_values=inputs.pixel_values)
    cosines = torch.cosine_similarity(output.text_embeds, output.image_embeds)
    assert cosines.max() > 0.02
    expected = (2.5 * cosines.clamp(min=0)).tolist()
    assert [row["clip_score"] for row in rows] == pytest.approx(expected, abs=0.01)


def test_the_ablation_shares_its_passes_and_holds_images_out(classes, judges):
    model = ScriptedLVLM()
    content = concepts.compare(
        classes, model, decomposers="semi-nmf", prompts=["P1", "P3"], **judges
    ).to_dict()
    titles = ["cgdl, semi-nmf, P1", "cgdl, semi-nmf, P3", "cox-lmm, semi-nmf"]
    assert [result["title"] for result in content["results"]] == titles
    for result in content["results"]:
        assert result["top1"]["image"] == {"mean": 1, "std": 0, "images": 3}
    # Three images to discover in, their crops, three to measure on, and two greys.
    # The first three are also captioned, and one grey also serves discovery.
    assert len(model.looked) - 4 == len(set(model.looked)) == 3 + 18 + 3 + 2
    assert sum(text.startswith("Is there a clear") for _, text in model.asked) == 21 * len(NAMES)


def test_a_variant_that_finds_nothing_is_listed(classes, judges):
    result = concepts.compare(classes, ScriptedLVLM(mumbles=True), decomposers="simple", **judges)
    assert [each["title"] for each in result.to_dict()["results"]] == ["cox-lmm, simple"]
    assert "cgdl, simple, yes-no: No concept was found" in result.table()


def test_mistakes_are_named(found, scenes, classes, judges):
    other = concepts.discover(scenes, ScriptedLVLM("another"))
    with pytest.raises(UnghostError, match="found in another, and scripted"):
        concepts.evaluate([found, other], classes, **judges)
    with pytest.raises(UnghostError, match="class folders"):
        concepts.evaluate(found, [scene(0, "cat")], **judges)
    with pytest.raises(UnghostError, match="6 discovered on"):
        concepts.compare(classes, ScriptedLVLM(), decomposers="simple", train=classes, **judges)


def test_the_controls_lose_where_only_the_images_tell_the_concepts_apart(scenes, classes, judges):
    model = Misnaming()
    found = [concepts.discover(scenes, model, concepts=NAMES, contrast=on) for on in (True, False)]
    evaluation = concepts.evaluate(found, classes, **judges)
    content = evaluation.to_dict()
    contrasted, bases = (result["controlled"] for result in content["results"])
    assert content["results"][1]["title"] == "cgdl, semi-nmf, yes-no, no-contrast"
    assert (contrasted["top1"], contrasted["auroc"]) == (1, 1)
    best = max(control["top1"] for control in content["controls"])
    assert max(best, bases["top1"]) < 1
    assert contrasted["lead"]["top1"]["mean"] == pytest.approx(1 - best)
    assert "control: unembedding" in evaluation.table()


def test_a_name_fits_on_its_own_images_only(bases, classes, judges):
    scene(9, "dog").save(classes / "cat" / "mislabelled.png")
    content = concepts.evaluate(bases, classes, **judges).to_dict()
    fits = content["results"][0]["controlled"]["fits"]
    assert fits.pop("other_name") in (0, pytest.approx(1 / 7))  # if "dog" is drawn for that one
    expected = {"own_name": 6 / 7, "on_grey": 0, "subject": 6 / 7, "other_subject": 1 / 7}
    assert fits == pytest.approx(expected)
    assert [control["top1"] for control in content["controls"]] == pytest.approx([6 / 7] * 4)
