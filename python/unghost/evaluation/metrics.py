"""From pairs of maps, a present class's and a negative's, to the metrics in percent.

Each pair gives sums, and sums add up, which lets a dataset stream.
"""

from functools import cached_property

import numpy as np

THRESHOLDS = np.arange(1, 50, dtype=np.float32) / 50
# Counts are kept at each of THRESHOLDS, then at the settings' threshold and at the map's mean.
AT_SETTINGS, AT_MEAN, CUTS = len(THRESHOLDS), len(THRESHOLDS) + 1, len(THRESHOLDS) + 2

COUNTS = ("hits", "false_alarms", "negative_hits", "negative_false_alarms")
_OF_MAPS = ("ap", "negative_ap", "auroc", "hallucination", "pointing", "insertion", "deletion")
MEANS = (*_OF_MAPS, "negatives_lit")
SIDES = ("", "negative_")
PAIR = np.dtype(
    [(name, np.int32, CUTS) for name in COUNTS]
    + [(name, np.float64) for name in ("area", "pixels", *MEANS)]
    + [(side + name, np.float64) for side in SIDES for name in ("evidence", "presence")]
    + [(side + "rival", np.int64) for side in SIDES]
)


class RankedMap:
    """A map's values inside and outside a mask, sorted once for every metric that needs it."""

    def __init__(self, heat: np.ndarray, mask: np.ndarray) -> None:
        """Both are flat, with ignored pixels taken out. `heat` is float32, in 0..1."""
        self.inside, self.outside = np.sort(heat[mask]), np.sort(heat[~mask])
        self.mean = float(heat.mean(dtype=np.float64))
        # A flat map has no peak, and so points nowhere.
        self.points_inside = bool(mask[heat.argmax()] and heat.max() > heat.min())

    def counts(self, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """Pixels above each cut, inside and outside."""
        cuts = np.append(THRESHOLDS, np.array([threshold, self.mean], np.float32))
        inside, outside = self.inside, self.outside
        return (
            len(inside) - inside.searchsorted(cuts, "right"),
            len(outside) - outside.searchsorted(cuts, "right"),
        )

    @cached_property
    def average_precision(self) -> float:
        """Of the scores [1 - h, h] against the one-hot mask, flattened."""
        # Floats that are not negative sort as their bits do. Shifted, those leave a bit to mark
        # the wrong scores, so one merge ranks them all, and a tied right score comes first.
        right = [_bits(self.inside), _bits(1 - self.outside[::-1])]
        wrong = [_bits(self.outside) | 1, _bits(1 - self.inside[::-1]) | 1]
        ranked = _merged(*right, *wrong)
        places = np.flatnonzero((ranked & 1) == 0)
        scores, count = ranked[places], len(places)
        firsts = np.flatnonzero(np.append(True, scores[1:] != scores[:-1]))  # of each tied run
        precisions = (count - firsts) / (len(ranked) - places[firsts])
        return float((precisions * np.diff(firsts, append=count)).sum() / count)

    @property
    def pixel_ap(self) -> float:
        """Of the map against the mask. Unlike `average_precision`, no scale changes it."""
        hits = len(self.inside) - self.inside.searchsorted(self.inside)
        false_alarms = len(self.outside) - self.outside.searchsorted(self.inside)
        return float((hits / (hits + false_alarms)).mean())


def paired_auroc(positive: RankedMap, negative: RankedMap) -> float:
    """Scores [h_pos, h_neg] against labels [mask, 0]. Ties count half."""
    rivals = _merged(positive.outside, negative.inside, negative.outside)
    below = rivals.searchsorted(positive.inside)
    up_to = rivals.searchsorted(positive.inside, "right")
    return float((below.mean() + up_to.mean()) / 2 / len(rivals))


def score_pair(positive: RankedMap, negative: RankedMap, threshold: float) -> np.ndarray:
    """A `PAIR` record. Both maps are ranked against the positive's mask."""
    pair = np.zeros((), PAIR)
    pair["hits"], pair["false_alarms"] = positive.counts(threshold)
    pair["negative_hits"], pair["negative_false_alarms"] = negative.counts(threshold)
    pair["area"] = len(positive.inside)
    pair["pixels"] = len(positive.inside) + len(positive.outside)
    pair["ap"], pair["negative_ap"] = positive.average_precision, negative.average_precision
    pair["auroc"] = paired_auroc(positive, negative)
    pair["hallucination"] = negative.mean >= positive.mean
    pair["pointing"] = positive.points_inside
    return pair


def _bits(scores: np.ndarray) -> np.ndarray:
    return scores.view(np.uint32) << 1


def _merged(*parts: np.ndarray) -> np.ndarray:
    """The parts are sorted, and the stable sort finds such runs and only merges them."""
    merged = np.concatenate(parts)
    merged.sort(kind="stable")
    return merged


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
    for side in SIDES:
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


def weighted_auroc(
    positives: np.ndarray,
    negatives: np.ndarray,
    weights: np.ndarray,
    negative_weights: np.ndarray | None = None,
) -> np.ndarray:
    """In percent, for weights [..., scores]; NaN if a side has none. Pairs share `weights`."""
    order, theirs = negatives.argsort(), weights if negative_weights is None else negative_weights
    rivals, below = negatives[order], np.insert(theirs[..., order], 0, 0, -1).cumsum(-1)
    under, up_to = rivals.searchsorted(positives), rivals.searchsorted(positives, "right")
    wins = (weights * (below[..., under] + below[..., up_to])).sum(-1) / 2
    return percent(wins, weights.sum(-1) * theirs.sum(-1))


def presence_metrics(counts: np.ndarray) -> Metrics:
    """From [..., 4]: positives, those that are lit, absent classes, and those that are lit."""
    positives, found, absent, ghosts = np.moveaxis(counts, -1, 0)
    return {
        # With one kind of class missing it would be 0 or 100, whatever the model does.
        "presence_precision": percent(found, (found + ghosts) * (positives * absent > 0)),
        "presence_recall": percent(found, positives),
        "absent_lit": percent(ghosts, absent),
    }


def class_ious(pixels: np.ndarray) -> np.ndarray:
    """From [..., classes, 3]: labelled pixels, predicted ones, and both. NaN without labels."""
    labelled, predicted, both = np.moveaxis(pixels, -1, 0)
    return percent(both, (labelled + predicted - both) * (labelled > 0))


def mean_iou(pixels: np.ndarray) -> np.ndarray:
    ious = class_ious(pixels)
    return percent(np.nansum(ious, -1), 100 * np.isfinite(ious).sum(-1))


def percent(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return 100 * part / np.where(whole > 0, whole, np.nan)


FORMAT, FORMAT_VERSION = "unghost-evaluation", 2
MAPS_FILE = "maps.parquet"
REPORT_FILE = "report.html"

TITLES = {
    "auroc": "Paired AUROC",
    "miou": "mIoU",
    "accuracy": "Pixel accuracy",
    "map": "mAP",
    "pointing": "Pointing",
    "hallucination": "Hallucination rate",
    "negative_miou": "Negative mIoU",
    "negative_accuracy": "Negative accuracy",
    "negative_map": "Negative mAP",
    "presence_auroc": "Presence AUROC",
    "negatives_lit": "Negatives lit",
    "presence_precision": "Presence precision",
    "presence_recall": "Presence recall",
    "absent_lit": "Absent classes lit",
    "segment_iou": "Segment IoU over classes",
    "insertion": "Insertion",
    "deletion": "Deletion",
    "insertion_minus_deletion": "Insertion - deletion",
    "gap": "Gap improvement",
}
LOWER_IS_BETTER = {"hallucination", "deletion", "absent_lit"}
LOWER_IS_BETTER |= {name for name in TITLES if name.startswith("negative")}


def lower_is_better(name: str, protocol: str | None) -> bool:
    """The other object is in the image, so it is rightly lit."""
    return name in LOWER_IS_BETTER and (name, protocol) != ("negatives_lit", "other-object")
