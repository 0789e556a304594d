"""Reads and decodes images in threads, a little ahead of the model."""

import os
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from unghost._utils.errors import UnghostError
from unghost.attribution.views import Camera, Shot
from unghost.data.datasets import Skipped
from unghost.data.sources import Item, decode, readers
from unghost.runs.shards import checksum

_MOST_THREADS = 16


class Decoded(NamedTuple):
    item: Item
    checksum: str
    shot: Shot


def feed(
    camera: Camera, root: str, items: Sequence[Item], ahead: int
) -> Generator[Decoded | Skipped]:
    """In the items' order, with at most `ahead` of them waiting."""

    def prepare(item: Item, read: Callable[[], bytes]) -> Decoded | Skipped:
        try:
            data = read()
            image = decode(data, item.id)
        except UnghostError as error:
            return Skipped(item.id, str(error))
        return Decoded(item, checksum(data), camera.shoot(image))

    waiting: deque[Future[Decoded | Skipped]] = deque()
    pool = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1), "unghost-decode")
    try:
        for item, read in zip(items, readers(root, items), strict=True):
            waiting.append(pool.submit(prepare, item, read))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
