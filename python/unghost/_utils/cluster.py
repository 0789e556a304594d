"""Tasks spread over Ray actors that each load a model once. Nothing else imports ray."""

import logging
import os
import pickle
import re
import socket
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar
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


class Pool:
    """Actors that start with the first task, and serve one `map` after another until closed.

    Each actor keeps its model in one bundle of a placement group. Ray would retry an actor's task
    only on that actor, for which a lost node may leave no room. So a task is a plain Ray task,
    which Ray runs and retries in any free bundle, and which calls the actor that it finds there.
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
        self._actors: list[Any] = []
        self._warned: set[str] = set()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def map(self, tasks: Iterable[Any], *, ordered: bool = True) -> Generator[Any, None, None]:
        """Takes at most two tasks for each actor ahead of the results."""
        futures = []
        for task in tasks:
            if not self._actors:
                self._open()
            futures.append(self._relay.remote(self._actors, self._stored, _pickled(task)))
            if len(futures) == 2 * len(self._actors):
                yield self._take(futures, ordered)
        while futures:
            yield self._take(futures, ordered)

    def _open(self) -> None:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as Within

        self._cleanup.enter_context(connected(self._target))
        # `start` may hold a model. In a list, only its reference travels with each task.
        self._stored = [ray.put(_pickled(self._start))]
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        free_gpus = int(ray.available_resources().get("GPU", 0))
        unit, size = demand(list(nodes.values()), free_gpus, self._workers, self._device)
        # A task takes its bundle's one byte: Ray would lend out a CPU while the task waits.
        self._group = ray.util.placement_group([{unit: 1, "memory": 1}] * size, "SPREAD")
        self._cleanup.callback(_remove, self._group)
        if not self._group.wait(_PATIENCE_SECONDS):
            raise _no_room()
        hosts = _hosts(self._group)
        for bundle, host in hosts.items():
            actor: Any = ray.remote(_Actor).options(
                num_cpus=int(unit == "CPU"),
                num_gpus=int(unit == "GPU"),
                max_restarts=-1,
                scheduling_strategy=Within(self._group, bundle),
            )
            share = nodes.get(host, {}).get("CPU", 0) // list(hosts.values()).count(host)
            self._actors.append(actor.remote(max(int(share), 1), os.getcwd()))
        try:
            pings = [_ping(actor) for actor in self._actors]
            ray.get(ray.wait(pings, num_returns=size, timeout=_PATIENCE_SECONDS)[0])
        except ray.exceptions.RayActorError as error:
            raise _cannot_start(error) from error
        self._relay: Any = ray.remote(_relay).options(
            num_cpus=0,
            memory=1,
            max_retries=_ATTEMPTS - 1,
            retry_exceptions=[ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError],
            scheduling_strategy=Within(self._group),
        )

    def _take(self, futures: list[Any], ordered: bool) -> Any:
        """A task may take any time, so long as the cluster has a worker left."""
        import ray

        wanted = futures[:1] if ordered else futures
        while not (ready := ray.wait(wanted, timeout=_PATIENCE_SECONDS)[0]):
            if not any(_hosts(self._group).values()):
                raise _no_room()
        futures.remove(ready[0])
        try:
            reply = pickle.loads(ray.get(ready[0]))
        except ray.exceptions.RayError as error:
            if not isinstance(getattr(error, "cause", error), ray.exceptions.RayError):
                raise  # a bug in the task, with the worker's traceback
            raise UnghostError(
                f"{_ATTEMPTS} Ray workers died on the same task or while loading the model, "
                "most likely for lack of memory: use smaller batches or fewer --workers, or "
                "run without --ray."
            ) from error
        return reply.unwrap(self._warned)


def demand(
    nodes: list[Mapping[str, float]], free_gpus: int, workers: int | None, device: str | None
) -> tuple[str, int]:
    """What each worker needs, and how many there are: one for each free GPU, or else each node."""
    on_gpu = any("GPU" in node for node in nodes) if device is None else device.startswith("cuda")
    unit = "GPU" if on_gpu else "CPU"
    room = [int(node[unit]) for node in nodes if node.get(unit, 0) >= 1]
    if not room:
        raise UnghostError(
            f"The Ray cluster has no {unit}: add a node with one, or change --device."
        )
    if workers is not None and workers > sum(room):
        raise UnghostError(
            f"The Ray cluster cannot hold {workers} workers, as each needs a {unit} and it has "
            f"{sum(room)}: lower --workers, or add nodes."
        )
    return unit, workers or ((free_gpus or sum(room)) if on_gpu else len(room))


def _relay(actors: list[Any], stored: list[Any], task: bytes) -> Any:
    """Passes bytes on, so that this process needs no torch."""
    import ray

    worker: Any = ray._private.worker.global_worker  # no public call has the attempt or the bundle
    # Whatever max_retries says, Ray retries for ever a task that it kills for lack of memory.
    if worker.core_worker.get_current_task_attempt_number() >= _ATTEMPTS:
        raise ray.exceptions.WorkerCrashedError
    (bundle,) = re.findall(r"memory_group_(\d+)_", " ".join(worker.core_worker.resource_ids()))
    actor = actors[int(bundle)]
    ray.get(_ping(actor))  # it may be restarting
    return ray.get(actor.apply.remote(stored, task))


def _ping(actor: Any) -> Any:
    return actor.__ray_ready__.options(max_task_retries=-1).remote()


def _hosts(group: Any) -> dict[int, str]:
    """Each bundle's node, or "" for one that has none."""
    import ray

    return dict(sorted(ray.util.placement_group_table(group)["bundles_to_node_id"].items()))


def _remove(group: Any) -> None:
    """Ends the actors and their tasks."""
    import ray

    # After the caller's own ray.shutdown(), this call would start a new cluster.
    if ray.is_initialized():
        ray.util.remove_placement_group(group)


def _pickled(value: object) -> bytes:
    from ray import cloudpickle

    try:
        return bytes(cloudpickle.dumps(value))
    except (TypeError, pickle.PicklingError) as error:
        raise UnghostError(
            "The model or its settings cannot be pickled for Ray's workers: give the model by "
            "name or folder."
        ) from error


def _no_room() -> UnghostError:
    return UnghostError(
        "The Ray cluster has no room for the workers: see what holds it with `ray status`, and "
        "try again, perhaps with fewer --workers."
    )


def _cannot_start(error: Exception) -> UnghostError:
    cause = str(error).strip().splitlines()[-1][:200]
    return UnghostError(f"A Ray worker cannot start ({cause}): check that every node has unghost.")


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
    """Loads with its first task, since Ray would restart a constructor that crashes for ever."""

    def __init__(self, threads: int, folder: str) -> None:
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
        if os.path.isdir(folder):  # so that relative paths mean what they do to the driver
            os.chdir(folder)
        self._work: Any = None

    def apply(self, stored: list[Any], task: bytes) -> bytes:
        reply = _Reply()
        try:
            if self._work is None:
                with _warnings_into(reply.load_warnings):
                    self._work = _load(*stored)
            with _warnings_into(reply.task_warnings):
                reply.value = self._work(pickle.loads(task))
        except UnghostError as error:
            reply.error = str(error)
        return _pickled(reply)


def _load(stored: Any) -> Any:
    import ray

    try:
        start = pickle.loads(ray.get(stored))
    except (ImportError, AttributeError, RuntimeError) as error:
        raise _cannot_start(error) from error
    return start()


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
