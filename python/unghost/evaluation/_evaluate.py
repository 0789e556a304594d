"""Plain maps beside OSP, on labelled images."""

import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Unpack

from unghost._utils import checks, cluster
from unghost._utils.errors import UnghostError
from unghost.attribution.explainer import Explainer
from unghost.attribution.options import Options
from unghost.attribution.settings import OSP, Settings
from unghost.dictionary import default_vocabulary
from unghost.evaluation._protocols import PROTOCOLS, DatasetLike, Walk
from unghost.evaluation._result import Evaluation, measure
from unghost.evaluation._scorer import PLAIN, WITH_OSP, AnyPlan, Arm
from unghost.evaluation._setup import require_scaled_maps, settings_per_method, tuned_on
from unghost.evaluation._spread import spread_visits
from unghost.evaluation._summary import CUT_RULES
from unghost.models.vit.encoder import DualEncoder

CONTROLS = ("random-atoms", "random-weights")


def evaluate(
    explainer: Explainer,
    dataset: DatasetLike,
    *,
    methods: str | Sequence[str] | None = None,
    protocols: str | Sequence[str] = PROTOCOLS,
    controls: str | Sequence[str] = (),
    cut: str | None = None,
    faithfulness_steps: int = 0,
    negatives: int = 1,
    coverage: tuple[float, float] = (0.02, 0.98),
    limit: int | None = None,
    seed: int = 0,
    ray: bool | str = False,
    workers: int | None = None,
    **options: Unpack[Options],
) -> Evaluation:
    """Measure maps with and without OSP. All methods share each image's forward passes.

    On the calibrated scale, both arms are also measured under min-max, so that the gain from
    calibration can be told from OSP's. Images that the preset was tuned on are left out.

    Args:
        explainer: The model.
        dataset: A path, or the result of `open_dataset`.
        methods: By default, the preset's.
        protocols: Where negatives come from: "absent", "other-object" or both.
        controls: More arms: "random-atoms", "random-weights".
        cut: How maps become masks: "cross-validated", "settings" or "paper". By default the
            first, unless `threshold` is given.
        faithfulness_steps: Steps of insertion and deletion; 0 skips them, the paper has 20.
        negatives: How many to draw for each positive.
        coverage: The least and the greatest share of an image that a positive covers.
        limit: Stop after this many usable images, drawn at random.
        seed: For the negatives, the folds, the controls and the bootstrap.
        ray: Spread the images over a Ray cluster: its address, or True for the one that is
            running, or else a new one on this machine.
        workers: How many of Ray's actors load the model.
        **options: As for `Explainer.explain`.
    """
    walk = Walk(
        dataset,
        protocols,
        negatives=negatives,
        coverage=coverage,
        limit=limit,
        seed=seed,
        leave_out=tuned_on(options),
    )
    controls = checks.some_of(controls, CONTROLS, "control") if controls else []
    if checks.whole_number(faithfulness_steps, "faithfulness_steps", 0) == 1:
        raise UnghostError("One step cannot tell insertion from deletion: use 2 or more.")
    rule = cut_rule(cut, options)
    require_scaled_maps(options)
    cluster.check(ray, workers)
    every = settings_per_method(explainer, walk.dataset, methods, options)
    if "random-atoms" in controls and every[0].osp is None:
        raise UnghostError("The random-atoms control needs OSP: turn it on, or drop the control.")
    if faithfulness_steps:
        explainer._dual("Insertion and deletion")
    noise = None
    if "random-weights" in controls:
        noise = explainer._dual("The random-weights control").with_random_vision(seed)
    arms = [arm for each in every for arm in _arms(explainer, walk, each, controls, noise)]
    if not ray:
        return measure(walk, arms, rule, faithfulness_steps)
    with closing(spread_visits(explainer, walk, arms, faithfulness_steps, ray, workers)) as visits:
        return measure(walk, arms, rule, faithfulness_steps, walk.tally(visits))


def cut_rule(cut: str | None, options: Options) -> str:
    fixed = options.get("threshold") is not None
    if cut is None:
        return "settings" if fixed else "cross-validated"
    checks.one_of(cut, CUT_RULES, "cut")
    if fixed and cut == "cross-validated":
        raise UnghostError("A cross-validated cut chooses its own threshold: leave threshold out.")
    return cut


def _arms(
    explainer: Explainer,
    walk: Walk,
    settings: Settings,
    controls: Sequence[str],
    noise: DualEncoder | None,
) -> Iterator[Arm]:
    classes, encoder = list(walk.dataset.classes), explainer._encoder
    main = explainer._plan(classes, settings)
    plans = {PLAIN: main}
    if settings.osp:
        plans = {PLAIN: explainer._plan(classes, replace(settings, osp=None)), WITH_OSP: main}
    yield from (Arm(name, plan, settings.scale, encoder) for name, plan in plans.items())
    if "random-atoms" in controls:
        shuffled = explainer._plan(classes, replace(settings, osp=_random_atoms(main, walk.seed)))
        yield Arm("random-atoms", shuffled, settings.scale, encoder)
    if noise:
        yield Arm("random-weights", main, settings.scale, noise)
    if settings.scale == "calibrated":
        yield from (Arm(name, plan, "minmax", encoder) for name, plan in plans.items())


def _random_atoms(plan: AnyPlan, seed: int) -> OSP:
    """As many everyday words as OSP may remove, drawn blindly for each prompt."""
    assert plan.projection is not None
    vocabulary = default_vocabulary()
    count = min(max(plan.projection.max_atoms, 1), len(vocabulary))
    words = {p: random.Random(ascii((seed, p))).sample(vocabulary, count) for p in plan.prompts}
    atoms = plan.projection.max_atoms
    return replace(plan.settings.osp or OSP(), dictionary=words, max_atoms=atoms, max_cosine=None)
