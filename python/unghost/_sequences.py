"""What itertools lacks in Python 3.11."""

from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from typing import TypeVar

T = TypeVar("T")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Lazily. The last batch may be short."""
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def shared_length(first: Iterable[object], second: Iterable[object]) -> int:
    """The length of the longest common prefix."""
    return sum(takewhile(bool, (a == b for a, b in zip(first, second, strict=False))))
