"""Turns tasks into shards, in this process or in one of Ray's.

Three things overlap: threads decode the next batches, the device works on one batch, and this
thread stores the results of the one before.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice, tee
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from unghost._utils.errors import UnghostError
from unghost._utils.loops import batched
from unghost.attribution.plan import Plan, view_encoder, working_memory
from unghost.attribution.presence import SEEN
from unghost.attribution.views import Views
from unghost.data.sources import Item, Reader, Skipped, decode
from unghost.data.truth import Truth
from unghost.models.base import ImageModel
from unghost.runs import shards
from unghost.runs.measures import Measured, Measurement
from unghost.runs.questions import Questions

T = TypeVar("T")
_MOST_THREADS = 32
_MOST_VIEWS = 512  # enough to keep a large GPU busy
_CPU_BATCH_BYTES = 2**27  # larger batches fall out of cache
_LEAST_RESULT_BYTES = 2**30


@dataclass(frozen=True)
class Orders:
    shared: int  # the plan's first so many prompts are for every image
    most_rows: int  # of any one image
    keep_maps: int | None
    batch_size: int | None
    memory: int | None  # bytes
    segment: bool = False
    parts: Sequence[str] = ()  # if any, the plan's prompts are these as a whole's, then the whole
    truth: Truth | None = None  # of the plan's prompts
    schema: pa.Schema = field(default_factory=lambda: shards.SCHEMA)


class Task(NamedTuple):
    number: int
    items: Sequence[Item]


class _Decoded(NamedTuple):
    item: Item
    checksum: str
    views: Views


class _Batch(NamedTuple):
    task: Task
    images: list[tuple[Item, str]]  # with their checksums
    skipped: list[Skipped]
    measurement: Measurement | None


class Worker:
    def __init__(self, model: ImageModel, plan: Plan, orders: Orders) -> None:
        self._plan, self._orders = plan, orders
        self._encoder = view_encoder(model, [plan], half=True)
        self._batch_size = batch_size(plan, model.device, orders)
        # A GPU is given its next batch before its last is read. A CPU has finished by then.
        self._batches_ahead = int(model.device.type == "cuda")
        self._prompts = pa.array(plan.prompts, pa.string())
        self._words = pa.array(plan.words, pa.string())
        truth = orders.truth or Truth((), plan.prompts)
        self._questions = Questions(plan.prompts, orders.shared, truth)

    def __call__(self, parcel: tuple[Task, Sequence[Reader]]) -> shards.Shard:
        """On Ray, a task comes with a reader for each of its images."""
        task, reads = parcel
        (shard,) = self.make_shards([task], reads, lambda images: None)
        return shard

    def make_shards(
        self, tasks: Iterable[Task], reads: Iterable[Reader], advance: Callable[[int], None]
    ) -> Generator[shards.Shard]:
        """No batch spans two tasks, so a shard is the same whichever others are made with it."""
        tasks, to_decode = tee(tasks)
        items = (item for task in to_decode for item in task.items)
        with closing(self._decode(zip(items, reads, strict=True))) as decoded:
            started = (
                self._start(task, list(islice(decoded, len(items))))
                for task in tasks
                for items in batched(task.items, self._batch_size)
            )
            images, skipped, results = [], [], []
            for batch in _ahead(started, self._batches_ahead):
                images += batch.images
                skipped += batch.skipped
                if batch.measurement:
                    results.append(batch.measurement.result())
                advance(len(batch.images) + len(batch.skipped))
                if len(images) + len(skipped) == len(batch.task.items):
                    yield self._pack(batch.task.number, images, skipped, results)
                    images, skipped, results = [], [], []

    def _decode(self, reads: Iterable[tuple[Item, Reader]]) -> Generator[_Decoded | Skipped]:
        def prepare(item: Item, read: Callable[[], bytes]) -> _Decoded | Skipped:
            try:
                data = read()
                image = decode(data, item.id)
            except UnghostError as error:
                return Skipped(item.id, str(error))
            return _Decoded(item, shards.checksum(data), self._encoder.preprocess(image))

        pool = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1), "unghost-decode")
        try:
            futures = (pool.submit(prepare, item, read) for item, read in reads)
            yield from (future.result() for future in _ahead(futures, 2 * self._batch_size))
        finally:
            pool.shutdown(cancel_futures=True)

    def _start(self, task: Task, batch: list[_Decoded | Skipped]) -> _Batch:
        skipped = [each for each in batch if isinstance(each, Skipped)]
        if not (good := [each for each in batch if isinstance(each, _Decoded)]):
            return _Batch(task, [], skipped, None)
        shared = range(self._orders.shared)
        own = [self._questions.own_rows(each.item) for each in good]
        rows = [[*shared, *rows] for rows in own] if any(own) else shared
        activations = self._encoder.encode([each.views for each in good])
        orders = self._orders
        maps = self._plan.apply(activations, rows, orders.memory)
        counts = [len(shared) + len(rows) for rows in own]
        measurement = Measurement(
            maps, counts, orders.keep_maps, orders.segment, bool(orders.parts)
        )
        return _Batch(task, [(each.item, each.checksum) for each in good], skipped, measurement)

    def _pack(
        self,
        number: int,
        images: list[tuple[Item, str]],
        skipped: list[Skipped],
        results: list[Measured],
    ) -> shards.Shard:
        asked = self._questions.asked
        entries = [
            shards.ImageEntry(i.id, i.file, i.span, checksum, asked(i)) for i, checksum in images
        ]
        ledger = shards.Ledger(entries, skipped, sum(len(each.kept) for each in results))
        columns = self._columns(number, [item for item, _ in images], results) if results else {}
        maps = [each.maps for each in results]
        label_maps = [each.label_maps for each in results if each.label_maps is not None]
        return shards.pack(number, ledger, columns, maps, label_maps, self._orders.schema)

    def _columns(
        self, number: int, items: list[Item], results: list[Measured]
    ) -> dict[str, pa.Array]:
        rows = list(map(self._questions.rows, items))
        owner = np.repeat(np.arange(len(items)), list(map(len, rows)))
        kept = np.concatenate([each.kept for each in results])
        columns = {
            "image": pa.array([item.id for item in items], pa.string()).take(owner),
            "prompt": self._prompts.take(np.concatenate(rows)),
            "labelled": self._questions.labelled(items),
            **shards.places(number, kept),
        }
        for name in (*shards.MEASURES, "map_scale", "rival"):
            if name in results[0].columns:
                values = np.concatenate([each.columns[name] for each in results])
                columns[name] = pa.array(values, mask=np.isnan(values))
            else:
                columns[name] = pa.nulls(len(owner), pa.float32())
        rival = columns["rival"].cast(pa.int32())
        return columns | {
            "seen": pc.greater_equal(columns["presence"], SEEN),
            "rival": self._words.take(pc.if_else(pc.less(rival, 0), None, rival)),
        }


def batch_size(plan: Plan, device: torch.device, orders: Orders) -> int:
    """The user's, or the largest power of two whose forward pass suits the device's memory."""
    memory, views = working_memory(device), len(plan.layout.boxes)
    # Raw, scaled and half-precision maps of the whole batch are held at once, and any leads.
    results = orders.most_rows * math.prod(plan.layout.merged) * (24 if orders.segment else 16)
    most = max(1, max(memory, _LEAST_RESULT_BYTES) // results)
    if orders.batch_size:
        return min(orders.batch_size, most)
    room = _CPU_BATCH_BYTES if device.type == "cpu" else memory
    fitting = min(room // plan.footprint.forward, _MOST_VIEWS) // views
    return 2 ** int(math.log2(max(1, min(fitting, most))))


def _ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """Each item, once `count` more have been started."""
    waiting: deque[T] = deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > count:
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()
