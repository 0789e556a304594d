"""One protocol's metrics for every arm, with held-out thresholds and bootstrap intervals."""

import warnings
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from unghost._utils.errors import UnghostWarning
from unghost.attribution.presence import PRESENCES
from unghost.evaluation.metrics import (
    AT_MEAN,
    AT_SETTINGS,
    CUTS,
    FAITHFULNESS,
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
RESAMPLES = 1000


class Summary:
    def __init__(
        self, spool: Spool, protocol: str, arms: Sequence[Arm], cut: str, faithfulness: bool
    ) -> None:
        self._spool, self.protocol, self._arms = spool, protocol, arms
        self._reported = [name for name in TITLES if faithfulness or name not in FAITHFULNESS]
        self._has_presence = Capability.DENSE_FEATURES in arms[0].model.capabilities
        self._by_fold = np.zeros((FOLDS, len(arms), CUTS, len(SUMS)))
        self.images = 0
        for _, _, scores in spool.under(protocol):  # in random order, so folds can take turns
            self._by_fold[self.images % FOLDS] += summands(scores).sum(0)
            self.images += 1
        self._cuts = self._choose_cuts(cut)  # [folds, arms]

    def _choose_cuts(self, rule: str) -> np.ndarray:
        if rule == "cross-validated" and self.images > 1:
            others = self._by_fold.sum(0) - self._by_fold
            return metrics(others[:, :, : len(THRESHOLDS)])["miou"].argmax(-1)
        if rule == "cross-validated" and self.images:
            message = f"One image cannot cross-validate a threshold ({self.protocol}): it is fixed."
            warnings.warn(message, UnghostWarning, stacklevel=2)
        at_mean = [rule == "paper" and arm.name == PLAIN for arm in self._arms]
        return np.tile(np.where(at_mean, AT_MEAN, AT_SETTINGS), (FOLDS, 1))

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
                "metrics": {name: _interval(v) for name, v in own.items() if name != "gap"},
                "change": None
                if i == base
                else {name: _interval(v - samples[name][:, base]) for name, v in own.items()},
                "miou_by_threshold": curves[i].round(3).tolist(),
            }

    def _resample(self, seed: int) -> Metrics:
        """Each metric's [1 + resamples, arms]; row 0 is the dataset itself."""
        totals = np.zeros((1 + RESAMPLES, len(self._arms), len(SUMS)))
        rng, undrawn = np.random.default_rng(seed), np.full(RESAMPLES, self.images)
        evidence, owners = array("f"), array("i")
        for number, (_, _, scores) in enumerate(self._spool.under(self.protocol)):
            # Drawing images with replacement, one image at a time: a multinomial as binomials.
            draws = rng.binomial(undrawn, 1 / (self.images - number))
            undrawn -= draws
            totals += np.append(1, draws)[:, None, None] * self._at_cuts(scores, number).sum(0)
            evidence.extend(np.stack([scores["evidence"], scores["negative_evidence"]], -1).flat)
            owners.extend([number] * len(scores))
        samples = metrics(totals)
        if self.protocol == "absent" and self._has_presence:
            by_arm = np.asarray(evidence).reshape(len(owners), -1, 2).transpose(1, 2, 0)
            samples["presence_auroc"] = self._presence_auroc(by_arm, np.asarray(owners), seed)
        return samples

    def _presence_auroc(self, by_arm: np.ndarray, owners: np.ndarray, seed: int) -> np.ndarray:
        distinct, index = np.unique(by_arm, axis=0, return_inverse=True)  # OSP does not move it
        rng, even = np.random.default_rng(seed), np.full(self.images, 1 / self.images)
        rows = []
        for resample in range(1 + RESAMPLES):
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
                    **{
                        f"{side}presence": _presence(self._arms[j], scores[i, j][f"{side}evidence"])
                        for side in ("", "negative_")
                        if self._has_presence
                    },
                }

    def _labels(self, arm: Arm) -> dict[str, str]:
        method, scale = arm.group
        return {"protocol": self.protocol, "method": method, "scale": scale, "arm": arm.name}


def _presence(arm: Arm, evidence: np.ndarray) -> float:
    return round(float(PRESENCES[arm.plan.settings.presence](torch.tensor(evidence))), 6)


def _interval(samples: np.ndarray) -> dict[str, float]:
    low, high = np.percentile(samples[1:], [2.5, 97.5])
    return {"value": float(samples[0]), "low": float(low), "high": float(high)}
