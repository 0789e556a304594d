"""Plain maps beside OSP, on labelled images."""

import random
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Unpack, cast

from unghost._utils import checks, cluster
from unghost._utils.errors import UnghostError
from unghost._utils.loops import batched
from unghost.attribution.explainer import Explainer
from unghost.attribution.methods import METHODS
from unghost.attribution.plan import Plan
from unghost.attribution.presets import Options, open_preset
from unghost.attribution.settings import OSP, Settings
from unghost.data.datasets import Dataset
from unghost.dictionary import default_vocabulary
from unghost.evaluation.protocols import PROTOCOLS, DatasetLike, Visit, Walk
from unghost.evaluation.result import Evaluation, measure
from unghost.evaluation.scorer import PLAIN, WITH_OSP, Arm, Scored, Scorer
from unghost.evaluation.summary import CUT_RULES
from unghost.models.base import ImageModel, Portable, portable
from unghost.models.vit.encoder import DualEncoder

CONTROLS = ("random-atoms", "random-weights")
_LARGEST_SHARD = 16
_FEWEST_SHARDS = 64  # so that a small evaluation spreads too, and little is scored past a limit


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
        explainer.dual_encoder("Insertion and deletion")
    noise = None
    if "random-weights" in controls:
        noise = explainer.dual_encoder("The random-weights control").with_random_vision(seed)
    arms = [arm for each in every for arm in _arms(explainer, walk, each, controls, noise)]
    if not ray:
        return measure(walk, arms, rule, faithfulness_steps)
    with closing(_spread_visits(explainer, walk, arms, faithfulness_steps, ray, workers)) as visits:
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
    classes, model = list(walk.dataset.classes), explainer.adapter
    main = explainer.plan(classes, settings)
    plans = {PLAIN: main}
    if settings.osp:
        plans = {PLAIN: explainer.plan(classes, replace(settings, osp=None)), WITH_OSP: main}
    yield from (Arm(name, plan, settings.scale, model) for name, plan in plans.items())
    if "random-atoms" in controls:
        shuffled = explainer.plan(classes, replace(settings, osp=_random_atoms(main, walk.seed)))
        yield Arm("random-atoms", shuffled, settings.scale, model)
    if noise:
        yield Arm("random-weights", main, settings.scale, noise)
    if settings.scale == "calibrated":
        yield from (Arm(name, plan, "minmax", model) for name, plan in plans.items())


def _random_atoms(plan: Plan, seed: int) -> OSP:
    """As many everyday words as OSP may remove, drawn blindly for each prompt."""
    vocabulary, atoms = default_vocabulary(), plan.describe()["osp"]["max_atoms"]
    count = min(max(atoms, 1), len(vocabulary))
    words = {p: random.Random(ascii((seed, p))).sample(vocabulary, count) for p in plan.prompts}
    return replace(plan.settings.osp or OSP(), dictionary=words, max_atoms=atoms, max_cosine=None)


def settings_per_method(
    explainer: Explainer, dataset: Dataset, methods: str | Sequence[str] | None, options: Options
) -> list[Settings]:
    """A dataset that has a dictionary of its own supplies it, unless the user has."""
    if methods is not None and options.get("method") is not None:
        raise UnghostError("Give method or methods, not both.")
    chosen: Sequence[str | None] = [options.get("method")]
    if methods is not None:
        chosen = checks.some_of(methods, METHODS, "method")
    every = [explainer.settings(options | {"method": method}) for method in chosen]
    return [
        replace(each, osp=replace(each.osp, dictionary=dataset.distractors))
        if each.osp and each.osp.dictionary is None and any((dataset.distractors or {}).values())
        else each
        for each in every
    ]


def require_scaled_maps(options: Options) -> None:
    preset = open_preset(options.get("preset") or "default")
    if (options.get("scale") or preset.settings.scale) == "raw":
        raise UnghostError("The metrics need maps in 0..1: use scale minmax or calibrated.")


def tuned_on(options: Options) -> Mapping[str, str]:
    """The digests of the images that the preset was tuned on, which no report may include."""
    return open_preset(options.get("preset") or "default").tuned_images


def _spread_visits(
    explainer: Explainer,
    walk: Walk,
    arms: Sequence[Arm],
    faithfulness_steps: int,
    ray: bool | str,
    workers: int | None,
) -> Generator[Visit[Scored]]:
    """Each image of `walk.order()` in turn, as this process would have scored it."""
    sent = [(a.name, a.plan, a.scale, a.model is not explainer.adapter) for a in arms]
    job = _Job(portable(explainer.adapter), walk, sent, faithfulness_steps)
    shards = batched(walk.order(), max(1, min(_LARGEST_SHARD, walk.most // _FEWEST_SHARDS)))
    results = cluster.spread(job.start, shards, ray=ray, workers=workers, device=job.model.device)
    with closing(results):
        for visits in results:
            for visit in visits:
                if visit.skipped:
                    _confirm(walk, visit)
                yield visit


@dataclass(frozen=True)
class _Job:
    model: Portable[ImageModel]
    walk: Walk
    arms: Sequence[tuple[str, Plan, str, bool]]  # name, plan, scale, has random weights
    faithfulness_steps: int

    def start(self) -> Callable[[list[str]], list[Visit[Scored]]]:
        trained = noise = self.model.load()
        if any(is_random for *_, is_random in self.arms):
            noise = cast(DualEncoder, trained).with_random_vision(self.walk.seed)
        arms = [
            Arm(name, plan, scale, noise if is_random else trained)
            for name, plan, scale, is_random in self.arms
        ]
        scorer = Scorer(arms, self.faithfulness_steps)
        return lambda ids: [self.walk.visit(image_id, scorer) for image_id in ids]


def _confirm(walk: Walk, visit: Visit[Scored]) -> None:
    """Read again what the worker skipped."""
    own = walk.visit(visit.id, lambda sample, pairs: None)
    items = {each.item for each in own.skipped}
    for each in visit.skipped:
        if each.item not in items:
            raise cluster.unreadable_there(each.item, each.reason)
