"""An evaluation's images, loaded and scored by Ray's workers."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

from unghost._utils import cluster
from unghost._utils.loops import batched
from unghost.attribution.explainer import Explainer
from unghost.attribution.portable import Portable, portable
from unghost.evaluation._protocols import Visit, Walk
from unghost.evaluation._scorer import AnyPlan, Arm, Scored, Scorer
from unghost.models.vit.encoder import DualEncoder

_LARGEST_SHARD = 16
_FEWEST_SHARDS = 64  # so that a small evaluation spreads too, and little is scored past a limit


def spread_visits(
    explainer: Explainer,
    walk: Walk,
    arms: Sequence[Arm],
    faithfulness_steps: int,
    ray: bool | str,
    workers: int | None,
) -> Generator[Visit[Scored]]:
    """Each image of `walk.order()` in turn, as this process would have scored it."""
    plans = {plan: plan.on(None) for plan in {arm.plan for arm in arms}}
    sent = [(a.name, plans[a.plan], a.scale, a.encoder is not explainer._encoder) for a in arms]
    job = _Job(portable(explainer), walk, sent, faithfulness_steps)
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
    model: Portable
    walk: Walk
    arms: Sequence[tuple[str, AnyPlan, str, bool]]  # name, plan, scale, has random weights
    faithfulness_steps: int

    def start(self) -> Callable[[list[str]], list[Visit[Scored]]]:
        trained = noise = self.model.load()
        if any(is_random for *_, is_random in self.arms):
            assert isinstance(trained, DualEncoder)
            noise = trained.with_random_vision(self.walk.seed)
        # Bound once each, since the scorer shares maps between arms with the same plan.
        plans = {plan: plan.on(trained) for plan in {plan for _, plan, *_ in self.arms}}
        arms = [
            Arm(name, plans[plan], scale, noise if is_random else trained)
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
