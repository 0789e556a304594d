"""Long loops: batches, and progress bars on stderr so that stdout stays clean."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice, takewhile
from typing import Any, TypeVar

from tqdm import tqdm

from unghost._utils.errors import UnghostError

T = TypeVar("T")
_SECONDS_A_LINE = 30


@contextmanager
def progress(
    description: str, total: int | None, *, show: bool = True, unit: str | None = None
) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar by a number of steps. A `unit` shows their rate."""
    counts = "{n}/{total}" + (", {rate_noinv_fmt}" if unit else "") + ", {remaining} left"
    counts = "{n}" if total is None else counts
    style: dict[str, Any] = {"bar_format": "{desc}: {bar:30} " + counts}
    if not (sys.stderr and sys.stderr.isatty()):
        style = {
            "bar_format": "{desc}: " + counts,
            "file": _Log(),
            "mininterval": _SECONDS_A_LINE,
            "position": 0,
        }
    # The rate is the mean since the start, since steps such as shards come in bursts.
    with tqdm(
        desc=description,
        total=total,
        disable=not show,
        unit=f" {unit}",
        smoothing=0,
        miniters=1,
        **style,
    ) as bar:
        yield bar.update


class _Log:
    """A log file cannot redraw a bar, so each drawing becomes a line."""

    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=sys.stderr, flush=True)


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Lazily. The last batch may be short."""
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def batched_until_error(
    items: Iterable[T], size: int, key: Callable[[T], object] = lambda item: None
) -> Iterator[list[T]]:
    """As `batched`, with one `key` in a batch. The items before an error still come out."""
    batch: list[T] = []
    try:
        for item in items:
            if batch and key(item) != key(batch[0]):
                yield batch
                batch = []
            batch.append(item)
            if len(batch) == size:
                yield batch
                batch = []
    except UnghostError:
        if batch:
            yield batch
        raise
    if batch:
        yield batch


def shared_length(first: Iterable[object], second: Iterable[object]) -> int:
    """The length of the longest common prefix."""
    return sum(takewhile(bool, (a == b for a, b in zip(first, second, strict=False))))
