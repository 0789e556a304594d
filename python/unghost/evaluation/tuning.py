"""Searches OSP's settings on a few labelled images, and fits CHILI's head weights on them."""

import os
import warnings
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, Unpack

import numpy as np

from unghost._utils import checks
from unghost._utils.errors import UnghostError, UnghostWarning
from unghost._utils.loops import progress
from unghost.attribution.explainer import Explainer
from unghost.attribution.methods import METHODS
from unghost.attribution.presets import Options, Preset
from unghost.attribution.settings import OSP, Settings
from unghost.attribution.views import Activations
from unghost.data.datasets import Sample
from unghost.data.images import digest
from unghost.evaluation.arms import (
    cut_rule,
    embed_classes,
    require_scaled_maps,
    settings_per_method,
    tuned_on,
)
from unghost.evaluation.metrics import AT_SETTINGS, LOWER_IS_BETTER, THRESHOLDS, metrics, summands
from unghost.evaluation.probes import Probed, fit_heads
from unghost.evaluation.protocols import DatasetLike, Pair, Walk, opened
from unghost.evaluation.result import Evaluation, measure
from unghost.evaluation.scorer import PLAIN, Arm, Scorer
from unghost.models.base import Capability

OBJECTIVES = ("gap", "miou", "auroc", "map", "accuracy", "pointing", "hallucination")
_ATOMS = (1, 2, 4, 8, 16, 32)
_COSINE_QUANTILES = (0.3, 0.5, 0.7, 0.9, 0.99, 0.9995)
_ABLATION_ATOMS = (3, 5, 10, 20, 40, 60, 80)  # Table A.8
_Image = tuple[Sample, list[Pair], Activations | None]


@dataclass(frozen=True, eq=False, repr=False)
class Tuning:
    """The best settings found, and every trial."""

    preset: Preset
    """Pass it as `preset=` to `explain` or `evaluate`."""
    _content: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """Under "trials", best first, each candidate's settings and objective."""
        return deepcopy(self._content)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the preset as a file that every command's `--preset` reads."""
        self.preset.save(path)

    def __repr__(self) -> str:
        trials = self._content["trials"]
        return f"Tuning({trials[0] if trials else self.preset.settings.head_weights})"


def tune(
    explainer: Explainer,
    dataset: DatasetLike,
    *,
    objective: str = "gap",
    protocol: str | None = None,
    limit: int | None = None,
    atom_counts: Sequence[int] | None = None,
    cosine_limits: Sequence[float] | None = None,
    betas: Sequence[float] | None = None,
    negatives: int = 1,
    coverage: tuple[float, float] = (0.02, 0.98),
    seed: int = 0,
    **options: Unpack[Options],
) -> Tuning:
    """Search the threshold, `max_atoms`, `max_cosine` and DAAM's `beta`.

    For CHILI, first fit the head weights on the same images. Each image is encoded once, though
    DAAM runs its UNet again for every candidate, and CHILI encodes again what memory did not hold.

    Args:
        explainer: The model.
        dataset: A path, a URL, an object of the datasets library, or the result of `open_dataset`.
        objective: "gap" (Eq. 49), or the name of a metric.
        protocol: "absent", "other-object" or "nearest". By default the first or, for CHILI, the
            second if more of the images have such a negative.
        limit: How many images to tune on. By default 20, as in the paper, but at most half.
        atom_counts: Candidates for `max_atoms`.
        cosine_limits: Candidates for `max_cosine`. By default, a spread that suits the model.
        betas: Candidates for DAAM's `beta`.
        negatives, coverage, seed: As for `evaluate`.
        **options: As for `Explainer.explain`. A threshold, `max_atoms` or `max_cosine` given
            here is held fixed.
    """
    checks.one_of(objective, OBJECTIVES, "objective")
    dataset = opened(dataset)
    limit = max(1, min(20, len(dataset) // 2)) if limit is None else limit
    protocols = ["absent" if protocol is None else protocol]
    walk = Walk(dataset, protocols, negatives=negatives, coverage=coverage, limit=limit, seed=seed)
    require_scaled_maps(options)
    given = {"max_atoms": atom_counts, "max_cosine": cosine_limits, "beta": betas}
    chosen = {name: _candidates(name, values, options) for name, values in given.items()}
    (settings,) = settings_per_method(explainer, walk.dataset, None, options)
    defaults = _default_candidates(explainer, settings)
    if betas is not None and "beta" not in defaults:
        raise UnghostError("betas are for DAAM on Stable Diffusion: leave them out.")
    lists = [chosen[name] or dict.fromkeys(default) for name, default in defaults.items()]
    changes = [dict(zip(defaults, values, strict=True)) for values in product(*lists)]
    _require_osp(settings)
    facts: dict[str, Any] = {"objective": objective, "method": settings.method}
    images: Iterator[_Image] = ((sample, pairs, None) for sample, pairs in walk)
    if METHODS[settings.method].fitted:
        walk.protocols += ["other-object"] if protocol is None else []
        embed_classes(explainer, walk, settings)
        weights, probed = fit_heads(explainer, walk, settings)
        settings, facts["probes"] = replace(settings, head_weights=weights), weights.probes
        walk.protocols = [max(walk.protocols, key=partial(_images_with_a_pair, probed))]
        images = _again(walk, probed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "OSP left", UnghostWarning)  # poor candidates lose
        arms = _arms(explainer, walk, settings, {str(change): change for change in changes})
    scorer, sums, seen = Scorer(walk, arms), np.zeros(()), dict(tuned_on(options))
    for sample, pairs, activations in images:
        if pairs:
            sums = sums + summands(scorer(sample, pairs, activations).scores).sum(0)
        seen[digest(sample.image)] = sample.id
    facts |= {"protocol": walk.protocols[0], **walk.describe()}
    preset = Preset(settings, tuned_model=explainer.adapter.name, tuned_images=seen)
    if not sums.ndim:
        message = (
            f"No image has a negative class for the {walk.protocols[0]} protocol, so the head "
            "weights were fitted, but OSP's settings and the threshold were not searched."
        )
        warnings.warn(message, UnghostWarning, stacklevel=2)
        return Tuning(preset, facts | {"trials": []})

    plain, *trials = _trials(sums, objective, options.get("threshold"))
    falls = objective in LOWER_IS_BETTER
    gains = [plain[1] - value if falls else value - plain[1] for _, value in trials]
    ranking = sorted(range(len(trials)), key=gains.__getitem__, reverse=True)
    best = replace(arms[1 + ranking[0]].plan.settings, threshold=trials[ranking[0]][0])
    explainer.plan(list(walk.classes), best)  # now the winner's warnings matter
    rows = [changes[i] | {"threshold": trials[i][0], "gain_over_plain": gains[i]} for i in ranking]
    return Tuning(replace(preset, settings=best), facts | {"trials": rows})


def _images_with_a_pair(probed: list[Probed], protocol: str) -> int:
    return sum(any(pair.protocol == protocol for pair in each.pairs) for each in probed)


def _again(walk: Walk, probed: list[Probed]) -> Iterator[_Image]:
    """It empties the list, or each image would keep all that the search works out from it."""
    with progress("Images", len(probed)) as advance:
        while probed:
            image_id, pairs, activations = probed.pop(0)
            own = [pair for pair in pairs if pair.protocol in walk.protocols]
            yield walk.dataset.load(image_id), own, activations
            advance(1)


def ablate(
    explainer: Explainer,
    dataset: DatasetLike,
    *,
    atom_counts: Sequence[int] | None = None,
    protocol: str = "absent",
    negatives: int = 1,
    coverage: tuple[float, float] = (0.02, 0.98),
    limit: int | None = None,
    seed: int = 0,
    **options: Unpack[Options],
) -> Evaluation:
    """The dictionary-size ablation of Table A.8: an arm, "N atoms", for each of `atom_counts`.

    The other arguments are as for `evaluate`.
    """
    walk = Walk(
        dataset,
        [protocol],
        negatives=negatives,
        coverage=coverage,
        limit=limit,
        seed=seed,
        leave_out=tuned_on(options),
    )
    require_scaled_maps(options)
    counts = _candidates("max_atoms", atom_counts, options) or _ABLATION_ATOMS
    (settings,) = settings_per_method(explainer, walk.dataset, None, options)
    changes = {f"{count} atoms": {"max_atoms": count} for count in counts}
    return measure(walk, _arms(explainer, walk, settings, changes), cut_rule(None, options))


def _default_candidates(explainer: Explainer, settings: Settings) -> dict[str, Sequence[Any]]:
    if explainer.can(Capability.KEY_PROJECTION):  # few, since each costs a pass through the UNet
        return {"max_atoms": (2, 8, 16), "max_cosine": (None,), "beta": (0.1, 0.25, 0.5, 1.0)}
    space = explainer.text_space(settings.template)
    limits = [round(space.cosine_quantile(q), 3) for q in _COSINE_QUANTILES]
    return {"max_atoms": _ATOMS, "max_cosine": limits}


def _candidates(name: str, given: Sequence[Any] | None, options: Options) -> list[Any]:
    """The user's values of one of OSP's settings, checked. There may be none."""
    fixed = getattr(options.get("osp"), name, "auto")
    if given is None:
        return [] if fixed == "auto" else [fixed]
    if fixed != "auto":
        raise UnghostError(f"{name} is both fixed and searched: give one or the other.")
    if not len(given):
        raise UnghostError(f"There are no candidates for {name}: give at least one.")
    for value in given:
        OSP(**{name: value})
    return list(dict.fromkeys(given))


def _require_osp(settings: Settings) -> OSP:
    if settings.osp is None:
        raise UnghostError("This varies OSP's settings: leave OSP on.")
    return settings.osp


def _arms(
    explainer: Explainer, walk: Walk, settings: Settings, changes: dict[str, dict[str, Any]]
) -> list[Arm]:
    own = _require_osp(settings)
    embed_classes(explainer, walk, settings)
    variants = {PLAIN: None} | {name: replace(own, **c) for name, c in changes.items()}
    classes = list(walk.classes)
    plans = {n: explainer.plan(classes, replace(settings, osp=osp)) for n, osp in variants.items()}
    return [Arm(name, plan, settings.scale, explainer.adapter) for name, plan in plans.items()]


def _trials(sums: np.ndarray, objective: str, fixed: float | None) -> list[tuple[float, float]]:
    """Each arm's best threshold and its objective there. Plain maps are tuned alike."""
    values = metrics(sums)
    if fixed is not None:
        return [(fixed, float(value)) for value in values[objective][:, AT_SETTINGS]]
    # An objective that no threshold moves leaves the choice to mIoU.
    judge = objective if objective in ("gap", "accuracy") else "miou"
    cuts = values[judge][:, : len(THRESHOLDS)].argmax(1)
    return [
        (round(float(THRESHOLDS[cut]), 6), float(values[objective][i, cut]))
        for i, cut in enumerate(cuts)
    ]
