"""Does the cosine between two labels predict the ghost? (Appendix B of the OSP paper.)"""

import os
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np

from unghost._utils.errors import UnghostError
from unghost._utils.storage import make_folder, write_atomically, write_csv, write_json
from unghost.attribution.explainer import Explainer
from unghost.attribution.options import Options
from unghost.attribution.presence import presence
from unghost.attribution.views import encode
from unghost.evaluation._protocols import DatasetLike, Walk
from unghost.evaluation._setup import settings_per_method, tuned_on

JSON_FILE = "study.json"
FILES = (JSON_FILE, "study.csv", "study.png")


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
        path = make_folder(folder)
        write_json(path / JSON_FILE, self._content)
        write_csv(path / "study.csv", self.rows)
        write_atomically(path / "study.png", self._repr_png_())

    def _repr_png_(self) -> bytes:
        from unghost.evaluation._leakage_plots import scatter_plot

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
    classes = list(walk.dataset.classes)
    index = {name: i for i, name in enumerate(classes)}
    plans = {
        (settings.method, "osp" if osp else "plain"): explainer._text_plan(
            classes, replace(settings, osp=osp)
        )
        for settings in settings_per_method(explainer, walk.dataset, methods, options)
        for osp in (None, settings.osp)
    }
    rows = []
    for sample, pairs in walk:
        (scene,) = encode(explainer._encoder, [sample.image], [p.layout for p in plans.values()])
        present = [index[pair.positive] for pair in pairs]
        absent = [index[pair.negative] for pair in pairs]
        for (method, arm), plan in plans.items():
            raw, gate = plan.raw_maps(scene, plan.queries[absent]), plan.evidence(scene, absent)
            maps = plan.method.rescale(raw, plan.settings.scale, presence(gate))
            cosines = (plan.targets[present] * plan.targets[absent]).sum(1).tolist()
            rows += [
                {"image": sample.id, "positive": pair.positive, "negative": pair.negative}
                | {"method": method, "arm": arm, "cosine": cosine, "ghost": float(heat.mean())}
                for pair, cosine, heat in zip(pairs, cosines, maps, strict=True)
            ]
    content = {
        "format": "unghost-leakage-study",
        "format_version": 1,
        "model": explainer._encoder.name,
        **walk.describe(),
        "arms": [{"arm": arm, **plan.describe()} for (_, arm), plan in plans.items()],
        "correlations": [_correlate(rows, method, arm) for method, arm in plans],
    }
    return LeakageStudy(rows, content)


def _correlate(rows: Sequence[dict[str, Any]], method: str, arm: str) -> dict[str, Any]:
    from scipy import stats

    own = [(r["cosine"], r["ghost"]) for r in rows if (r["method"], r["arm"]) == (method, arm)]
    cosines, ghosts = np.array(own).T
    if len(own) < 3 or not np.ptp(cosines) or not np.ptp(ghosts):
        raise UnghostError(
            f"{method} gives too few distinct pairs to correlate: use more images or classes."
        )
    result: dict[str, Any] = {"method": method, "arm": arm, "pairs": len(own)}
    for name, test in (("pearson", stats.pearsonr), ("spearman", stats.spearmanr)):
        result[name], result[f"{name}_p"] = map(float, test(cosines, ghosts))
    return result
