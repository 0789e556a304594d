"""Plain maps beside OSP, on labelled images."""

import random
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Unpack, cast

import torch.nn.functional as F

from unghost._utils import checks, cluster
from unghost._utils.errors import UnghostError
from unghost._utils.loops import batched
from unghost.attribution.competition import part_prompts
from unghost.attribution.explainer import Explainer
from unghost.attribution.methods import METHODS
from unghost.attribution.plan import Plan
from unghost.attribution.presets import Options, open_preset
from unghost.attribution.queries import EmbeddingPlan
from unghost.attribution.segmentation import as_contenders
from unghost.attribution.settings import OSP, Settings
from unghost.data.datasets import Dataset
from unghost.data.labels import prompt_text
from unghost.dictionary import default_vocabulary
from unghost.evaluation.protocols import PROTOCOLS, DatasetLike, Visit, Walk
from unghost.evaluation.result import Evaluation, measure
from unghost.evaluation.scorer import PLAIN, WITH_OSP, Arm, Scored, Scorer
from unghost.evaluation.summary import CUT_RULES
from unghost.models.base import Capability, ImageModel, Portable, portable
from unghost.models.vit.encoder import DualEncoder

CONTROLS = ("random-atoms", "random-weights", "vocabulary-mean")
_LARGEST_SHARD = 16
_FEWEST_SHARDS = 64  # so that a small evaluation spreads too, and little is scored past a limit


def evaluate(
    explainer: Explainer,
    dataset: DatasetLike,
    *,
    methods: str | Sequence[str] | None = None,
    protocols: str | Sequence[str] | None = None,
    controls: str | Sequence[str] = (),
    within: str | None = None,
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
    Presence and, with DenseCAM, `segment` are also measured over all classes on every image read.

    Args:
        explainer: The model.
        dataset: A path, a URL, an object of the datasets library, or the result of `open_dataset`.
        methods: By default, the preset's.
        protocols: Where negatives come from: "absent", "other-object", "nearest". By default
            all, but Stable Diffusion and classifiers have no "nearest".
        controls: More arms: "random-atoms", "random-weights", "vocabulary-mean".
        within: For `segment`, the whole that the classes are parts of, such as "person".
        cut: How maps become masks: "cross-validated", "settings" or "paper". By default the
            first, unless `threshold` is given.
        faithfulness_steps: Steps of insertion and deletion; 0 skips them, the paper has 20.
        negatives: How many to draw for each positive.
        coverage: The least and the greatest share of an image that a positive covers.
        limit: Stop after this many images with a pair, drawn at random. With `within`, images
            without a pair count too.
        seed: For the negatives, the folds, the controls and the bootstrap.
        ray: Spread the images over a Ray cluster: its address, or True for the one that is
            running, or else a new one on this machine.
        workers: How many of Ray's actors load the model.
        **options: As for `Explainer.explain`.
    """
    walk = Walk(
        dataset,
        PROTOCOLS if protocols is None else protocols,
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
    if within is not None:
        as_contenders(walk.classes, within)
        within = prompt_text(within)
    every = settings_per_method(explainer, walk.dataset, methods, options)
    if "random-atoms" in controls and every[0].osp is None:
        raise UnghostError("The random-atoms control needs OSP: turn it on, or drop the control.")
    if within and all(each.method != "densecam" for each in every):
        raise UnghostError("within is for segment, which needs densecam: add it, or drop within.")
    if faithfulness_steps:
        explainer.dual_encoder("Insertion and deletion")
    if "vocabulary-mean" in controls:
        explainer.dual_encoder("The vocabulary-mean control")
    noise = None
    if "random-weights" in controls:
        noise = explainer.dual_encoder("The random-weights control").with_random_vision(seed)
    dense = explainer.can(Capability.DENSE_FEATURES)
    if protocols is None and (not dense or explainer.can(Capability.CLASSES)):
        walk.protocols.remove("nearest")
    embed_classes(explainer, walk, every[0])
    walk.visits_unpaired, walk.limits_unpaired = dense, bool(within)
    arms = _Arms(explainer, walk, controls, noise, within).of(every)
    if not ray:
        return measure(walk, arms, rule, faithfulness_steps, within=within)
    with closing(_spread_visits(explainer, walk, arms, faithfulness_steps, ray, workers)) as visits:
        return measure(walk, arms, rule, faithfulness_steps, walk.tally(visits), within)


def embed_classes(explainer: Explainer, walk: Walk, settings: Settings) -> None:
    """Once, so that every arm and every worker has the same nearest classes."""
    if "nearest" in walk.protocols:
        if explainer.can(Capability.CLASSES):
            raise UnghostError(
                "The nearest protocol needs a model that reads text: for a classifier, use absent "
                "or other-object."
            )
        explainer.dual_encoder("The nearest protocol")
        names = [prompt_text(name) for name in walk.classes]
        walk.embeddings = explainer.text_space(settings.template).embed(names).double().numpy()


def cut_rule(cut: str | None, options: Options) -> str:
    fixed = options.get("threshold") is not None
    if cut is None:
        return "settings" if fixed else "cross-validated"
    checks.one_of(cut, CUT_RULES, "cut")
    if fixed and cut == "cross-validated":
        raise UnghostError("A cross-validated cut chooses its own threshold: leave threshold out.")
    return cut


class _Arms:
    def __init__(
        self,
        explainer: Explainer,
        walk: Walk,
        controls: Sequence[str],
        noise: DualEncoder | None,
        within: str | None,
    ) -> None:
        self._explainer, self._controls, self._noise = explainer, controls, noise
        self._classes, self._seed, self._within = list(walk.classes), walk.seed, within
        self._dense = explainer.can(Capability.DENSE_FEATURES)
        self._presence_plans: dict[tuple[int, bool], Plan] = {}
        self._segment_plans: dict[Settings, Plan] = {}

    def of(self, every: Sequence[Settings]) -> list[Arm]:
        return [arm for settings in every for arm in self._of_method(settings)]

    def _of_method(self, settings: Settings) -> Iterator[Arm]:
        arms = self._variants(settings)
        for arm in arms:
            segment = self._segment_plan(arm.plan) if settings.method == "densecam" else None
            # Classes that compete bring their presence.
            presence = segment if segment and not self._within else self._presence_plan(arm.plan)
            yield replace(arm, presence_plan=presence, segment_plan=segment)
        if settings.scale == "calibrated":
            yield from (replace(a, scale="minmax") for a in arms if a.name in (PLAIN, WITH_OSP))

    def _variants(self, settings: Settings) -> list[Arm]:
        explainer, prompts = self._explainer, self._classes
        main = explainer.plan(prompts, settings)

        def arm(name: str, plan: Plan, **facts: Any) -> Arm:
            return Arm(name, plan, settings.scale, explainer.adapter, facts)

        arms, embedded = [arm(PLAIN, main)], cast(EmbeddingPlan, main)  # unless it is DAAM's
        if settings.osp:
            plain = explainer.plan(prompts, replace(settings, osp=None))
            arms = [arm(PLAIN, plain), arm(WITH_OSP, main)]
        if "random-atoms" in self._controls:
            blind = explainer.plan(prompts, replace(settings, osp=_random_atoms(main, self._seed)))
            facts = blind.describe()
            if self._dense:  # or the random words would be rivals too
                blind = embedded.with_queries(cast(EmbeddingPlan, blind).queries)
            arms.append(arm("random-atoms", blind, osp=facts["osp"]))
        if self._noise:
            arms.append(replace(arm("random-weights", main), model=self._noise))
        if "vocabulary-mean" in self._controls:
            mean = explainer.text_space(settings.template).mean
            centred = embedded.with_queries(F.normalize(embedded.targets - mean, dim=1))
            arms.append(arm("vocabulary-mean", centred, osp=None))
        return arms

    def _presence_plan(self, plan: Plan) -> Plan | None:
        """Only the views and the user's distractors move presence, so arms share these."""
        if not self._dense:
            return None
        osp = plan.settings.osp
        has_rivals = bool(osp and osp.distractors)
        if (key := (plan.layout.tiles, has_rivals)) not in self._presence_plans:
            settings = replace(presence_settings(plan), osp=osp if has_rivals else None)
            self._presence_plans[key] = self._explainer.plan(self._classes, settings)
        return self._presence_plans[key]

    def _segment_plan(self, plan: Plan) -> Plan:
        """No query moves a label either, so arms with the same rivals share one."""
        osp = plan.settings.osp
        settings = replace(plan.settings, osp=osp if osp and osp.distractors else None)
        if settings not in self._segment_plans:
            prompts = self._classes
            if self._within:
                prompts = part_prompts([prompt_text(name) for name in prompts], self._within)
            shared = self._explainer.embedding_plan(prompts, settings)
            self._segment_plans[settings] = shared.competing()
        return self._segment_plans[settings]


def presence_settings(plan: Plan) -> Settings:
    """With the plan's views, and the method whose maps cost least."""
    own: dict[str, Any] = {"layers": None, "paper": False, "head_weights": None}
    return replace(plan.settings, method="densecam", tiles=plan.layout.tiles, **own)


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
    sent = [
        ({k: v for k, v in vars(arm).items() if k != "model"}, arm.model is not explainer.adapter)
        for arm in arms
    ]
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
    arms: Sequence[tuple[dict[str, Any], bool]]  # all but the model, and whether it is random
    faithfulness_steps: int

    def start(self) -> Callable[[list[str]], list[Visit[Scored]]]:
        trained = noise = self.model.load()
        if any(is_random for _, is_random in self.arms):
            noise = cast(DualEncoder, trained).with_random_vision(self.walk.seed)
        arms = [
            Arm(model=noise if is_random else trained, **fields) for fields, is_random in self.arms
        ]
        scorer = Scorer(self.walk, arms, self.faithfulness_steps)
        return lambda ids: [self.walk.visit(image_id, scorer) for image_id in ids]


def _confirm(walk: Walk, visit: Visit[Scored]) -> None:
    """Read again what the worker skipped."""
    own = walk.visit(visit.id, lambda sample, pairs: None)
    items = {each.item for each in own.skipped}
    for each in visit.skipped:
        if each.item not in items:
            raise cluster.unreadable_there(each.item, each.reason)
