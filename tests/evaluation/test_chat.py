import csv
import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score

from support import tiny_lvlms
from support.tiny_datasets import HEIGHT, WIDTH, write_coco
from unghost import ChatExplainer, UnghostError
from unghost.chat.methods import METHODS
from unghost.chat.sight import Method, Verdict
from unghost.cli.chat_flags import ChatFlags
from unghost.evaluation import ChatEvaluation, bootstrap, chat, evaluate_chat, open_dataset

GROUPS = {"cat": "animal", "dog": "animal", "bus": "vehicle", "pizza": "food", "sofa": "furniture"}
GROUPS |= {"horse": "animal", "train": "vehicle", "cake": "food", "bed": "furniture", "tie": "wear"}
CAPTION = "A small brown puppy sits on a couch. There is a red bus near the dog."
HEAT = torch.rand(HEIGHT, WIDTH, generator=torch.Generator().manual_seed(0))
HEAT[16, 10] = 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ChatExplainer.from_model(*tiny_lvlms.smolvlm(tmp_path_factory.mktemp("smolvlm")))


def grouped(folder, edit=lambda document: None):
    file = write_coco(folder, images=6) / "instances.json"
    document = json.loads(file.read_text())
    document["categories"] = [
        {"id": i, "name": name, "supercategory": group}
        for i, (name, group) in enumerate(GROUPS.items(), 1)
    ]
    edit(document)
    file.write_text(json.dumps(document))
    return open_dataset(folder)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return grouped(tmp_path_factory.mktemp("grouped"))


def script(patch, caption=CAPTION):
    """Two methods whose scores are tenths, so that some tie. Returns what they were asked."""
    asked = []

    def method(name, grid):
        def judge(sight, statements):
            photo = round(float(sight.inspection.image_states.sum()), 2)
            found = [(s.answer[m.start : m.end], m.claim) for s in statements for m in s.mentions]
            asked.extend((name, *each) for each in found)
            draws = (random.Random(f"{name}{photo}{each}") for each in found)
            return [Verdict(draw.randint(1, 9) / 10, grid) for draw in draws]

        return Method(judge)

    for name in list(METHODS):
        patch.delitem(METHODS, name)
    patch.setitem(METHODS, "probe", method("probe", HEAT))
    patch.setitem(METHODS, "ask", method("ask", None))
    patch.setattr(chat, "answers", lambda views, *_: [(caption, False)] * len(views))
    return asked


@pytest.fixture(scope="module")
def result(model, dataset):
    with pytest.MonkeyPatch.context() as patch:
        script(patch)
        return evaluate_chat(model, dataset)


def under(result, protocol):
    return [row for row in result.rows() if row["protocol"] == protocol]


def auroc(rows, method, weights=None):
    truth, scores = ([row[name] for row in rows] for name in ("present", f"{method}_grounding"))
    return 100 * roc_auc_score(truth, scores, sample_weight=weights)


def test_forced_names_are_the_present_classes_and_as_many_absent_half_of_them_near(result, dataset):
    for photo in dataset.ids:
        rows = [row for row in under(result, "forced") if row["image"] == photo]
        present = dataset.load(photo).present
        assert {row["class"] for row in rows if row["present"]} == present
        absent = [row for row in rows if not row["present"]]
        assert [row["near"] for row in absent] == [True, False]
        for row in absent:
            assert row["class"] not in present
            assert row["near"] == (GROUPS[row["class"]] in {GROUPS[name] for name in present})


def test_without_supercategories_no_name_is_near_or_far(model, coco, monkeypatch):
    script(monkeypatch)
    found = evaluate_chat(model, coco, protocols="forced", limit=2)
    assert [row["present"] for row in found.rows()] == [True, True, False, False] * 2
    assert found.captions == {}
    with pytest.raises(UnghostError, match="no 'auroc_near'"):
        found.metric("auroc_near")


def test_own_mentions_are_real_where_the_labels_have_the_class(result, dataset):
    assert result.captions == dict.fromkeys(dataset.ids, CAPTION)
    said = [
        ("dog", "small brown puppy", "puppy"),
        ("sofa", "couch", "couch"),
        ("bus", "red bus", "bus"),
    ]
    assert [
        (row["image"], row["class"], row["phrase"], row["name"], row["present"])
        for row in under(result, "own")
    ] == [(id, *each, each[0] in dataset.load(id).present) for id in dataset.ids for each in said]


def test_a_small_object_is_not_forced_but_its_mention_is_real(model, dataset, monkeypatch):
    script(monkeypatch)
    found = evaluate_chat(model, dataset, photos=["0000.png"], coverage=(0.5, 1))
    assert [(row["protocol"], row["class"]) for row in found.rows() if row["present"]] == [
        ("own", "dog")
    ]
    assert "There is no present name, and so no AUROC." in found.table()


def test_a_class_that_was_not_looked_for_is_not_invented(model, tmp_path, monkeypatch):
    def only_buses_checked(document):
        document["images"][0]["neg_category_ids"] = [3]

    script(monkeypatch)
    found = evaluate_chat(model, grouped(tmp_path, only_buses_checked), photos="0000.png")
    assert [(r["class"], r["present"]) for r in under(found, "own")] == [
        ("dog", True),
        ("bus", False),
    ]


def test_the_default_gets_the_phrase_and_a_baseline_the_name(model, dataset, monkeypatch):
    asked = script(monkeypatch)
    evaluate_chat(model, dataset, protocols="own", limit=1)
    assert asked[0] == ("probe", "small brown puppy", "small brown puppy")
    assert asked[3] == ("ask", "puppy", "puppy")


@pytest.mark.parametrize("protocol", ["forced", "own"])
def test_metrics_agree_with_scikit_learn(result, dataset, protocol):
    rows = under(result, protocol)
    real = [row for row in rows if row["present"]]
    masks = [dataset.load(row["image"]).masks[row["class"]] for row in real]
    expected = {
        "auroc": auroc(rows, "probe"),
        "present_grounded": 100 * np.mean([row["probe_grounding"] >= 0.5 for row in real]),
        "absent_marked": 100 * np.mean([r["probe_grounding"] < 0.5 for r in rows if r not in real]),
        "pointing": 100 * np.mean([mask[16, 10] for mask in masks]),
        "pixel_ap": 100
        * np.mean([average_precision_score(mask.ravel(), HEAT.ravel()) for mask in masks]),
    }
    if protocol == "forced":
        for name, side in (("auroc_near", True), ("auroc_far", False)):
            expected[name] = auroc(real + [row for row in rows if row["near"] is side], "probe")
    assert 0 < expected["pointing"] < 100
    found = {name: result.metric(name, protocol=protocol) for name in expected}
    assert found == pytest.approx(expected, abs=1e-3)
    centre = 100 * np.mean([mask[HEIGHT // 2, WIDTH // 2] for mask in masks])
    assert result.metric("pointing", method="centre", protocol=protocol) == pytest.approx(centre)
    with pytest.raises(UnghostError, match="no 'pointing' for 'ask'"):
        result.metric("pointing", method="ask", protocol=protocol)


def test_intervals_resample_photos_and_differences_are_paired(result, dataset, monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 60)
    forced = result.subset(dataset.ids).to_dict()["results"][0]
    rows, times = (
        under(result, "forced"),
        dict(zip(dataset.ids, bootstrap.weights(6, 0), strict=True)),
    )
    weights = np.array([times[row["image"]] for row in rows]).T
    ask, probe = (np.array([auroc(rows, m, each) for each in weights]) for m in ("ask", "probe"))
    for found, values in ((forced["metrics"], ask), (forced["change"], ask - probe)):
        expected = [values[0], *np.percentile(values[1:], [2.5, 97.5])]
        assert list(found["ask"]["auroc"].values()) == pytest.approx(expected)


def test_with_no_invention_there_is_no_auroc(model, dataset, monkeypatch):
    script(monkeypatch, "A dog.")
    found = evaluate_chat(model, dataset, protocols="own", photos=["0000.png", "0001.png"])
    assert "2 real and 0 invented mentions" in found.table()
    assert "There is no invented mention, and so no AUROC." in found.table()
    with pytest.raises(UnghostError, match="no 'auroc'"):
        found.metric("auroc")


def test_a_saved_result_gives_a_subset_what_evaluating_it_does(
    result, model, dataset, tmp_path, monkeypatch
):
    result.save(tmp_path)
    opened, photos = ChatEvaluation.load(tmp_path), ["0004.png", "0001.png", "0002.png"]
    assert opened.to_dict() == result.to_dict()
    assert (tmp_path / "table.md").read_text() == opened.table()
    with (tmp_path / "rows.csv").open() as file:
        assert [r["class"] for r in csv.DictReader(file)] == [r["class"] for r in result.rows()]
    script(monkeypatch)
    alone, part = evaluate_chat(model, dataset, photos=photos), opened.subset(photos)
    assert list(part.rows()) == list(alone.rows())
    assert part.to_dict()["results"] == alone.to_dict()["results"]
    with pytest.raises(UnghostError, match=r"no photo 'cat\.png'"):
        opened.subset(["cat.png"])
    with pytest.raises(UnghostError, match=r"has no evaluation\.json"):
        ChatEvaluation.load(tmp_path / "nothing")


def test_a_stopped_job_goes_on_and_each_photo_is_encoded_once(
    result, model, dataset, tmp_path, monkeypatch
):
    asked, views, view = script(monkeypatch), [], model.view
    monkeypatch.setattr(model, "view", lambda *a, **k: views.append(1) or view(*a, **k))
    ask, calls = METHODS["ask"], iter(range(4))

    def failing(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return ask.judge(*arguments)

    monkeypatch.setitem(METHODS, "ask", replace(ask, judge=failing))
    with pytest.raises(KeyboardInterrupt):
        evaluate_chat(model, dataset, work=tmp_path)
    assert len(views) == 6
    monkeypatch.setitem(METHODS, "ask", ask)
    assert evaluate_chat(model, dataset, work=tmp_path).to_dict() == result.to_dict()
    assert (len(views), len(asked)) == (6 + 4, 2 * len(list(result.rows())))

    asked.clear()
    monkeypatch.setitem(METHODS, "ask", replace(ask, revision=ask.revision + 1))
    evaluate_chat(model, dataset, work=tmp_path, limit=1)
    assert {method for method, *_ in asked} == {"ask"}


def test_an_unreadable_photo_is_named_and_does_not_count_towards_the_limit(
    model, tmp_path, monkeypatch
):
    script(monkeypatch)
    broken = grouped(tmp_path)
    (tmp_path / "images/0000.png").write_text("no image")
    found = evaluate_chat(model, broken, photos=broken.ids, limit=2)
    assert list(found.captions) == ["0001.png", "0002.png"]
    assert [each["item"] for each in found.to_dict()["skipped"]] == ["0000.png"]
    with pytest.raises(UnghostError, match=r"No image of .* can be read"):
        evaluate_chat(model, broken, photos=["0000.png"])


def test_the_default_is_scored_as_explain_gives_it(model, dataset, monkeypatch):
    monkeypatch.setattr(chat, "answers", lambda views, *_: [(CAPTION, False)] * len(views))
    found = evaluate_chat(model, dataset, photos="0000.png")
    sample = dataset.load("0000.png")
    explained = model.explain(sample.image, answer=CAPTION)
    rows = under(found, "own")
    assert [row["probe_grounding"] for row in rows] == pytest.approx(
        [explained.phrase(row["phrase"]).grounding for row in rows], abs=1e-4
    )
    heat = explained.phrase("puppy").map.ravel()
    expected = average_precision_score(sample.masks["dog"].ravel(), heat)
    assert rows[0]["probe_pixel_ap"] == pytest.approx(expected, abs=1e-2)
    mapped = {name for name in METHODS if rows[0][f"{name}_hit"] is not None}
    assert mapped == {"probe", "lens", "tam"}


def test_the_command(model, dataset, run_cli, monkeypatch):
    monkeypatch.setattr(ChatFlags, "load", lambda self: model)
    command = ["evaluate", dataset.origin["path"], "--chat", "--limit", 2, "--max-tokens", 3]
    done = run_cli(*command, "--method", "lens", "--question", "What is it?", "--json")
    assert done.status == 0
    expected = evaluate_chat(
        model, dataset, limit=2, max_tokens=3, methods="lens", question="What is it?"
    )
    assert json.loads(done.out) == expected.to_dict()
    assert ChatEvaluation.load("unghost-evaluation").to_dict() == expected.to_dict()
    assert "already exists" in run_cli(*command).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--chat", "--method", "densecam"], "Unknown method 'densecam'"),
        (["--chat", "--protocol", "absent"], "use one of forced, own"),
        (["--chat", "--question", " "], "question must be some text"),
        (["--chat", "--max-atoms", 3], "--chat has no use for --max-atoms"),
        (["--chat", "--ray"], "--chat has no use for --ray"),
        (["--split-photos"], "--split-photos is for a chat model"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(dataset, run_cli, monkeypatch, flags, message):
    monkeypatch.setattr(ChatFlags, "load", lambda self: pytest.fail("the model was loaded"))
    done = run_cli("evaluate", dataset.origin["path"], *flags)
    assert done.status == 2
    assert message in done.err
