"""Turns a task's images into a shard, in this process or in one of Ray's actors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa

from unghost._utils.loops import batched
from unghost.attribution.daam import DaamPlan
from unghost.attribution.plan import Plan, Rows
from unghost.attribution.portable import Encoder
from unghost.attribution.views import Camera
from unghost.data.datasets import Skipped
from unghost.data.labels import readable
from unghost.data.sources import Item
from unghost.runs import shards
from unghost.runs.feeding import Decoded, feed
from unghost.runs.measures import Measured, measure
from unghost.runs.resume import Task, asked


@dataclass(frozen=True)
class Orders:
    root: str
    shared: int  # the plan's first so many prompts are for every image
    keep_maps: int | None
    batch_size: int
    prompts_at_once: int


class Worker:
    def __init__(self, encoder: Encoder, plan: Plan | DaamPlan, orders: Orders) -> None:
        self._plan, self._orders = plan, orders
        self._camera = Camera(encoder, [plan.layout])
        self._row = {prompt: i for i, prompt in enumerate(plan.prompts)}
        self._prompts = pa.array(plan.prompts, pa.string())
        self._rows_named: dict[str, list[int]] = {}
        for row, prompt in enumerate(plan.prompts):
            self._rows_named.setdefault(_name(prompt), []).append(row)

    def __call__(self, task: Task, advance: Callable[[int], None] | None = None) -> shards.Shard:
        entries, skipped, results = [], [], []
        for batch in self._batches(task.items):
            good = [each for each in batch if isinstance(each, Decoded)]
            skipped += [each for each in batch if not isinstance(each, Decoded)]
            entries += [shards.Entry(i.id, i.file, i.span, sum_, asked(i)) for i, sum_, _ in good]
            results += self._measure(good)
            if advance:
                advance(len(batch))
        ledger = shards.Ledger(entries, skipped, sum(len(each.kept) for _, each in results))
        columns = self._columns(task.number, results) if results else {}
        return shards.pack(task.number, ledger, columns, [each.maps for _, each in results])

    def _batches(self, items: Sequence[Item]) -> Iterator[list[Decoded | Skipped]]:
        size = self._orders.batch_size
        with closing(feed(self._camera, self._orders.root, items, 2 * size)) as fed:
            yield from batched(fed, size)

    def _measure(self, batch: Sequence[Decoded]) -> list[tuple[Item, Measured]]:
        scenes = self._camera.encode([each.shot for each in batch]) if batch else []
        scenes.reverse()
        # Popped, so that what a method caches in a scene goes as soon as it is measured.
        return [
            (item, measure(self._plan, scenes.pop(), self._chunks(item), self._orders.keep_maps))
            for item, _, _ in batch
        ]

    def _own_rows(self, item: Item) -> list[int]:
        rows = dict.fromkeys(self._row[prompt] for prompt in item.prompts)
        return [row for row in rows if row >= self._orders.shared]

    def _chunks(self, item: Item) -> list[Rows]:
        shared, step = self._orders.shared, self._orders.prompts_at_once
        if own := self._own_rows(item):
            return list(batched([*range(shared), *own], step))
        return [slice(start, min(start + step, shared)) for start in range(0, shared, step)]

    def _columns(self, number: int, results: list[tuple[Item, Measured]]) -> dict[str, pa.Array]:
        items = [item for item, _ in results]
        shared = np.arange(self._orders.shared)
        rows = [np.append(shared, np.array(self._own_rows(item), int)) for item in items]
        owner = np.repeat(np.arange(len(items)), list(map(len, rows)))
        labelled = np.concatenate(list(map(self._labelled, items, rows)))
        unlabelled = np.array([item.labels is None for item in items])[owner]
        kept = np.concatenate([each.kept for _, each in results])
        columns = {
            "image": pa.array([item.id for item in items], pa.string()).take(owner),
            "prompt": self._prompts.take(np.concatenate(rows)),
            "labelled": pa.array(labelled, mask=unlabelled),
            "shard": pa.array(np.full(len(owner), number, np.int32)),
            "map": pa.array(kept.cumsum(dtype=np.int32) - 1, mask=~kept),
        }
        for name in (*shards.MEASURES, "map_scale"):
            if name in results[0][1].columns:
                values = np.concatenate([each.columns[name] for _, each in results])
                columns[name] = pa.array(values, mask=np.isnan(values))
            else:
                columns[name] = pa.nulls(len(owner), pa.float32())
        return columns

    def _labelled(self, item: Item, rows: np.ndarray) -> np.ndarray:
        named = (self._rows_named.get(_name(label), ()) for label in item.labels or ())
        return np.isin(rows, [row for some in named for row in some])


@lru_cache(2**16)
def _name(label: str) -> str:
    """`traffic_light` labels the prompt "Traffic light"."""
    return readable(label).casefold()
