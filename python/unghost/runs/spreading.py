"""A run's shards, made by Ray's actors.

They send each shard back, so a lost or orphaned actor can never write to the folder.
"""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import partial

from unghost._utils import cluster
from unghost.attribution.daam import DaamPlan
from unghost.attribution.plan import Plan
from unghost.attribution.portable import Encoder, Portable
from unghost.runs.resume import Task, readable
from unghost.runs.shards import Shard
from unghost.runs.worker import Orders, Worker


def spread_shards(
    model: Portable,
    plan: Plan | DaamPlan,
    orders: Orders,
    tasks: Iterable[Task],
    advance: Callable[[int], None],
    ray: bool | str,
    workers: int | None,
) -> Generator[Shard]:
    """In the order in which they are finished."""
    sent: dict[int, Task] = {}
    start = partial(_start_actor, model.load, plan.on(None), orders)
    noted = (sent.setdefault(task.number, task) for task in tasks)
    with closing(
        cluster.spread(start, noted, ray=ray, workers=workers, device=model.device, ordered=False)
    ) as made:
        for shard in made:
            items = sent.pop(shard.number).items
            bad = {each.item: each.reason for each in shard.ledger.skipped}
            if item := next(readable(orders.root, [i for i in items if i.id in bad]), None):
                raise cluster.unreadable_there(item.id, bad[item.id])
            yield shard
            advance(len(items))


def _start_actor(load: Callable[[], Encoder], plan: Plan | DaamPlan, orders: Orders) -> Worker:
    encoder = load()
    return Worker(encoder, plan.on(encoder), orders)
