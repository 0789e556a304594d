"""Turns tasks into shards, in this process or in one of Ray's.

Three things overlap: threads decode the next batches, the device works on one batch, and this
thread stores the results of the one before.
"""

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice, tee
from typing import Generic, NamedTuple, TypeVar

from PIL import Image

from unghost._utils.errors import UnghostError
from unghost._utils.loops import batched
from unghost.data.sources import Item, Reader, Skipped, decode
from unghost.runs import shards
from unghost.runs.questions import Asking

T = TypeVar("T")
Input = TypeVar("Input")  # an image, as the model takes it
Result = TypeVar("Result")  # of a batch
_MOST_THREADS = 32


class Task(NamedTuple):
    number: int
    items: Sequence[Item]


class _Decoded(NamedTuple, Generic[Input]):
    item: Item
    checksum: str
    image: Input


class _Batch(NamedTuple, Generic[Result]):
    task: Task
    images: list[tuple[Item, str]]  # with their checksums
    skipped: list[Skipped]
    result: Callable[[], Result] | None


class ShardMaker(ABC, Generic[Input, Result]):
    def __init__(self, asking: Asking, batch_size: int, batches_ahead: int = 0) -> None:
        self._asking, self._batch_size, self._batches_ahead = asking, batch_size, batches_ahead

    @abstractmethod
    def _prepare(self, image: Image.Image) -> Input:
        """In any thread."""

    @abstractmethod
    def _measure(self, items: list[Item], images: list[Input]) -> Callable[[], Result]:
        """Start a batch on the device. The function waits for it."""

    @abstractmethod
    def _pack(
        self, number: int, ledger: shards.Ledger, items: list[Item], results: list[Result]
    ) -> shards.Shard:
        """`items` are those that could be read. The ledger lacks only its number of rows."""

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
                if batch.result:
                    results.append(batch.result())
                advance(len(batch.images) + len(batch.skipped))
                if len(images) + len(skipped) == len(batch.task.items):
                    entries = [self._asking.entry(*image) for image in images]
                    ledger = shards.Ledger(entries, skipped, rows=0)
                    yield self._pack(batch.task.number, ledger, [i for i, _ in images], results)
                    images, skipped, results = [], [], []

    def _decode(self, reads: Iterable[tuple[Item, Reader]]) -> Generator[_Decoded[Input] | Skipped]:
        def prepare(item: Item, read: Callable[[], bytes]) -> _Decoded[Input] | Skipped:
            try:
                data = read()
                image = decode(data, item.id)
            except UnghostError as error:
                return Skipped(item.id, str(error))
            return _Decoded(item, shards.checksum(data), self._prepare(image))

        pool = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1), "unghost-decode")
        try:
            futures = (pool.submit(prepare, item, read) for item, read in reads)
            yield from (future.result() for future in _ahead(futures, 2 * self._batch_size))
        finally:
            pool.shutdown(cancel_futures=True)

    def _start(self, task: Task, batch: list[_Decoded[Input] | Skipped]) -> _Batch[Result]:
        skipped = [each for each in batch if isinstance(each, Skipped)]
        if not (good := [each for each in batch if not isinstance(each, Skipped)]):
            return _Batch(task, [], skipped, None)
        result = self._measure([each.item for each in good], [each.image for each in good])
        return _Batch(task, [(each.item, each.checksum) for each in good], skipped, result)


def _ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """Each item, once `count` more have been started."""
    waiting: deque[T] = deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > count:
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()
