"""Presence and segment over all classes.

A random model may see all or nothing, so the cut is put amid its scores and its leads are made up.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import jaccard_score, precision_score, recall_score

from support.slow_metrics import InMemory, samples_of, select
from support.tiny_datasets import write_coco
from support.tiny_models import photo
from unghost import OSP, UnghostWarning
from unghost.attribution import competition
from unghost.attribution.grids import min_max
from unghost.attribution.plan import Plan
from unghost.data.datasets import Sample
from unghost.evaluation import evaluate, scorer
from unghost.evaluation.all_classes import AllClasses
from unghost.evaluation.metrics import presence_metrics
from unghost.report.page import write_report

QUICK = {"scale": "minmax", "tiles": 1, "cut": "settings"}


@pytest.fixture
def made_up_leads(monkeypatch):
    def leads(maps, within):
        ahead = min_max(maps.standing) - 0.5
        return ahead[:, :-1] if within else ahead

    for module in (scorer, competition):
        monkeypatch.setattr(module, "leads", leads)


@pytest.fixture(scope="module")
def mixed(coco):
    """With ignored pixels, an image with only a speck, an empty one, and a class with no pixels."""
    rng, samples = np.random.default_rng(0), samples_of(coco)
    samples[0] = replace(samples[0], ignore=rng.random((36, 48)) < 0.5)
    speck = np.arange(36 * 48).reshape(36, 48) < 20
    samples[1] = replace(samples[1], masks={"dog": speck}, present=frozenset(["dog"]))
    samples[2] = replace(samples[2], masks={}, present=frozenset())
    return InMemory(samples, [*coco.classes, "zebra"])


def expected_ious(explainer, dataset, **options):
    truth, guess = [], []
    for sample in samples_of(dataset):
        labels = explainer.segment(sample.image, dataset.classes, tiles=1, **options).labels.numpy()
        kept = np.ones(labels.shape, bool) if sample.ignore is None else ~sample.ignore
        masks = [sample.masks.get(name, np.zeros_like(kept)) for name in dataset.classes]
        truth.append(np.stack(masks, -1)[kept])
        guess.append(labels[kept, None] == np.arange(len(masks)))
    truth, guess = np.concatenate(truth), np.concatenate(guess)
    ious = 100 * jaccard_score(truth, guess, average=None, zero_division=0)
    assert ious.max() > 1
    return {n: iou for n, iou, t in zip(dataset.classes, ious, truth.T, strict=True) if t.any()}


@pytest.mark.parametrize(
    "options", [{}, {"method": "legrad", "preset": "paper", "size": 32, "osp": OSP(["road", "ox"])}]
)
def test_presence_follows_from_explain(explainer, mixed, monkeypatch, options):
    presence = {
        (sample.id, name): float(score)
        for sample in samples_of(mixed)
        for name, score in zip(
            mixed.classes,
            explainer.explain(sample.image, mixed.classes, **options).presence,
            strict=True,
        )
    }
    cut = float(np.median(list(presence.values())))
    monkeypatch.setattr(scorer, "SEEN", cut)
    result = evaluate(explainer, mixed, cut="settings", **options)

    counted = [key for key in presence if key != ("0001.png", "dog")]
    truth = np.array([name in mixed.load(image).present for image, name in counted])
    lit = np.array([presence[key] >= cut for key in counted])
    assert 0 < lit[~truth].mean() < 1
    assert result.metric("presence_precision") == pytest.approx(100 * precision_score(truth, lit))
    assert result.metric("presence_recall") == pytest.approx(100 * recall_score(truth, lit))
    assert result.metric("absent_lit") == pytest.approx(100 * lit[~truth].mean())
    for protocol in ("absent", "other-object", "nearest"):
        rows = select(result.rows(), protocol=protocol, arm="osp")
        share = np.mean([presence[row["image"], row["negative"]] >= cut for row in rows])
        assert result.metric("negatives_lit", protocol=protocol) == pytest.approx(100 * share)
    assert ("Segment IoU" in result.table()) == (not options)


@pytest.mark.usefixtures("made_up_leads")
def test_segment_iou_sums_over_every_image_read(explainer, mixed):
    result = evaluate(explainer, mixed, protocols="absent", **QUICK)
    assert result.to_dict()["images"]["without_a_pair"] == 2
    for entry in result.to_dict()["all_classes"]:
        expected = expected_ious(explainer, mixed, osp=entry["arm"] == "osp")
        assert entry["images"] == 6
        assert entry["iou_by_class"] == pytest.approx(expected, abs=0.2)
        mean = np.mean(list(expected.values()))
        assert result.metric("segment_iou", arm=entry["arm"]) == pytest.approx(mean, abs=0.1)
    figure = "{value:.1f} [{low:.1f}, {high:.1f}]".format(**entry["metrics"]["segment_iou"])
    assert figure in result.table()


@pytest.mark.usefixtures("made_up_leads")
def test_parts_need_no_pair(explainer, tmp_path):
    top = np.arange(20 * 30).reshape(20, 30) < 200
    masks = {"head": top, "left_leg": ~top}
    samples = [Sample(str(i), photo(i, 30, 20), masks, frozenset(masks)) for i in range(3)]
    dataset, arguments = InMemory(samples, masks), {"protocols": "nearest", **QUICK}
    with pytest.warns(UnghostWarning, match="No image has a negative class"):
        result, limited, alone = (
            evaluate(explainer, dataset, **arguments, **more)
            for more in ({"within": "person"}, {"within": "person", "limit": 2}, {})
        )
    for each, within in ((result, "person"), (alone, None)):
        entry = each.to_dict()["all_classes"][1]
        expected = expected_ious(explainer, dataset, within=within)
        assert entry["iou_by_class"] == pytest.approx(expected, abs=0.2)
        assert set(entry["metrics"]) == {"presence_recall", "segment_iou"}
    assert limited.to_dict()["all_classes"][0]["images"] == 2
    result.save(tmp_path)
    assert "within person: 3 images" in (tmp_path / "table.md").read_text()
    assert "Segment IoU over classes" in Path(write_report(tmp_path)).read_text("utf-8")


def test_the_command_takes_a_whole_and_the_mean(run_cli, model_folder):
    flags = ["--within", "toy", "--control", "vocabulary-mean", "--protocol", "nearest", "--json"]
    done = run_cli("evaluate", write_coco("set", 2), "--model", model_folder, "--tiles", 1, *flags)
    content = json.loads(done.out)
    assert (content["within"], content["arms"][-1]["osp"]) == ("toy", None)
    assert [each["arm"] for each in content["all_classes"]] == ["plain", "osp", "vocabulary-mean"]


def test_a_malformed_class_and_ignored_pixels_count_neither_way():
    labels = np.array([[0, 0, 1, 2], [-1, 0, 1, 2]])
    cat, ignore = np.array([[[1, 0, 1, 0], [1, 1, 0, 0]], [[0, 0, 0, 0], [0, 1, 0, 1]]], bool)
    sample = Sample("one", photo(), {"cat": cat}, frozenset(["cat", "dog"]), ignore)
    index = {"cat": 0, "dog": 1, "bus": 2, "sofa": 3}
    assert scorer.count_overlaps(sample, labels, index).tolist() == [[0, 3, 2, 1], [2, 0, 1, 0]]


def test_precision_is_left_out_when_nothing_is_lit():
    figures = presence_metrics(np.array([4, 0, 9, 0]))
    assert np.isnan(figures.pop("presence_precision"))
    assert figures == {"presence_recall": 0, "absent_lit": 0}


def test_intervals_match_plain_resampling_of_images(explainer, monkeypatch):
    monkeypatch.setattr("unghost.evaluation.bootstrap.RESAMPLES", 10_000)
    rng, plan = np.random.default_rng(0), explainer.plan(["a", "b"], explainer.settings({}))
    arms = [scorer.Arm(n, plan, "minmax", None, {}, plan, plan) for n in ("plain", "osp")]
    found, ghosts = rng.integers(0, 4, (2, 30, 2))
    both = rng.integers(0, 50, (30, 2, 2))  # [images, arms, classes], of 50 labelled and 60 given
    figures = AllClasses(["a", "b"], arms)
    for i in range(30):
        presence = [np.array([3, found[i, a], 9, ghosts[i, a]]) for a in (0, 1)]
        overlaps = [np.array([[c, 50, 60, both[i, a, c]] for c in (0, 1)]) for a in (0, 1)]
        figures.append(list(map(scorer.Counts, presence, overlaps)))
    _, reported = figures.results(seed=0)

    draws = rng.integers(0, 30, (20_000, 30))
    found, ghosts, both = (each[draws].mean(1) for each in (found, ghosts, both))
    ious = (both / (110 - both)).mean(-1)
    for name, by_arm in {
        "presence_precision": found / (found + ghosts),
        "segment_iou": ious,
    }.items():
        for key, samples in (("metrics", by_arm[:, 1]), ("change", by_arm[:, 1] - by_arm[:, 0])):
            low, high = 100 * np.percentile(samples, [2.5, 97.5])
            ends = [reported[key][name]["low"], reported[key][name]["high"]]
            assert ends == pytest.approx([low, high], abs=0.04 * (high - low))


def test_costly_methods_map_only_the_pairs(explainer, coco, monkeypatch):
    apply, whole = Plan.apply, []

    def watched(plan, activations, rows=None):
        if rows is None:
            whole.append(plan.settings.method)
        return apply(plan, activations, rows)

    monkeypatch.setattr(Plan, "apply", watched)
    arguments = {"methods": ["legrad", "chefercam"], "controls": "random-atoms", "limit": 1}
    evaluate(explainer, coco, **arguments, **QUICK)
    assert whole == ["densecam"]
