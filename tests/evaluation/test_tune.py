from dataclasses import replace
from itertools import product

import pytest

from support.slow_metrics import (
    GRID,
    InMemory,
    cases_for,
    overlap,
    samples_of,
    select,
    with_sklearn,
)
from unghost import OSP, UnghostError
from unghost.evaluation import ablate, evaluate, leakage, leakage_study, tune

# The small model's words are so alike that OSP often has nothing to do.
pytestmark = pytest.mark.filterwarnings("ignore:OSP left")

MAPS = {"scale": "minmax", "tiles": 1}
ATOMS, COSINES = (1, 6), (0.95, 0.99)
SEARCH = {"atom_counts": ATOMS, "cosine_limits": COSINES, **MAPS}


@pytest.fixture(scope="module")
def candidates(explainer, coco):
    """Each candidate's maps on the images that tuning draws; under None, the plain ones."""
    rows = list(evaluate(explainer, coco, protocols="absent", limit=3, osp=False, **MAPS).rows())
    variants = {(a, c): OSP(max_atoms=a, max_cosine=c) for a, c in product(ATOMS, COSINES)}
    return {
        key: cases_for(explainer, coco, rows, osp=osp, **MAPS)
        for key, osp in (variants | {None: False}).items()
    }


def objective_by_threshold(cases, objective):
    """Higher is better."""
    fixed = with_sklearn(cases, 0.5)
    if objective == "gap":
        rest = fixed["auroc"] + fixed["map"] - fixed["negative_map"]
        return [rest + sum(overlap(cases, t) - overlap(cases, t, "negative")) for t in GRID]
    if objective in ("miou", "accuracy"):
        return [overlap(cases, t)[int(objective == "accuracy")] for t in GRID]
    return [-fixed[objective] if objective == "hallucination" else fixed[objective]] * len(GRID)


@pytest.mark.parametrize("objective", ["gap", "miou", "accuracy", "auroc", "hallucination"])
def test_tune_finds_the_brute_force_optimum(explainer, coco, candidates, objective):
    tuning = tune(explainer, coco, objective=objective, **SEARCH)
    curves = {key: objective_by_threshold(cases, objective) for key, cases in candidates.items()}
    plain, trials = max(curves.pop(None)), tuning.to_dict()["trials"]
    gains = {(t["max_atoms"], t["max_cosine"]): t["gain_over_plain"] for t in trials}
    assert gains == pytest.approx({k: max(c) - plain for k, c in curves.items()}, abs=0.05)
    assert list(gains.values()) == sorted(gains.values(), reverse=True)
    best = tuning.preset.settings
    reached = curves[best.osp.max_atoms, best.osp.max_cosine][round(best.threshold * 50) - 1]
    assert reached == pytest.approx(max(map(max, curves.values())), abs=0.05)


def test_the_default_search_encodes_half_the_images_once(explainer, coco, encoded):
    tuning = tune(explainer, coco, tiles=1)
    assert encoded == [1, 1, 1]
    assert len(tuning.to_dict()["trials"]) > 20


def test_what_is_given_is_held_fixed(explainer, coco):
    tuning = tune(explainer, coco, osp=OSP(max_atoms=3), threshold=0.37, **MAPS)
    trials = tuning.to_dict()["trials"]
    assert {(trial["max_atoms"], trial["threshold"]) for trial in trials} == {(3, 0.37)}
    assert len({trial["max_cosine"] for trial in trials}) > 1


@pytest.mark.parametrize("source", ["vocabulary", "list", "dataset"])
def test_a_saved_preset_gives_the_tuned_maps(explainer, coco, tmp_path, source):
    words = {"list": ["road", "tree"], "dataset": dict.fromkeys(coco.classes, ("leg", "sky"))}
    dataset = InMemory(
        samples_of(coco), coco.classes, words[source] if source == "dataset" else None
    )
    given = OSP(words[source] if source == "list" else None, max_cosine=None)
    tuning = tune(explainer, dataset, method="legrad", osp=given, atom_counts=[1, 2], **MAPS)
    tuning.save(path := tmp_path / "preset.json")
    best, image = tuning.to_dict()["trials"][0], coco.load("0000.png").image
    osp = OSP(words.get(source), max_atoms=best["max_atoms"], max_cosine=None)
    expected = explainer.explain(
        image, "cat", method="legrad", osp=osp, threshold=best["threshold"], **MAPS
    )
    actual = explainer.explain(image, "cat", preset=path)
    assert actual.maps.equal(expected.maps)
    assert actual.masks.equal(expected.masks)
    labels = ["cat", "dog"]
    after = leakage(explainer, labels, preset=path).after_osp
    assert after.equal(leakage(explainer, labels, osp=osp).after_osp)


def test_tuned_images_are_never_reported_on_even_renamed(explainer, coco, tmp_path):
    first = tune(explainer, coco, limit=2, **SEARCH)
    second = tune(explainer, coco, limit=1, seed=3, preset=first.preset, **SEARCH)
    second.save(preset := tmp_path / "preset.json")
    used = {*first.preset.tuned_images.values(), *second.preset.tuned_images.values()}
    renamed = InMemory([replace(s, id=f"new {s.id}") for s in samples_of(coco)], coco.classes)
    expected = {f"new {image}" for image in set(coco.ids) - used}

    result = evaluate(explainer, renamed, preset=preset)
    assert result.to_dict()["images"]["tuned_on"] == len(used) >= 2
    for rows in (
        result.rows(),
        ablate(explainer, renamed, atom_counts=[1], preset=preset).rows(),
        leakage_study(explainer, renamed, preset=preset).rows,
    ):
        assert {row["image"] for row in rows} == expected


def test_ablation_has_an_arm_for_each_size(explainer, coco, encoded):
    result = ablate(explainer, coco, atom_counts=[0, 1, 5], limit=2, threshold=0.5, **MAPS)
    assert encoded == [1, 1]
    assert result.metric("gap", arm="0 atoms") == pytest.approx(0, abs=0.01)
    for count in (1, 5):
        rows = select(result.rows(), arm=f"{count} atoms")
        cases = cases_for(explainer, coco, rows, osp=OSP(max_atoms=count), **MAPS)
        expected = with_sklearn(cases, 0.5)
        for name in ("auroc", "miou", "map", "negative_miou"):
            actual = result.metric(name, arm=f"{count} atoms")
            assert actual == pytest.approx(expected[name], abs=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"objective": "mIoU"}, "Did you mean 'miou'"),
        ({"osp": False}, "leave OSP on"),
        ({"osp": OSP(max_atoms=2), "atom_counts": [1]}, "both fixed and searched"),
        ({"atom_counts": []}, "no candidates"),
        ({"atom_counts": [-1]}, "max_atoms"),
        ({"cosine_limits": [1.5]}, "max_cosine"),
    ],
)
def test_mistakes_are_refused(explainer, coco, arguments, message):
    with pytest.raises(UnghostError, match=message):
        tune(explainer, coco, **arguments)
