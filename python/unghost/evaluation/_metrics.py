"""From sums over pairs to the metrics, in percent. Sums add up, which lets a dataset stream."""

import numpy as np

from unghost.evaluation._pair_scores import COUNTS, CUTS, MEANS

SUMS = ("pairs", "area", "pixels", *COUNTS, *MEANS)
Metrics = dict[str, np.ndarray]

FAITHFULNESS = ("insertion", "deletion", "insertion_minus_deletion")


def summands(pairs: np.ndarray) -> np.ndarray:
    """`PAIR` records [...] to [..., cuts, sums]."""
    terms = np.ones((*pairs.shape, CUTS, len(SUMS)))
    for i, name in enumerate(SUMS[1:], 1):
        terms[..., i] = pairs[name] if name in COUNTS else pairs[name][..., None]
    return terms


def metrics(sums: np.ndarray) -> Metrics:
    """[..., sums] to each metric's [...].

    "gap" is one side of Eq. 49: only its change between two arms means anything.
    """
    total = dict(zip(SUMS, np.moveaxis(sums, -1, 0), strict=True))
    result = {name: total[name] / total["pairs"] for name in MEANS}
    for side in ("", "negative_"):
        hits, false_alarms = total[f"{side}hits"], total[f"{side}false_alarms"]
        rejections = total["pixels"] - total["area"] - false_alarms
        foreground = hits / (total["area"] + false_alarms)
        result[f"{side}miou"] = (foreground + rejections / (total["pixels"] - hits)) / 2
        result[f"{side}accuracy"] = (hits + rejections) / total["pixels"]
        result[f"{side}map"] = result.pop(f"{side}ap")
    result["insertion_minus_deletion"] = result["insertion"] - result["deletion"]
    result["gap"] = result["auroc"] + sum(
        result[name] - result[f"negative_{name}"] for name in ("miou", "accuracy", "map")
    )
    return {name: 100 * value for name, value in result.items()}


def weighted_auroc(positives: np.ndarray, negatives: np.ndarray, weights: np.ndarray) -> float:
    """In percent, from one positive score, one negative score and one weight per pair."""
    order = negatives.argsort()
    rivals, below = negatives[order], np.concatenate([[0], weights[order].cumsum()])
    ranks = below[rivals.searchsorted(positives)] + below[rivals.searchsorted(positives, "right")]
    return float(100 * (weights * ranks).sum() / 2 / weights.sum() ** 2)
