import shutil
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import unghost
from support.scripted_lvlm import (
    DIRECTIONS,
    LEFT,
    NAMES,
    PAIRS,
    RIGHT,
    SOURCES,
    SYNONYMS,
    Killed,
    ScriptedLVLM,
    scene,
    write_scenes,
    write_sources,
)
from support.tiny_lvlms import BUILDERS
from unghost import UnghostError, UnghostWarning, concepts
from unghost.concepts import crops, prompts
from unghost.concepts.contrast import grey
from unghost.concepts.work import open_work
from unghost.data.images import digest
from unghost.data.sources import Images, open_images
from unghost.models.lvlm import Question, load_lvlm


def counts(made):
    return {c["name"]: (c["positives"], c["negatives"]) for c in made.to_dict()["concepts"]}


def assert_planted(made):
    assert sorted(made.names) == sorted(NAMES)
    for name, vector in zip(made.names, made.vectors, strict=True):
        assert float(vector @ DIRECTIONS[name]) == pytest.approx(1, abs=0.03)


def assert_same(first, second):
    assert first.to_dict() == second.to_dict()
    assert torch.equal(first.vectors, second.vectors)


def test_the_planted_vectors_words_and_crops_are_found(bases):
    assert_planted(bases)
    assert [words[:2] for words in bases.words] == [list(pair) for pair in SYNONYMS.items()]
    assert counts(bases) == {"cat": (6, 30), "dog": (6, 30), "bus": (4, 32)}
    for concept in bases.to_dict()["concepts"]:
        assert {(c["image"], tuple(c["box"])) for c in concept["crops"]} == {
            (f"{i}.png", box)
            for i, pair in enumerate(PAIRS)
            for name, boxes in zip(pair, (LEFT, RIGHT), strict=True)
            for box in boxes
            if name == concept["name"]
        }
    assert 0 < bases.to_dict()["metrics"]["stability"] < 0.02


def test_a_contrast_adds_the_whole_images_and_puts_the_clearest_crops_first(found):
    assert counts(found) == {"cat": (6 + 3, 30 + 3), "dog": (6 + 3, 30 + 3), "bus": (4 + 2, 32 + 4)}
    assert [words[:2] for words in found.words] == [list(pair) for pair in SYNONYMS.items()]
    # Two of the dog's whole images are mainly of a cat.
    *clear, last = found.to_dict()["concepts"][1]["crops"]
    assert (last["image"] in ("0.png", "1.png"), last["box"]) == (True, [0, 0, 50, 38])
    assert min(crop["activation"] for crop in clear) > 2 * last["activation"]


def test_the_model_names_the_concepts_and_each_bag_holds_its_own_images(scenes):
    made = concepts.discover(scenes, ScriptedLVLM(), max_concepts=2)
    assert counts(made) == {"cat": (9, 12), "dog": (9, 12)}


@pytest.mark.parametrize(("cap", "size"), [({"max_crops": 34}, 34), ({"crops_per_image": 3}, 24)])
def test_caps_bound_the_bags_and_the_work(scenes, cap, size):
    model = ScriptedLVLM()
    made = concepts.discover(scenes, model, concepts=["cat"], **cap)
    assert sum(counts(made)["cat"]) == len(model.looked) - 1 == size  # and the grey picture


def test_a_bag_without_negatives_borrows_them():
    made = concepts.discover([scene(0, "cat", filled=True), scene(1, "dog")], ScriptedLVLM())
    assert counts(made) == {"cat": (7, 7), "dog": (3, 4)}
    assert made.to_dict()["notes"] == ["cat: 7 negatives came from other bags."]


def test_a_bag_with_nothing_to_borrow_still_gives_its_concept():
    images = [scene(0, "cat", filled=True)]
    basis = concepts.discover(images, ScriptedLVLM(), contrast=False).vectors[0]
    assert basis @ DIRECTIONS["cat"] > 0.99
    made = concepts.discover(images, ScriptedLVLM())
    assert made.explain(scene(9, "cat")).concept == "cat"
    assert "every crop" in made.to_dict()["notes"][0]


def test_a_concept_without_positives_is_reported(scenes):
    with pytest.warns(UnghostWarning, match="1 of 2 concepts"):
        made = concepts.discover(scenes, ScriptedLVLM(), concepts=["zebra", "cat", "Cat"])
    assert made.names == ["cat"]
    assert made.missing == {"zebra": "The model saw it in none of 42 crops."}


def test_unreadable_answers_are_not_reported_as_absence(scenes):
    with pytest.raises(UnghostError, match="None of 42 answers said yes or no"):
        concepts.discover(scenes, ScriptedLVLM(mumbles=True), concepts=["cat"])


def test_a_crop_that_two_images_share_is_encoded_once():
    first, model = scene(0, "cat"), ScriptedLVLM()
    second = first.copy()
    second.putpixel((49, 0), (0, 0, 0))  # inside one crop only
    concepts.discover([first, second], model, concepts=["cat"])
    assert len(model.looked) == len(set(model.looked)) == 7 + 3  # both wholes, and grey


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_the_same_concepts(found, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sources()
    paths, root, first = SOURCES[kind]
    images = paths if len(paths) > 1 else paths[0]
    made = concepts.discover(images, ScriptedLVLM(), concepts=NAMES, image_root=root)
    assert torch.equal(made.vectors, found.vectors)
    assert first in {crop["image"] for crop in made.to_dict()["concepts"][0]["crops"]}
    explained = dict(made.explain_many(images, image_root=root))
    assert [each.ranking[0][0] for each in explained.values()] == [subject for subject, _ in PAIRS]
    assert explained[first].ranking == found.explain(scene(0, *PAIRS[0])).ranking


def test_explaining_many_goes_past_a_bad_image_but_needs_a_good_one(found, tmp_path):
    (bad := tmp_path / "bad.png").write_text("hello")
    with pytest.warns(UnghostWarning, match=r"Skipped .*bad\.png"):
        ((name, result),) = found.explain_many([bad, scene(0, "dog")], answer="a bus")
    assert (name, result.answer) == ("image 2", "a bus")
    with pytest.warns(UnghostWarning), pytest.raises(UnghostError, match="No image could be read"):
        list(found.explain_many(tmp_path))


def test_bad_images_are_named_and_counted(tmp_path):
    write_scenes(tmp_path)
    (tmp_path / "cut.png").write_bytes((tmp_path / "0.png").read_bytes()[:300])
    (tmp_path / "text.JPG").write_text("hello")
    (tmp_path / "more.zip").write_text("")
    shutil.copy(tmp_path / "1.png", tmp_path / "twin.png")
    with pytest.warns(UnghostWarning, match="Skipped 4 of 10 images. cut.png"):
        content = concepts.discover(tmp_path, ScriptedLVLM(), concepts=NAMES).to_dict()
    assert content["images"] == 6
    skipped = [each["item"] for each in content["skipped"]]
    assert skipped == ["cut.png", "text.JPG", "twin.png", "more.zip"]


@pytest.mark.parametrize(
    ("pipeline", "dies_at"),
    [("cgdl", n) for n in (1, 2, 4, 5, 8, 22)] + [("cox-lmm", n) for n in (3, 4, 6)],
)
def test_a_killed_job_resumes_without_asking_twice(scenes, tmp_path, pipeline, dies_at):
    whole, killed, resumed = ScriptedLVLM(), ScriptedLVLM(dies_at=dies_at), ScriptedLVLM()
    options = {"pipeline": pipeline, "batch_size": 4}
    expected = concepts.discover(scenes, whole, **options)
    with pytest.raises(Killed):
        concepts.discover(scenes, killed, work=tmp_path, **options)
    assert_same(concepts.discover(scenes, resumed, work=tmp_path, **options), expected)
    assert sorted(killed.asked + resumed.asked) == sorted(whole.asked)
    assert len(killed.looked + resumed.looked) <= len(whole.looked) + 4


@pytest.mark.parametrize(
    ("name", "change", "questions"),
    [
        ("scripted", {"l1": 0.3, "seed": 1}, 0),
        ("scripted", {"crops_per_image": 3}, 0),
        ("scripted", {"concepts": ["cat", "dog"]}, 42),
        ("scripted", {"prompt": "P2"}, 42),
        ("scripted", {"contrast": False}, 0),
        ("another", {}, 42 + 43),  # and the subject of each crop, and of the grey picture
    ],
)
def test_changed_settings_reuse_only_what_still_holds(scenes, tmp_path, name, change, questions):
    concepts.discover(scenes, ScriptedLVLM(), concepts=["cat"], work=tmp_path)
    model, options = ScriptedLVLM(name), {"concepts": ["cat"]} | change
    made = concepts.discover(scenes, model, work=tmp_path, **options)
    assert_same(made, concepts.discover(scenes, ScriptedLVLM(name), **options))
    assert len(model.asked) == questions


def test_only_added_and_edited_images_are_looked_at(tmp_path):
    folder, model = write_scenes(tmp_path / "images"), ScriptedLVLM()
    concepts.discover(folder, ScriptedLVLM(), concepts=NAMES, work=tmp_path)
    scene(50, "bus").save(folder / "new.png")
    scene(51, "bus").save(folder / "2.png")
    (folder / "0.png").rename(folder / "renamed.png")
    made = concepts.discover(folder, model, concepts=NAMES, work=tmp_path)
    assert counts(made) == {"cat": (6, 43), "dog": (9, 40), "bus": (12, 37)}
    assert len(model.looked) == 14


def test_files_are_noted_in_batches_and_not_decoded_again(scenes, monkeypatch):
    monkeypatch.setattr(crops, "_FILES_A_COMMIT", 4)
    listed, commits = open_images(scenes), []
    with open_work(None) as work:
        put = work.put
        monkeypatch.setattr(work, "put", lambda results: commits.append(put(results)))
        photos, _ = crops.survey(listed, work)
        assert len(commits) == 2
        again, _ = crops.survey(Images("", [replace(each, load=None) for each in listed], []), work)
    expected = [digest(scene(i, *pair)) for i, pair in enumerate(PAIRS)]
    assert [photo.digest for photo in photos] == [photo.digest for photo in again] == expected


def test_damaged_work_is_named(scenes, tmp_path):
    (tmp_path / "work-v1.sqlite").write_text("not a database " * 99)
    with pytest.raises(UnghostError, match=r"work-v1\.sqlite is damaged"):
        concepts.discover(scenes, ScriptedLVLM(), work=tmp_path)


def test_cox_lmm_reads_the_first_mention_of_whole_words(scenes):
    """Each caption has "catalogue", and then each name twice: all along other directions."""
    with pytest.warns(UnghostWarning, match="No caption has this word"):
        made = concepts.discover(
            scenes, ScriptedLVLM(), concepts=[*NAMES, "log"], pipeline="cox-lmm"
        )
    assert_planted(made)
    assert counts(made) == {"cat": (3, 0), "dog": (3, 0), "bus": (2, 0)}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("decomposer", ["semi-nmf", "sae"])
def test_autograd_modes_change_nothing(mode, decomposer):
    made = []
    for context in (nullcontext, mode):
        with context():
            made.append(concepts.discover([scene(0, "cat")], ScriptedLVLM(), decomposer=decomposer))
    assert_same(*made)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concepts": "cat"}, "list of words"),
        ({"concepts": []}, "empty"),
        ({"concepts": ["?!"]}, "no letter"),
        ({"max_crops": 0}, "max_crops"),
        ({"max_crop": 5}, "max_crop"),
        ({"contrast": "no"}, "True or False"),
        ({"atoms": 3}, "cox-lmm"),
        ({"sam": "some/model"}, "crops='sam'"),
    ],
)
def test_bad_options_are_named(scenes, options, message):
    with pytest.raises(UnghostError, match=message):
        concepts.discover(scenes, ScriptedLVLM(), **options)


def test_concepts_that_share_images_are_distractors_for_osp(found, tiny):
    distractors = found.distractors()
    assert dict(distractors) == {"cat": ("dog",), "dog": ("cat",)}
    explainer = tiny("transformers-siglip").explainer
    osp = unghost.OSP(dictionary=distractors, max_cosine=None)
    (removed,) = explainer.explain(scene(0, "cat"), ["cat"], osp=osp).removed
    assert [word for word, _ in removed] == ["dog"]


@pytest.mark.parametrize("family", BUILDERS)
def test_each_family_discovers_and_explains(family, tmp_path, monkeypatch):
    BUILDERS[family](tmp_path / "model")
    # Random weights say nothing readable, so every crop is taken for a positive.
    monkeypatch.setattr(prompts, "verdict", lambda answer, concept: True)
    image, names = scene(0, "cat"), ["cat", "red car"]
    model = load_lvlm(str(tmp_path / "model"), device="cpu")
    options = {"concepts": names, "crops_per_image": 1, "work": tmp_path}
    bases = concepts.discover([image], model, contrast=False, **options)
    # The basis of a bag of one crop is that crop's own residual.
    (crop,) = model.look([image.crop(bases.to_dict()["concepts"][0]["crops"][0]["box"])])
    question = Question(crop, "Does the image contain a red car? Answer yes or no.")
    (said,) = model.read([question]).force([("Yes, the image contains a", "red car")])
    cosine = torch.cosine_similarity(bases.vectors[1], said.residuals.mean(0), dim=0)
    assert cosine == pytest.approx(1, abs=1e-3)

    concepts.discover([image], model, **options).save(tmp_path / "out")
    opened = concepts.load(tmp_path / "out")
    own = opened.explain(image, max_tokens=3)
    assert own.token_scores.shape == (len(own.tokens), 2)
    assert max(abs(score) for _, score in own.ranking) > 1e-4
    # Generated and repeated, the same tokens on the same picture have the same residuals.
    blank = opened.explain(grey(), max_tokens=3)
    assert max(abs(score) for _, score in blank.ranking) < 1e-5
    dialogue = model.read([question])
    answers = dialogue.generate(3)
    torch.testing.assert_close(
        dialogue.repeat(answers)[0].residuals, answers[0].residuals, atol=1e-4, rtol=1e-4
    )
    (cat,) = dialogue.force([("a", "cat")])
    assert model.first_token("cat") == cat.tokens[0]


def test_a_model_that_names_one_thing_is_asked_for_more(scenes):
    class Terse(ScriptedLVLM):
        def reply(self, shown, text):
            return "Room." if text.startswith("Identify") else super().reply(shown, text)

    with pytest.warns(UnghostWarning, match="'room'"):
        found = concepts.discover(scenes, Terse())
    assert sorted(found.names) == ["bus", "cat", "dog"]
