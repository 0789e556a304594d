import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from support.slow_metrics import GRID, Case, one_side_of_gap, with_sklearn
from unghost.evaluation.metrics import (
    AT_MEAN,
    AT_SETTINGS,
    RankedMap,
    metrics,
    score_pair,
    summands,
    weighted_auroc,
)

HEATS = {
    "distinct": lambda rng, size: rng.random(size),
    "tied, also with 1 - h": lambda rng, size: rng.integers(0, 5, size) / 4,
    "on the thresholds": lambda rng, size: rng.integers(0, 51, size) / 50,
    "mostly dark": lambda rng, size: rng.random(size) * (rng.random(size) < 0.2),
    "too faint for 1 - h": lambda rng, size: rng.random(size) * 1e-9,
    "rounded past 1": lambda rng, size: np.minimum(2 * rng.random(size), 1 + 2**-23),
    "dark": lambda rng, size: np.zeros(size),
}


def measured(cases, cut, threshold=0.25):
    pairs = [score_pair(RankedMap(p, m), RankedMap(n, m), threshold) for p, n, m in cases]
    values = metrics(summands(np.stack(pairs)).sum(0))
    return {name: float(value[cut]) for name, value in values.items()}


@pytest.mark.parametrize("kind", HEATS)
def test_every_metric_agrees_with_scikit_learn(kind):
    rng, cases = np.random.default_rng(0), []
    # Unequal sizes and coverages tell summed metrics from averaged ones.
    for size, coverage in ((40, 0.2), (300, 0.5), (1000, 0.9)):
        heats = [HEATS[kind](rng, size).astype(np.float32) for _ in range(2)]
        cases.append(Case(*heats, rng.random(size) < coverage))
    for cut, threshold in ((AT_SETTINGS, 0.25), (AT_MEAN, "mean"), (24, GRID[24]), (0, GRID[0])):
        expected = with_sklearn(cases, threshold)
        expected["gap"] = one_side_of_gap(expected)
        actual = measured(cases, cut)
        assert {name: actual[name] for name in expected} == pytest.approx(expected)


def test_a_perfect_map_with_a_dark_negative():
    mask = np.array([True, False, False, False])
    values = measured([Case(mask.astype(np.float32), np.zeros(4, np.float32), mask)], AT_SETTINGS)
    assert {values[name] for name in ("miou", "accuracy", "map", "auroc", "pointing")} == {100}
    assert values["hallucination"] == 0
    assert (values["negative_miou"], values["negative_accuracy"]) == (37.5, 75)


def test_two_dark_maps_earn_nothing():
    dark, mask = np.zeros(4, np.float32), np.array([True, False, False, False])
    values = measured([Case(dark, dark, mask)], AT_SETTINGS)
    assert (values["pointing"], values["hallucination"], values["auroc"]) == (0, 100, 50)


def test_weighted_auroc_with_ties_and_undrawn_pairs():
    rng = np.random.default_rng(0)
    positives, negatives, weights = rng.integers((1, 0, 0), (6, 5, 4), (60, 3)).T
    expected = roc_auc_score(
        np.repeat([1, 0], 60), np.r_[positives, negatives], sample_weight=np.tile(weights, 2)
    )
    assert weighted_auroc(positives, negatives, weights) == pytest.approx(100 * expected)
