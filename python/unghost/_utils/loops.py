"""Long loops: batches, and progress bars on stderr so that stdout stays clean."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice, takewhile
from typing import TypeVar

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    Task,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text


@contextmanager
def progress(
    description: str, total: int, *, show: bool = True, unit: str | None = None
) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar by a number of steps. A `unit` shows their rate."""
    if not show:
        yield lambda steps: None
        return
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        yield _log_lines(console, description, total, unit)
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        *([_RateColumn(unit)] if unit else []),
        TimeRemainingColumn(),
    )
    # rich's own window of 30 s can hold a single step of ours, and then shows no time left.
    with Progress(
        *columns, console=console, redirect_stdout=False, speed_estimate_period=3600
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda steps: bar.advance(task, steps)


class _RateColumn(ProgressColumn):
    def __init__(self, unit: str) -> None:
        super().__init__()
        self._unit = unit

    def render(self, task: Task) -> Text:
        return Text(_rate(task.completed, task.elapsed or 0, self._unit))


def _rate(done: float, seconds: float, unit: str) -> str:
    rate = done / max(seconds, 1e-6)
    return f"{rate:,.{2 if rate < 10 else 0}f} {unit}/s"


def _log_lines(
    console: Console, description: str, total: int, unit: str | None
) -> Callable[[int], None]:
    """A log file cannot redraw a bar, so it gets a line for each fifth of the work, or minute."""
    done, start = 0, time.monotonic()
    printed = start

    def advance(steps: int) -> None:
        nonlocal done, printed
        before, done = done, done + steps
        now, new_fifth = time.monotonic(), 5 * done // max(total, 1) > 5 * before // max(total, 1)
        if steps and (before == 0 or new_fifth or now - printed > 60):
            printed, minutes = now, round((now - start) * (total - done) / done / 60)
            span = f"{minutes // 60} h {minutes % 60}" if minutes >= 120 else minutes
            left = f", about {span} min left" if minutes > 0 else ""
            rate = f", {_rate(done, now - start, unit)}" if unit else ""
            line = f"{description}: {done}/{total}{rate}{left}"
            console.print(line, markup=False, highlight=False, soft_wrap=True)

    return advance


T = TypeVar("T")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Lazily. The last batch may be short."""
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def shared_length(first: Iterable[object], second: Iterable[object]) -> int:
    """The length of the longest common prefix."""
    return sum(takewhile(bool, (a == b for a, b in zip(first, second, strict=False))))
