"""Which labels ghost onto which: by text alone, and over a dataset.

These are Section 6.1 and Appendix B of the OSP paper.
"""

import os
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from unghost._utils.claims import claim_folder
from unghost._utils.errors import UnghostError
from unghost._utils.storage import write_atomically, write_csv, write_json
from unghost.attribution.explainer import Explainer
from unghost.attribution.plan import as_prompts, view_encoder
from unghost.attribution.presets import Options
from unghost.data.query import only_texts
from unghost.evaluation.arms import settings_per_method, tuned_on
from unghost.evaluation.bootstrap import correlation
from unghost.evaluation.protocols import DatasetLike, Walk

LEAKAGE_FILES = ("leakage.json", "leakage.png")
STUDY_FILES = ("study.json", "study.csv", "study.png")
MOST_LABELS = 5000


@dataclass(frozen=True, eq=False, repr=False)
class Leakage:
    """By Eq. 11, the map of label i holds `cosines[i, j]` times the map of label j."""

    labels: list[str]
    texts: list[str]
    """What went into the template for each label, as far as the text window holds it."""
    cosines: Tensor
    """[labels, labels], between the plain embeddings."""
    after_osp: Tensor
    """[labels, labels]: the same, with row i's query purified."""

    def worst(self, count: int = 20) -> list[dict[str, Any]]:
        """The closest pairs: each label ghosts on images of the other. OSP treats the two apart."""
        first, second = torch.triu_indices(len(self.labels), len(self.labels), 1)
        order = self.cosines[first, second].topk(min(count, len(first))).indices
        return [
            {
                "labels": [self.labels[i], self.labels[j]],
                "cosine": float(self.cosines[i, j]),
                "after_osp": [float(self.after_osp[i, j]), float(self.after_osp[j, i])],
            }
            for i, j in zip(first[order].tolist(), second[order].tolist(), strict=True)
        ]

    def to_dict(self) -> dict[str, Any]:
        """The 100 closest pairs, and each label's closest other label."""
        closest = self.cosines.clone().fill_diagonal_(-1).argmax(1).tolist()
        nearest = [
            {
                "prompt": self.labels[i],
                "ghosts_on": self.labels[j],
                "cosine": float(self.cosines[i, j]),
                "after_osp": float(self.after_osp[i, j]),
            }
            for i, j in enumerate(closest)
        ]
        header = {"format": "unghost-leakage", "format_version": 1}
        texts = {a: b for a, b in zip(self.labels, self.texts, strict=True) if a != b}
        return header | {"pairs": self.worst(100), "labels": nearest, "texts": texts}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write leakage.json and leakage.png."""
        with claim_folder(folder, LEAKAGE_FILES, "ours") as path:
            write_json(path / "leakage.json", self.to_dict())
            write_atomically(path / "leakage.png", self._repr_png_())

    def _repr_png_(self) -> bytes:
        from unghost.evaluation.plots import matrix_plot

        return matrix_plot(self.texts, self.cosines.numpy(), self.after_osp.numpy())

    def __repr__(self) -> str:
        return f"Leakage({len(self.labels)} labels, closest: {self.worst(1)[0]['labels']})"


def leakage(explainer: Explainer, labels: Iterable[str], **options: Unpack[Options]) -> Leakage:
    """Predict ghosts without an image. Of the options, `preset`, `osp` and `template` matter."""
    listed = list(dict.fromkeys(only_texts(as_prompts(labels), "Leakage")))
    if not 2 <= len(listed) <= MOST_LABELS:
        raise UnghostError(f"Leakage takes 2 to {MOST_LABELS:,} labels, not {len(listed):,}.")
    for name in ("scale", "size", "tiles", "layers", "threshold"):
        if options.get(name) is not None:
            raise UnghostError(f"Leakage between texts does not depend on {name}: leave it out.")
    explainer.dual_encoder("Leakage")
    plan = explainer.embedding_plan(listed, explainer.settings(options), neighbours=False)
    targets, queries = plan.targets, plan.queries
    return Leakage(listed, plan.texts, targets @ targets.T, queries @ targets.T)


@dataclass(frozen=True, eq=False, repr=False)
class LeakageStudy:
    """Correlations between a pair's text cosine and the absent prompt's mean heat."""

    rows: list[dict[str, Any]]
    """One per image, pair and arm: the `cosine`, and the `ghost`."""
    _content: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """Under "correlations", Pearson's and Spearman's for each method and arm."""
        return deepcopy(self._content)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write study.json, study.csv and study.png."""
        with claim_folder(folder, STUDY_FILES, "ours") as path:
            write_json(path / "study.json", self._content)
            write_csv(path / "study.csv", self.rows)
            write_atomically(path / "study.png", self._repr_png_())

    def _repr_png_(self) -> bytes:
        from unghost.evaluation.plots import scatter_plot

        return scatter_plot(self.rows, self._content["correlations"])


def leakage_study(
    explainer: Explainer,
    dataset: DatasetLike,
    *,
    methods: str | Sequence[str] | None = None,
    negatives: int = 5,
    coverage: tuple[float, float] = (0.02, 0.98),
    limit: int | None = 1000,
    seed: int = 0,
    **options: Unpack[Options],
) -> LeakageStudy:
    """Measure the ghosts of absent classes, plain and with OSP. Arguments are as for `evaluate`."""
    leave_out = tuned_on(options)
    walk = Walk(
        dataset,
        "absent",
        negatives=negatives,
        coverage=coverage,
        limit=limit,
        seed=seed,
        leave_out=leave_out,
    )
    every = settings_per_method(explainer, walk.dataset, methods, options)
    explainer.dual_encoder("Leakage")
    classes = list(walk.classes)
    index = {name: i for i, name in enumerate(classes)}
    plans = {
        (settings.method, "osp" if osp else "plain"): explainer.embedding_plan(
            classes, replace(settings, osp=osp)
        )
        for settings in every
        for osp in (None, settings.osp)
    }
    rows, encode = [], view_encoder(explainer.adapter, list(plans.values()))
    for sample, pairs in walk:
        activations = encode([sample.image])
        present = [index[pair.positive] for pair in pairs]
        absent = [index[pair.negative] for pair in pairs]
        for (method, arm), plan in plans.items():
            (maps,) = plan.apply(activations, [absent]).cpu().scaled()
            cosines = (plan.targets[present] * plan.targets[absent]).sum(1).tolist()
            rows += [
                {"image": sample.id, "positive": pair.positive, "negative": pair.negative}
                | {"method": method, "arm": arm, "cosine": cosine, "ghost": float(heat.mean())}
                for pair, cosine, heat in zip(pairs, cosines, maps, strict=True)
            ]
    content = {
        "format": "unghost-leakage-study",
        "format_version": 1,
        "model": explainer.adapter.name,
        **walk.describe(),
        "texts": next(iter(plans.values())).changed_texts,
        "arms": [{"arm": arm, **plan.describe()} for (_, arm), plan in plans.items()],
        "correlations": [_correlate(rows, method, arm) for method, arm in plans],
    }
    return LeakageStudy(rows, content)


def _correlate(rows: Sequence[dict[str, Any]], method: str, arm: str) -> dict[str, Any]:
    from scipy import stats

    own = [row for row in rows if (row["method"], row["arm"]) == (method, arm)]
    cosines, ghosts = np.array([(row["cosine"], row["ghost"]) for row in own]).T
    if len(own) < 3 or not np.ptp(cosines) or not np.ptp(ghosts):
        raise UnghostError(
            f"{method} gives too few distinct pairs to correlate: use more images or classes."
        )
    result: dict[str, Any] = {"method": method, "arm": arm, "pairs": len(own)}
    groupings = [[row[key] for row in own] for key in ("image", "negative")]
    for name, scored in (("pearson", np.asarray), ("spearman", stats.rankdata)):
        result[name], result[f"{name}_p"] = correlation(scored(cosines), scored(ghosts), groupings)
    return result
