"""How many actors a cluster gets, and what each may use."""

from collections.abc import Mapping
from dataclasses import dataclass

from unghost._utils.errors import UnghostError


@dataclass(frozen=True)
class Seat:
    node: str
    cpus: int
    gpus: int


def plan_seats(
    nodes: Mapping[str, Mapping[str, float]], workers: int | None, device: str | None
) -> list[Seat]:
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
    return [Seat(node, cpus[node] // hosts.count(node), int(on_gpu)) for node in hosts]
