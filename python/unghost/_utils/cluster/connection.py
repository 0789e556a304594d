"""Joining a Ray cluster, or starting one that talks to nothing beyond this machine."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from unghost._utils.errors import UnghostError

RayLike = bool | str
CONNECT_SECONDS = 10


def parse_address(address: str) -> tuple[str, int]:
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
        socket.create_connection(parse_address(address), CONNECT_SECONDS).close()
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
        if address == "local" or parse_address(address)[0] in ("localhost", "127.0.0.1", "::1"):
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
    (host, port), (current_host, current_port) = parse_address(target), parse_address(current)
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
