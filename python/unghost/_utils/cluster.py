"""Tasks spread over Ray actors that each load a model once. Nothing else imports ray."""

import logging
import os
import socket
import sys
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pickle import PicklingError
from typing import Any, NamedTuple, TypeVar
from unittest.mock import patch

from unghost._utils.errors import UnghostError, UnghostWarning, import_extra

RayLike = bool | str
Task = TypeVar("Task")
Result = TypeVar("Result")

_ATTEMPTS = 3
_PATIENCE_SECONDS = 120.0
_CONNECT_SECONDS = 10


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
        _parse_address(ray)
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
    with Pool(start, ray=ray, workers=workers, device=device) as pool:
        yield from pool.map(tasks, ordered=ordered)


def unreadable_there(item: str, reason: str) -> UnghostError:
    """A file that only a worker failed to read is the cluster's fault, not the dataset's."""
    return UnghostError(
        f"A worker cannot read {item!r}, though this process can ({reason.rstrip('.')}): give "
        "every node the dataset at the same path."
    )


@dataclass
class _Call:
    index: int
    task: Any
    losses: int = 0


class Pool:
    """Actors that start with the first task, and serve one `map` after another until closed.

    Ray restarts a dead actor wherever there is room, and its task goes to the next idle one.
    `max_task_retries` would tie the task to its actor, for which a lost node may leave no room.
    Plain Ray tasks move between GPUs, while the model that their process keeps cannot.
    """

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
        self._idle: list[Any] = []
        self._starting: dict[Any, Any] = {}  # future -> actor
        self._running: dict[Any, tuple[Any, _Call]] = {}
        self._warned: set[str] = set()
        self._size = 0

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def map(self, tasks: Iterable[Any], *, ordered: bool = True) -> Generator[Any, None, None]:
        """Takes tasks as actors fall idle. If this is left unfinished, the pool can only close."""
        calls = (_Call(index, task) for index, task in enumerate(tasks))
        waiting, done, delivered = deque[_Call](), dict[int, Any](), 0
        while True:
            # Results that wait for a slow one must not pile up.
            if not waiting and len(done) <= 2 * self._size:
                waiting.extend(islice(calls, 1))
            if not waiting and not self._running:
                return
            if not self._size:
                self._open()
            if waiting and self._idle:
                actor, call = self._idle.pop(), waiting.popleft()
                self._running[actor.apply.remote(call.task)] = actor, call
                continue
            self._collect(done, waiting)
            while (index := delivered if ordered else next(iter(done), None)) in done:
                yield done.pop(index)
                delivered += 1

    def _open(self) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self._cleanup.enter_context(connected(self._target))
        try:
            start = ray.put(self._start)  # one copy for all the actors, since it may hold a model
        except (TypeError, PicklingError) as error:
            raise UnghostError(
                "The model or its settings cannot be pickled for Ray's workers: give the model by "
                "name or folder."
            ) from error
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        for node, cpus, gpus in placements(nodes, self._workers, self._device):
            near: Any = NodeAffinitySchedulingStrategy(node, soft=True)
            remote = ray.remote(
                num_cpus=cpus, num_gpus=gpus, scheduling_strategy=near, max_restarts=-1
            )
            actor: Any = remote(_Actor).remote(start, max(cpus, 1), os.getcwd())
            self._cleanup.callback(_kill, actor)
            self._await_start(actor)
            self._size += 1

    def _await_start(self, actor: Any) -> None:
        self._starting[actor.ping.options(max_task_retries=-1).remote()] = actor

    def _collect(self, done: dict[int, Any], waiting: deque[_Call]) -> None:
        """Wait until one actor is idle or lost. A task may take any time; finding room may not."""
        import ray
        from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError

        patience = None if self._running else _PATIENCE_SECONDS
        if not (ready := ray.wait([*self._starting, *self._running], timeout=patience)[0]):
            raise UnghostError(
                f"The Ray cluster had no room for a worker in {patience:g} s, or is too busy to "
                "start one: see what holds it with `ray status`, and try again."
            )
        (future,) = ready
        actor, call = self._running.pop(future, None) or (self._starting.pop(future), None)
        try:
            reply = ray.get(future)
        except (RayActorError, ObjectLostError, OutOfMemoryError) as error:
            if call is None:
                cause = str(error).strip().splitlines()[-1][:200]
                raise UnghostError(
                    f"A Ray worker cannot start ({cause}): check that every node has unghost."
                ) from error
            call.losses += 1
            if call.losses >= _ATTEMPTS:
                raise UnghostError(
                    f"{_ATTEMPTS} Ray workers died on the same task or while loading the model, "
                    "most likely for lack of memory: use smaller batches or fewer --workers, or "
                    "run without --ray."
                ) from error
            waiting.appendleft(call)
            # Idle actors may have gone with the same node, so all must answer before they work.
            for each in (actor, *self._idle):
                self._await_start(each)
            self._idle.clear()
        else:
            self._idle.append(actor)
            if call is not None:
                done[call.index] = reply.unwrap(self._warned)


def _kill(actor: Any) -> None:
    import ray

    # After the caller's own ray.shutdown(), ray.kill would start a new cluster.
    if ray.is_initialized():
        ray.kill(actor)


class Placement(NamedTuple):
    node: str
    cpus: int
    gpus: int


def placements(
    nodes: Mapping[str, Mapping[str, float]], workers: int | None, device: str | None
) -> list[Placement]:
    """One for each GPU, or else each node. The actors on a node share its CPUs equally."""
    cpus, gpus = ({n: int(has.get(kind, 0)) for n, has in nodes.items()} for kind in ("CPU", "GPU"))
    on_gpu = any(gpus.values()) if device is None else device.startswith("cuda")
    room, unit = (gpus, "GPU") if on_gpu else (cpus, "CPU")
    if not any(room.values()):
        raise UnghostError(
            f"The Ray cluster has no {unit}: add a node with one, or change --device."
        )
    if workers is not None and workers > sum(room.values()):
        raise UnghostError(
            f"The Ray cluster cannot hold {workers} workers, as each needs a {unit} and it has "
            f"{sum(room.values())}: lower --workers, or add nodes."
        )
    # Every node's first actor comes before any node's second, and larger nodes come first.
    largest_first = sorted(room, key=lambda node: -room[node])
    hosts = [n for turn in range(max(room.values())) for n in largest_first if turn < room[n]]
    hosts = hosts[: workers or (len(hosts) if on_gpu else len(set(hosts)))]
    return [Placement(node, cpus[node] // hosts.count(node), int(on_gpu)) for node in hosts]


@dataclass
class _Reply:
    """Errors travel as text, because Ray would wrap an exception in its traceback."""

    value: Any = None
    error: str | None = None
    load_warnings: list[str] = field(default_factory=list)
    task_warnings: list[str] = field(default_factory=list)

    def unwrap(self, warned: set[str]) -> Any:
        """Every actor loads the same model, so `warned` keeps those warnings from repeating."""
        for message in [m for m in self.load_warnings if m not in warned] + self.task_warnings:
            warnings.warn(message, UnghostWarning, stacklevel=2)
        warned.update(self.load_warnings)
        if self.error is not None:
            raise UnghostError(self.error)
        return self.value


class _Actor:
    def __init__(self, start: Callable[[], Any], threads: int, folder: str) -> None:
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
        if torch := sys.modules.get("torch"):  # unpickling `start` may have imported it already
            torch.set_num_threads(threads)
        if os.path.isdir(folder):  # so that relative paths mean what they do to the driver
            os.chdir(folder)
        self._start = start
        self._work: Any = None

    def ping(self) -> None:
        """Returns once Ray has found room for this actor."""

    def apply(self, task: Any) -> _Reply:
        reply = _Reply()
        try:
            if self._work is None:
                with _warnings_into(reply.load_warnings):
                    self._work = self._start()
            with _warnings_into(reply.task_warnings):
                reply.value = self._work(task)
        except UnghostError as error:
            reply.error = str(error)
        return reply


@contextmanager
def _warnings_into(messages: list[str]) -> Iterator[None]:
    """Collects ours. Other libraries' stay in Ray's logs."""
    with warnings.catch_warnings(action="always", category=UnghostWarning):
        show = warnings.showwarning

        def divert(message: Warning | str, *details: Any, **more: Any) -> None:
            if isinstance(message, UnghostWarning):
                messages.append(str(message))
            else:
                show(message, *details, **more)

        warnings.showwarning = divert
        yield


def _parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise UnghostError(f"{address!r} is not a Ray address: give HOST:PORT, such as head:6379.")
    return host.strip("[]"), int(port)


@contextmanager
def on_loopback() -> Iterator[None]:
    """Ray's processes started within bind to loopback, and contact nothing else."""
    from ray._private import node, ray_constants

    # Without this switch Ray replaces 127.0.0.1 with the address of its route to 8.8.8.8.
    settings = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        patch.dict(os.environ, settings),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage reports off, Ray starts this server, which asks
        # three clouds' metadata services where it runs. No option turns it off.
        patch.object(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        yield


@contextmanager
def connected(target: RayLike) -> Iterator[None]:
    """A connection that this process already has is used, and left open."""
    import ray

    if ray.is_initialized():
        _require_current(target)
        yield
        return
    address = _find(target)
    with ExitStack() as stack:
        # Ray prints news of lost workers to stdout, whatever log_to_driver says.
        stack.enter_context(patch.object(ray._private.worker, "_worker_logs_enabled", False))
        stack.callback(ray.shutdown)
        _join(address)
        yield


def _find(target: RayLike) -> str:
    """The address of a cluster that answers, or "local" for a new one."""
    from ray._private.utils import read_ray_address

    if target is True or target == "auto":
        if not (named := os.environ.get("RAY_ADDRESS")) or named == "auto":
            # `ray start` leaves this address behind, also when its cluster has crashed.
            if (running := read_ray_address()) and _refusal(running) is None:
                return str(running)
            if target == "auto":
                raise UnghostError(
                    "No Ray cluster is running here: start one, or give --ray alone."
                )
        target = named if named and named != "auto" else "local"
    address = str(target)
    if address != "local" and (reason := _refusal(address)):
        raise UnghostError(
            f"No Ray cluster answers at {address} ({reason}): check the address, and that "
            "`ray start --head` has run there."
        )
    return address


def _refusal(address: str) -> str | None:
    """Ray itself would go on trying for minutes."""
    try:
        socket.create_connection(_parse_address(address), _CONNECT_SECONDS).close()
    except OSError as error:
        return error.strerror or str(error)
    return None


def _join(address: str) -> None:
    import ray

    options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    with ExitStack() as stack:
        if address == "local":
            # Looking for TPUs would ask Google's metadata service about any that are found.
            options |= {"include_dashboard": False, "resources": {"TPU": 0}}
        if address == "local" or _parse_address(address)[0] in ("localhost", "127.0.0.1", "::1"):
            stack.enter_context(on_loopback())
        try:
            ray.init(address, **options)
        except (OSError, RuntimeError, ValueError, ImportError, ray.exceptions.RayError) as error:
            raise UnghostError(
                f"Cannot use Ray at {address} ({' '.join(str(error).split())}): run this on a node "
                "of the cluster, with the same versions of Ray and Python."
            ) from error


def _require_current(target: RayLike) -> None:
    import ray

    if not isinstance(target, str) or target in ("auto", "local") or target.startswith("ray://"):
        return
    current = ray.get_runtime_context().gcs_address
    (host, port), (current_host, current_port) = _parse_address(target), _parse_address(current)
    if port != current_port or not _addresses(host) & {*_addresses(current_host), "127.0.0.1"}:
        raise UnghostError(
            f"This process is connected to Ray at {current}, not {target}: pass ray=True, or call "
            "ray.shutdown() first."
        )


def _addresses(host: str) -> set[str]:
    try:
        return {str(found[4][0]) for found in socket.getaddrinfo(host, None)}
    except socket.gaierror:
        return {host}
