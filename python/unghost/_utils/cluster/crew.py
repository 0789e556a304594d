"""Ray's ActorPool, fed lazily, with lost actors replaced.

Ray's own restarts tie a task to its actor, so the task would wait for ever when a lost node
leaves no room for that actor. Here the task goes back to the pool, and a replacement joins
the pool only once it has loaded its model.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pickle import PicklingError
from typing import Any

from unghost._utils.cluster.actor import Worker
from unghost._utils.cluster.connection import RayLike, connected
from unghost._utils.cluster.seats import Seat, plan_seats
from unghost._utils.errors import UnghostError

ATTEMPTS = 3
PATIENCE_SECONDS = 120.0
POLL_SECONDS = 0.2


@dataclass
class _Member:
    seat: Seat
    placed: Any  # ready once Ray has found room for the actor
    failed_starts: int


@dataclass
class _Job:
    index: int
    task: Any
    losses: int = 0
    actor: Any = None
    future: Any = None


class Pool:
    """Actors that start with the first task, and serve one `map` after another until closed."""

    def __init__(
        self,
        start: Callable[[], Callable[[Any], Any]],
        *,
        ray: RayLike,
        workers: int | None = None,
        device: str | None = None,
    ) -> None:
        self._start, self._target, self._workers, self._device = start, ray, workers, device
        self._cleanup = ExitStack()
        self._pool: Any = None
        self._members: dict[Any, _Member] = {}
        self._loading: dict[Any, Any] = {}  # future -> actor
        self._running: dict[int, _Job] = {}
        self._warned: set[str] = set()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def map(self, tasks: Iterable[Any], *, ordered: bool = True) -> Generator[Any, None, None]:
        """If this is left unfinished, the crew can only be closed."""
        jobs = (_Job(index, task) for index, task in enumerate(tasks))
        if (first := next(jobs, None)) is None:
            return
        if self._pool is None:
            self._open()
        waiting, done, delivered = deque([first]), dict[int, Any](), 0
        while True:
            while (index := delivered if ordered else next(iter(done), None)) in done:
                yield done.pop(index)
                delivered += 1
            self._admit()
            # Results that wait for a slow one must not pile up.
            while self._pool.has_free() and (waiting or len(done) < 2 * len(self._members)):
                if (job := waiting.popleft() if waiting else next(jobs, None)) is None:
                    break
                self._pool.submit(self._send, job)
            if self._pool.has_next():
                self._collect(done, waiting)
                continue
            if not waiting:
                if (job := next(jobs, None)) is None:
                    return
                waiting.append(job)
            if not self._pool.has_free():
                self._wait_for_an_actor()

    def _open(self) -> None:
        import ray

        self._cleanup.enter_context(connected(self._target))
        self._cleanup.callback(self._dismiss)
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        self._pool = ray.util.ActorPool([])
        self._shared_start = _share(self._start)
        for seat in plan_seats(nodes, self._workers, self._device):
            self._hire(seat, 0)

    def _dismiss(self) -> None:
        import ray

        # After the caller's own ray.shutdown(), ray.kill would start a new cluster.
        while self._members and ray.is_initialized():
            ray.kill(self._members.popitem()[0])

    def _hire(self, seat: Seat, failed_starts: int) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        near: Any = NodeAffinitySchedulingStrategy(seat.node, soft=True)
        remote = ray.remote(num_cpus=seat.cpus, num_gpus=seat.gpus, scheduling_strategy=near)
        actor: Any = remote(Worker).remote(self._shared_start, seat.cpus, os.getcwd())
        self._members[actor] = _Member(seat, actor.__ray_ready__.remote(), failed_starts)
        self._loading[actor.load.remote()] = actor

    def _send(self, actor: Any, job: _Job) -> Any:
        job.actor, job.future = actor, actor.apply.remote(job.index, job.task)
        self._running[job.index] = job
        return job.future

    def _admit(self) -> None:
        """Actors that have loaded join the pool, and dead ones are replaced."""
        import ray

        for future in _finished(self._loading):
            actor = self._loading.pop(future)
            try:
                reply = ray.get(future)
            except ray.exceptions.RayActorError as error:
                ray.kill(actor)
                member = self._members.pop(actor)
                if member.failed_starts + 1 >= ATTEMPTS:
                    raise UnghostError(
                        f"A Ray worker died {ATTEMPTS} times while starting ({_last_line(error)}): "
                        "check that every node has unghost, and the memory for the model."
                    ) from error
                self._hire(member.seat, member.failed_starts + 1)
                continue
            # Every actor loads the same model, and warns of the same things.
            reply.warned = [message for message in reply.warned if message not in self._warned]
            self._warned.update(reply.warned)
            reply.unwrap()
            self._members[actor].failed_starts = 0
            self._pool.push(actor)

    def _wait_for_an_actor(self) -> None:
        """Loading may take any time, but waiting for room may not."""
        import ray

        deadline = time.monotonic() + PATIENCE_SECONDS
        while not ray.wait(list(self._loading), timeout=POLL_SECONDS)[0]:
            placed = _finished(member.placed for member in self._members.values())
            if not placed and time.monotonic() > deadline:
                raise UnghostError(
                    f"The Ray cluster had no room for a worker in {PATIENCE_SECONDS:g} s, or is "
                    "too busy to start one: see what holds it with `ray status`, and try again."
                )

    def _collect(self, done: dict[int, Any], waiting: deque[_Job]) -> None:
        import ray

        futures = [job.future for job in self._running.values()]
        ray.wait([*futures, *self._loading])
        if not _finished(futures):
            return
        try:
            index, reply = self._pool.get_next_unordered()
        except _losses():
            self._recover(waiting)
        else:
            del self._running[index]
            done[index] = reply.unwrap()

    def _recover(self, waiting: deque[_Job]) -> None:
        """The pool does not say which task it lost, so it is rebuilt from those still running."""
        import ray

        for job in list(self._running.values()):
            try:
                ray.get(job.future, timeout=0)
            except ray.exceptions.GetTimeoutError:
                continue
            except _losses() as error:
                job.losses += 1
                if job.losses >= ATTEMPTS:
                    raise UnghostError(
                        f"The same task killed {ATTEMPTS} Ray workers, most likely for lack of "
                        "memory: use smaller batches or fewer --workers, or run without --ray."
                    ) from error
                waiting.append(self._running.pop(job.index))
        self._pool = ray.util.ActorPool([])
        for job in self._running.values():
            self._pool.push(job.actor)
            self._pool.submit(lambda _, future: future, job.future)
        # Idle actors may have gone with the same node, so all must answer before they get work.
        busy = {*self._loading.values(), *(job.actor for job in self._running.values())}
        for actor in self._members.keys() - busy:
            self._loading[actor.load.remote()] = actor


def _share(start: Callable[[], Any]) -> Any:
    """One copy for all the actors, since it may hold a model."""
    import ray

    try:
        return ray.put(start)
    except (TypeError, PicklingError) as error:
        raise UnghostError(
            "The model or its settings cannot be pickled for Ray's workers: give the model by "
            "name or folder."
        ) from error


def _finished(futures: Iterable[Any]) -> list[Any]:
    import ray

    listed = list(futures)
    return ray.wait(listed, num_returns=len(listed), timeout=0)[0] if listed else []


def _losses() -> tuple[type[Exception], ...]:
    from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError

    return RayActorError, ObjectLostError, OutOfMemoryError


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1][:200]
