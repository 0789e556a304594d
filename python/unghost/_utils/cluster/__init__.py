"""Tasks spread over Ray actors that each load a model once. Nothing else imports ray."""

from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from unghost._utils.cluster.connection import RayLike, parse_address
from unghost._utils.cluster.crew import Pool
from unghost._utils.errors import UnghostError, import_extra

__all__ = ["Pool", "RayLike", "check", "spread", "unreadable_there"]

Task = TypeVar("Task")
Result = TypeVar("Result")


def check(ray: RayLike, workers: int | None) -> None:
    """What can be refused before a model is loaded or a cluster is contacted."""
    if not isinstance(ray, bool | str):
        raise UnghostError(f"ray is {ray!r}: give True, False or an address such as HOST:6379.")
    if workers is not None and (type(workers) is not int or workers < 1):
        raise UnghostError(f"workers is {workers!r}: give a whole number of at least 1.")
    if ray is False:
        if workers is not None:
            raise UnghostError("workers counts Ray's actors: add --ray (ray=True), or drop it.")
        return
    if isinstance(ray, str) and ray not in ("auto", "local"):
        parse_address(ray)
    import_extra("ray", "ray")


def spread(
    start: Callable[[], Callable[[Task], Result]],
    tasks: Iterable[Task],
    *,
    ray: RayLike,
    workers: int | None = None,
    device: str | None = None,
    ordered: bool = True,
) -> Generator[Result, None, None]:
    """Each task's result, once. Every actor calls `start`, and applies what it returns to tasks.

    Close the generator to stop the actors. With `ray=False` this process does the work.
    """
    check(ray, workers)
    if ray is False:
        work = None
        for task in tasks:
            work = work or start()
            yield work(task)
        return
    with Pool(start, ray=ray, workers=workers, device=device) as crew:
        yield from crew.map(tasks, ordered=ordered)


def unreadable_there(item: str, reason: str) -> UnghostError:
    """A file that only a worker failed to read is the cluster's fault, not the dataset's."""
    return UnghostError(
        f"A worker cannot read {item!r}, though this process can ({reason.rstrip('.')}): give "
        "every node the dataset at the same path."
    )
