"""Presence and `segment`, over all of a dataset's classes and all the images that were read."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unghost.evaluation import bootstrap
from unghost.evaluation.metrics import Metrics, class_ious, mean_iou, presence_metrics
from unghost.evaluation.scorer import PLAIN, Arm, Counts
from unghost.evaluation.spool import ArraySpool


class AllClasses:
    def __init__(self, classes: Sequence[str], arms: Sequence[Arm]) -> None:
        self._classes, self._arms = classes, [arm for arm in arms if arm.presence_plan]
        self._spool, self.images, self.positives = ArraySpool(), 0, 0

    def append(self, counts: Sequence[Counts]) -> None:
        """One image's, for each arm."""
        self._spool.append([array for each in counts for array in each])
        self.images += 1
        self.positives += int(counts[0].presence[0])

    def results(self, seed: int) -> Iterator[dict[str, Any]]:
        if not self.images:
            return
        plain: Metrics = {}  # a method's plain arm comes before its others
        for column, arm in enumerate(self._arms):
            samples, by_class = self._resample(column, seed)
            plain = samples if arm.name == PLAIN else plain
            changes = {name: values - plain[name] for name, values in samples.items()}
            yield {
                "method": arm.plan.settings.method,
                "arm": arm.name,
                "images": self.images,
                "metrics": bootstrap.intervals(samples),
                "change": None if arm.name == PLAIN else bootstrap.intervals(changes),
                "iou_by_class": by_class,
            }

    def _resample(self, column: int, seed: int) -> tuple[Metrics, dict[str, float] | None]:
        """Each metric's [1 + resamples], and the IoU of each class that has labelled pixels."""
        segments, rows = self._arms[column].segment_plan is not None, 1 + bootstrap.RESAMPLES
        seen, pixels = np.zeros((rows, 4)), np.zeros((rows, len(self._classes) * segments, 3))
        for arrays, times in zip(self._spool, bootstrap.weights(self.images, seed), strict=True):
            presence, overlaps = arrays[2 * column : 2 * column + 2]
            seen += times[:, None] * presence
            pixels[:, overlaps[:, 0]] += times[:, None, None] * overlaps[:, 1:]
        if not segments:
            return presence_metrics(seen), None
        ious = zip(self._classes, class_ious(pixels[0]).tolist(), strict=True)
        by_class = {name: iou for name, iou in ious if not np.isnan(iou)}
        return presence_metrics(seen) | {"segment_iou": mean_iou(pixels)}, by_class
