import tracemalloc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from sklearn.metrics import roc_auc_score

from support.slow_methods import library_text_embeddings
from support.slow_metrics import (
    GRID,
    InMemory,
    cases_for,
    one_side_of_gap,
    overlap,
    samples_of,
    select,
    with_sklearn,
)
from support.tiny_datasets import write_coco
from support.tiny_models import METHODS, photo
from unghost import OSP, UnghostError, UnghostWarning
from unghost.attribution.plan import view_encoder
from unghost.data.datasets import Sample
from unghost.dictionary import default_vocabulary
from unghost.evaluation import evaluate, open_dataset

# Batches of other sizes round differently, which can move a pixel across a threshold.
ROUNDING = 0.05
QUICK = {"protocols": "absent", "scale": "minmax", "tiles": 1}


def entry(result, **wanted):
    (found,) = select(result.to_dict()["results"], **wanted)
    return found


def values(result, **wanted):
    return {name: each["value"] for name, each in entry(result, **wanted)["metrics"].items()}


def assert_figures(actual, expected):
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=ROUNDING)


def assert_follows(actual, cases, threshold):
    expected = with_sklearn(cases, threshold)
    # A peak at the image's edge is a plateau, on which rounding picks the pixel.
    peaks = [mask[heat >= heat.max() * (1 - 1e-6)] for heat, _, mask in cases]
    least, most = (100 * np.mean([test(peak) for peak in peaks]) for test in (all, any))
    assert least - ROUNDING <= actual["pointing"] <= most + ROUNDING
    assert_figures(actual, expected | {"pointing": actual["pointing"]})
    return expected


@pytest.fixture(scope="module")
def default(explainer, coco):
    return evaluate(explainer, coco)


@pytest.mark.parametrize(
    ("protocol", "scale"), [("absent", "calibrated"), ("other-object", "minmax")]
)
def test_figures_follow_from_the_maps_of_explain(default, explainer, coco, protocol, scale):
    gaps = {}
    for arm in ("plain", "osp"):
        wanted = {"protocol": protocol, "scale": scale, "arm": arm}
        rows = select(default.rows(), **wanted)
        cases = cases_for(explainer, coco, rows, scale=scale, osp=arm == "osp")
        expected = assert_follows(values(default, **wanted), cases, [r["threshold"] for r in rows])
        assert_follows(rows[-1], cases[-1:], rows[-1]["threshold"])
        assert (entry(default, **wanted)["images"], entry(default, **wanted)["pairs"]) == (6, 12)
        curve = [overlap(cases, threshold)[0] for threshold in GRID]
        assert entry(default, **wanted)["miou_by_threshold"] == pytest.approx(curve, abs=ROUNDING)
        gaps[arm] = one_side_of_gap(expected)
    gap = default.metric("gap", protocol=protocol, scale=scale)
    assert gap == pytest.approx(gaps["osp"] - gaps["plain"], abs=ROUNDING)


@pytest.mark.parametrize("protocol", ["absent", "nearest"])
def test_presence_auroc_ranks_the_presence_of_explain(default, explainer, coco, protocol):
    rows = select(default.rows(), protocol=protocol, scale="calibrated", arm="osp")
    explained = [
        explainer.explain(coco.load(r["image"]).image, [r["positive"], r["negative"]]) for r in rows
    ]
    assert [[r["rival"], r["negative_rival"]] for r in rows] == [each.rivals for each in explained]
    scores = np.array([each.presence for each in explained])
    reported = [[row["presence"], row["negative_presence"]] for row in rows]
    np.testing.assert_allclose(reported, scores, atol=1e-4)
    expected = roc_auc_score(np.tile([1, 0], len(rows)), scores.ravel())
    assert default.metric("presence_auroc", protocol=protocol) == pytest.approx(100 * expected)
    assert default.metric("auroc") == default.metric("auroc", protocol="absent")
    with pytest.raises(UnghostError, match="no 'presence_auroc'"):
        default.metric("presence_auroc", protocol="other-object")


def test_ignored_pixels_are_left_out(tiny, coco):
    explainer, rng = tiny("transformers-clip").explainer, np.random.default_rng(0)
    samples = [replace(s, ignore=rng.random((36, 48)) < 0.6) for s in samples_of(coco)[:3]]
    dataset = InMemory(samples, coco.classes)
    options = {"method": "legrad", "scale": "minmax", "osp": False}
    result = evaluate(explainer, dataset, protocols="absent", threshold=0.3, **options)
    cases = cases_for(explainer, dataset, result.rows(), **options)
    assert_follows(values(result), cases, 0.3)


@pytest.mark.parametrize(
    ("arguments", "plain", "osp"),
    [
        ({"cut": "settings"}, 0.6, 0.6),
        ({"threshold": 0.33}, 0.33, 0.33),
        ({"cut": "paper", "threshold": 0.33}, "mean", 0.33),
        ({"cut": "paper", "threshold": 0.33, "method": "legrad"}, 0.5, 0.33),
    ],
)
def test_fixed_cuts(explainer, coco, arguments, plain, osp):
    method = arguments.get("method", "cam")
    result = evaluate(explainer, coco, limit=2, **QUICK, **arguments | {"method": method})
    for arm, threshold in (("plain", plain), ("osp", osp)):
        rows = select(result.rows(), arm=arm)
        assert {row["threshold"] for row in rows} == {threshold}
        cases = cases_for(explainer, coco, rows, method=method, scale="minmax", osp=arm == "osp")
        assert_follows(values(result, arm=arm), cases, threshold)


def test_an_image_never_chooses_its_own_threshold(explainer):
    # Each mask is its own map at one threshold, so peeking would give a perfect score.
    samples = []
    for seed, (name, threshold) in enumerate((("low", 0.3), ("high", 0.7))):
        heat = explainer.explain(photo(seed), "cat", scale="minmax", tiles=1).maps[0].numpy()
        samples.append(Sample(name, photo(seed), {"cat": heat > threshold}, frozenset(["cat"])))
    result = evaluate(explainer, InMemory(samples, ["cat", "dog"]), **QUICK)
    chosen = {row["image"]: row["threshold"] for row in select(result.rows(), arm="osp")}
    assert chosen == {"low": 0.7, "high": 0.3}
    assert result.metric("miou") < 70


def test_each_fold_takes_the_best_threshold_of_the_others(default, explainer, coco):
    for arm in ("plain", "osp"):
        rows = select(default.rows(), protocol="absent", scale="minmax", arm=arm)
        cases = cases_for(explainer, coco, rows, scale="minmax", osp=arm == "osp")
        images = list(dict.fromkeys(row["image"] for row in rows))
        folds = [images.index(row["image"]) % 5 for row in rows]
        for row, fold in zip(rows, folds, strict=True):
            others = [case for case, f in zip(cases, folds, strict=True) if f != fold]
            best = max(overlap(others, threshold)[0] for threshold in GRID)
            assert overlap(others, row["threshold"])[0] == pytest.approx(best, abs=0.02)


def test_one_image_cannot_be_cross_validated(explainer, coco):
    with pytest.warns(UnghostWarning, match="One image"):
        result = evaluate(explainer, coco, method="cam", limit=1, **QUICK)
    assert entry(result, arm="osp")["thresholds"] == [0.6]


def test_intervals_match_plain_resampling_of_images(explainer, tmp_path, monkeypatch):
    # With the usual 1,000, the ends' own noise would be near half of the tolerance.
    monkeypatch.setattr("unghost.evaluation.bootstrap.RESAMPLES", 10_000)
    # With three negatives an image has six related pairs: resampling pairs would be too narrow.
    dataset = write_coco(tmp_path, images=20)
    result = evaluate(explainer, dataset, negatives=3, cut="settings", **QUICK)
    plain, osp = (select(result.rows(), arm=arm) for arm in ("plain", "osp"))
    draws = np.random.default_rng(1).integers(0, 20, (20_000, 20))

    def resampled(rows, name):
        return np.reshape([row[name] for row in rows], (20, 6))[draws].reshape(len(draws), -1)

    def check(interval, samples):
        low, high = np.percentile(samples, [2.5, 97.5])
        ends = [interval["low"], interval["high"]]
        assert ends == pytest.approx([low, high], abs=0.06 * (high - low))

    reported = entry(result, arm="osp")
    for name in ("auroc", "map", "accuracy"):  # the images are of one size, so all are means
        own = resampled(osp, name).mean(1)
        check(reported["metrics"][name], own)
        check(reported["change"][name], own - resampled(plain, name).mean(1))
    present, absent = resampled(osp, "presence"), resampled(osp, "negative_presence")
    wins = [np.sign(p[:, None] - n).mean() for p, n in zip(present, absent, strict=True)]
    check(reported["metrics"]["presence_auroc"], 50 + 50 * np.array(wins))


def test_methods_share_forward_passes_and_keep_their_figures(explainer, coco, encoded):
    arguments = {"protocols": "absent", "limit": 2, "scale": "minmax"}
    together = evaluate(explainer, coco, methods=list(METHODS), **arguments)
    assert encoded == [1 + METHODS["densecam"].tiles ** 2] * 2
    for method in METHODS:
        alone = values(evaluate(explainer, coco, method=method, **arguments), arm="osp")
        assert_figures(values(together, method=method, arm="osp"), alone)


def test_labels_never_reach_a_map(explainer, coco):
    sample = coco.load("0000.png")  # a cat and a dog
    alone = replace(sample, masks={"cat": sample.masks["cat"]}, present=frozenset(["cat"]))
    datasets = InMemory([sample], coco.classes), InMemory([alone], ["sofa", "zebra", "cat"])
    arguments = {"protocols": "absent", "negatives": 9, "cut": "settings"}
    results = [evaluate(explainer, dataset, **arguments) for dataset in datasets]
    first, second = (select(r.rows(), positive="cat", negative="sofa") for r in results)
    assert len(first) == 4
    for one, other in zip(first, second, strict=True):
        assert one == pytest.approx(other, abs=ROUNDING)


@pytest.mark.parametrize("kind", ["transformers-siglip", "open_clip-clip"])
def test_controls_add_arms_and_disturb_nothing(tiny, coco, kind):
    explainer, arguments = tiny(kind).explainer, {"limit": 2, "osp": OSP(["road", "tree"]), **QUICK}
    before = evaluate(explainer, coco, **arguments)
    controls = ["random-atoms", "random-weights", "vocabulary-mean"]
    result, again = (evaluate(explainer, coco, controls=controls, **arguments) for _ in range(2))
    assert result.to_dict() == again.to_dict()
    assert result.to_dict()["results"][:2] == before.to_dict()["results"]
    assert len({result.metric("auroc", arm=arm) for arm in ("plain", "osp", *controls)}) == 5
    # Presence depends on the weights, and not on the atoms.
    seen = {
        arm: [row["presence"] for row in select(result.rows(), arm=arm)]
        for arm in ("osp", *controls)
    }
    assert seen["osp"] == seen["random-atoms"] == seen["vocabulary-mean"] != seen["random-weights"]


def test_the_mean_control_maps_the_prompt_less_the_vocabularys_mean(tiny, coco):
    built, options = tiny("transformers-siglip"), {"method": "cam", "osp": False, **QUICK}
    explainer = built.explainer
    result = evaluate(explainer, coco, controls="vocabulary-mean", limit=2, **options)
    row = select(result.rows(), arm="vocabulary-mean")[0]
    names, sample = [row["positive"], row["negative"]], coco.load(row["image"])
    texts = [f"a photo of a {word}." for word in (*names, *default_vocabulary())]
    embedded = library_text_embeddings(built.model, built.processor, texts).float()
    plan = explainer.plan(names, explainer.settings({"method": "cam", "osp": False}))
    plan = plan.for_vectors(names, embedded[:2] - embedded[2:].mean(0))
    grids = plan.apply(view_encoder(explainer.adapter, [plan])([sample.image])).scaled("minmax")
    maps = torch.nn.functional.interpolate(grids, (36, 48), mode="bilinear")
    mask = sample.masks[names[0]].ravel()
    expected = roc_auc_score(np.append(mask, np.zeros_like(mask)), maps.flatten())
    assert row["auroc"] == pytest.approx(100 * expected, abs=ROUNDING)


def test_a_dataset_brings_its_dictionary_unless_the_user_does(explainer, coco):
    own = {name: (f"{name} leg", "road") for name in coco.classes}
    dataset, arguments = InMemory(samples_of(coco), coco.classes, own), {"limit": 2, **QUICK}

    def auroc(dataset, **options):
        return evaluate(explainer, dataset, **arguments, **options).metric("auroc")

    assert auroc(dataset, osp=OSP(max_cosine=None)) == auroc(coco, osp=OSP(own, max_cosine=None))
    assert auroc(dataset, osp=OSP(["pencil"])) == auroc(coco, osp=OSP(["pencil"]))


def test_insertion_and_deletion_match_the_librarys_own_model(tiny, coco):
    built, steps = tiny("transformers-siglip"), 10
    options = {"size": 128}  # a coarser grid upsamples to ties at the edges, ordered by rounding
    result = evaluate(built.explainer, coco, faithfulness_steps=steps, limit=2, **QUICK, **options)
    rows = select(result.rows(), arm="osp")
    for row in rows:
        image = coco.load(row["image"]).image
        grid = built.explainer.explain(
            image, row["positive"], scale="raw", tiles=1, **options
        ).grids
        heat = torch.nn.functional.interpolate(grid[None], (32, 32), mode="bilinear")
        order = np.argsort(-heat.numpy().ravel(), kind="stable")
        sharp = image.resize((32, 32), built.processor.image_processor.resample)
        blurred = sharp.filter(ImageFilter.GaussianBlur(0.045 * 32))
        prompt = f"a photo of a {row['positive']}."  # scored without the projection
        (text,) = library_text_embeddings(built.model, built.processor, [prompt])
        for name, start, end in (("insertion", blurred, sharp), ("deletion", sharp, blurred)):
            frames = []
            for step in range(steps + 1):
                pixels, swapped = np.array(start).reshape(-1, 3), order[: round(102.4 * step)]
                pixels[swapped] = np.array(end).reshape(-1, 3)[swapped]
                frames.append(Image.fromarray(pixels.reshape(32, 32, 3)))
            with torch.no_grad():
                inputs = built.processor(images=frames, return_tensors="pt")
                embeddings = built.model.get_image_features(**inputs).pooler_output
            curve = torch.cosine_similarity(embeddings, text[None])
            area = (curve[1:] + curve[:-1]).mean() / 2
            assert row[name] == pytest.approx(100 * float(area), abs=2e-3)
    difference = np.mean([row["insertion"] - row["deletion"] for row in rows])
    assert result.metric("insertion_minus_deletion") == pytest.approx(difference, abs=1e-3)


def test_images_and_scores_are_not_kept(explainer, tmp_path, monkeypatch):
    dataset = open_dataset(write_coco(tmp_path, images=24))
    load, references, alive, held = dataset.load, [], [], []
    only_arrays = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]

    def watched(image_id):
        alive.append(sum(reference() is not None for reference in references))
        if len(alive) in (4, 24):
            arrays = tracemalloc.take_snapshot().filter_traces(only_arrays).traces
            held.append(sum(array.size for array in arrays))
        sample = load(image_id)
        references.append(weakref.ref(sample.image))
        return sample

    monkeypatch.setattr(dataset, "load", watched)
    explainer.explain(photo(), "cat")  # the vocabulary is slow to embed while tracing
    tracemalloc.start()
    try:
        result = evaluate(explainer, dataset, protocols="other-object", scale="minmax", tiles=1)
    finally:
        tracemalloc.stop()
    assert max(alive) == 0
    assert held[1] - held[0] < 3000  # less than one image's scores
    assert len(list(result.rows())) == 24 * 2 * 2


def test_rows_can_be_read_twice_at_once(default):
    rows = list(default.rows())
    assert list(zip(default.rows(), default.rows(), strict=True)) == [(row, row) for row in rows]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"protocols": "absnet"}, "Did you mean 'absent'"),
        ({"controls": "random"}, "Unknown control"),
        ({"controls": "random-atoms", "osp": False}, "needs OSP"),
        ({"cut": "cross-validated", "threshold": 0.5}, "its own threshold"),
        ({"scale": "raw"}, "minmax or calibrated"),
        ({"method": "cam", "methods": ["legrad"]}, "not both"),
        ({"faithfulness_steps": 1}, "2 or more"),
        ({"coverage": (0.9, 0.1)}, "a least and a greatest"),
        ({"coverage": 0.5}, "a least and a greatest"),
        ({"negatives": 0}, "negatives"),
        ({"limit": 0}, "limit"),
        ({"within": " "}, "must name one whole"),
        ({"within": "Cat"}, "a part of itself"),
        ({"within": "person", "method": "cam"}, "needs densecam"),
    ],
)
def test_mistakes_are_refused_before_any_image(explainer, coco, encoded, arguments, message):
    with pytest.raises(UnghostError, match=message):
        evaluate(explainer, coco, **arguments)
    assert not encoded
