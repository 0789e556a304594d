"""One protocol's metrics for every arm, with held-out thresholds and bootstrap intervals."""

import warnings
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unghost._utils.errors import UnghostWarning
from unghost.evaluation import bootstrap
from unghost.evaluation.metrics import (
    AT_MEAN,
    AT_SETTINGS,
    CUTS,
    FAITHFULNESS,
    SIDES,
    SUMS,
    THRESHOLDS,
    TITLES,
    Metrics,
    metrics,
    summands,
    weighted_auroc,
)
from unghost.evaluation.scorer import PLAIN, Arm
from unghost.evaluation.spool import Spool
from unghost.models.base import Capability

CUT_RULES = ("cross-validated", "settings", "paper")
FOLDS = 5


def cross_validated_cuts(by_fold: np.ndarray) -> np.ndarray:
    """From sums [folds, ..., cuts, sums], the cut with the best mIoU on the other folds."""
    others = by_fold.sum(0) - by_fold
    return metrics(others[..., : len(THRESHOLDS), :])["miou"].argmax(-1)


def authors_cut(method: str, plain: bool) -> int:
    """Where the OSP authors' scripts cut a map."""
    if not plain:
        return AT_SETTINGS
    return THRESHOLDS.tolist().index(0.5) if method == "legrad" else AT_MEAN


class Summary:
    def __init__(
        self, spool: Spool, protocol: str, arms: Sequence[Arm], cut: str, faithfulness: bool
    ) -> None:
        self._spool, self.protocol, self._arms = spool, protocol, arms
        self._has_presence = Capability.DENSE_FEATURES in arms[0].model.capabilities
        self._reported = [name for name in TITLES if faithfulness or name not in FAITHFULNESS]
        if not self._has_presence:
            self._reported.remove("negatives_lit")
        self._by_fold = np.zeros((FOLDS, len(arms), CUTS, len(SUMS)))
        self.images = 0
        for _, _, scores in spool.under(protocol):  # in random order, so folds can take turns
            self._by_fold[self.images % FOLDS] += summands(scores).sum(0)
            self.images += 1
        self._cuts = self._choose_cuts(cut)  # [folds, arms]

    def _choose_cuts(self, rule: str) -> np.ndarray:
        if rule == "cross-validated" and self.images > 1:
            return cross_validated_cuts(self._by_fold)
        if rule == "cross-validated" and self.images:
            message = f"One image cannot cross-validate a threshold ({self.protocol}): it is fixed."
            warnings.warn(message, UnghostWarning, stacklevel=2)
        cuts = [
            authors_cut(arm.plan.settings.method, rule == "paper" and arm.name == PLAIN)
            for arm in self._arms
        ]
        return np.tile(cuts, (FOLDS, 1))

    def _at_cuts(self, scores: np.ndarray, image_number: int) -> np.ndarray:
        """[pairs, arms, sums], at the thresholds chosen without this image."""
        return summands(scores)[:, np.arange(len(self._arms)), self._cuts[image_number % FOLDS]]

    def _threshold(self, fold: int, column: int) -> float | str:
        values = [*THRESHOLDS.tolist(), self._arms[column].plan.settings.cut]
        cut = self._cuts[fold, column]
        return "mean" if cut == AT_MEAN else round(values[cut], 6)

    def results(self, seed: int) -> Iterator[dict[str, Any]]:
        if not self.images:
            return
        samples = self._resample(seed)
        plain = {arm.group: i for i, arm in enumerate(self._arms) if arm.name == PLAIN}
        curves = metrics(self._by_fold.sum(0)[:, : len(THRESHOLDS)])["miou"]
        for i, arm in enumerate(self._arms):
            own = {name: samples[name][:, i] for name in self._reported if name in samples}
            base = plain[arm.group]
            yield {
                **self._labels(arm),
                "images": self.images,
                "pairs": int(self._by_fold[:, i, 0, SUMS.index("pairs")].sum()),
                "thresholds": [self._threshold(f, i) for f in range(min(FOLDS, self.images))],
                "metrics": bootstrap.intervals({n: v for n, v in own.items() if n != "gap"}),
                "change": None
                if i == base
                else bootstrap.intervals({n: v - samples[n][:, base] for n, v in own.items()}),
                "miou_by_threshold": curves[i].round(3).tolist(),
            }

    def _resample(self, seed: int) -> Metrics:
        """Each metric's [1 + resamples, arms]; row 0 is the dataset itself."""
        totals = np.zeros((1 + bootstrap.RESAMPLES, len(self._arms), len(SUMS)))
        evidence, owners = array("f"), array("i")
        images = zip(
            self._spool.under(self.protocol), bootstrap.weights(self.images, seed), strict=True
        )
        for number, ((_, _, scores), times) in enumerate(images):
            totals += times[:, None, None] * self._at_cuts(scores, number).sum(0)
            evidence.extend(np.stack([scores["evidence"], scores["negative_evidence"]], -1).flat)
            owners.extend([number] * len(scores))
        samples = metrics(totals)
        if self.protocol != "other-object" and self._has_presence:
            by_arm = np.asarray(evidence).reshape(len(owners), -1, 2).transpose(1, 2, 0)
            samples["presence_auroc"] = self._presence_auroc(by_arm, np.asarray(owners), seed)
        return samples

    def _presence_auroc(self, by_arm: np.ndarray, owners: np.ndarray, seed: int) -> np.ndarray:
        distinct, index = np.unique(by_arm, axis=0, return_inverse=True)  # OSP does not move it
        rng, even = np.random.default_rng(seed), np.full(self.images, 1 / self.images)
        rows = []
        for resample in range(1 + bootstrap.RESAMPLES):
            draws = rng.multinomial(self.images, even) if resample else np.ones(self.images)
            rows.append([weighted_auroc(pos, neg, draws[owners]) for pos, neg in distinct])
        return np.array(rows)[:, index.ravel()]

    def rows(self) -> Iterator[dict[str, Any]]:
        for number, (image_id, pairs, scores) in enumerate(self._spool.under(self.protocol)):
            values = metrics(self._at_cuts(scores, number))
            names = [name for name in self._reported if name in values and name != "gap"]
            for i, j in np.ndindex(scores.shape):
                yield {
                    "image": image_id,
                    "positive": pairs[i].positive,
                    "negative": pairs[i].negative,
                    **self._labels(self._arms[j]),
                    "threshold": self._threshold(number % FOLDS, j),
                    **{name: round(float(values[name][i, j]), 4) for name in names},
                    **(_seen(self._arms[j], scores[i, j]) if self._has_presence else {}),
                }

    def _labels(self, arm: Arm) -> dict[str, str]:
        method, scale = arm.group
        return {"protocol": self.protocol, "method": method, "scale": scale, "arm": arm.name}


def _seen(arm: Arm, pair: np.ndarray) -> dict[str, Any]:
    rivals = {f"{side}rival": int(pair[f"{side}rival"]) for side in SIDES}
    return {
        **{f"{side}presence": round(float(pair[f"{side}presence"]), 6) for side in SIDES},
        **{name: arm.plan.words[i] if i >= 0 else None for name, i in rivals.items()},
    }
