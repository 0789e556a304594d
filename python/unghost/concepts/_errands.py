"""A batch of the model's work, done here or by one of Ray's actors."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch

from unghost._utils.cluster import Pool, RayLike
from unghost._utils.errors import UnghostError
from unghost.concepts._model import Loader, ModelLike
from unghost.models.lvlm import LVLM

Results = list[tuple[bytes, object, bytes]]  # what `Work.put` stores together
# An errand carries its own pixels, so that a worker needs no shared disk.
Errand = Callable[[LVLM], Iterable[Results]]
Runner = Callable[[Iterable[Errand]], Iterable[Iterable[Results]]]


@dataclass(frozen=True)
class Spreading:
    ray: RayLike = False
    workers: int | None = None

    @contextmanager
    def runner(self, model: LVLM, given: ModelLike, loader: Loader) -> Iterator[Runner]:
        """`loader` made `model` from `given`. The same actors serve every stage."""
        if self.ray is False:
            yield lambda errands: (errand(model) for errand in errands)
            return
        device: str | None = model.device.type
        if isinstance(given, str | os.PathLike):
            device = None if loader.device is None else device
            loader = replace(loader, device=device)
        elif model.device not in (torch.device("cpu"), torch.device("cuda:0")):
            raise UnghostError(
                f"A model on {model.device} cannot be sent to Ray's workers: move it to the CPU "
                "or cuda:0, or give its name."
            )
        start = partial(_start, loader, given, model.fingerprint)
        with Pool(start, ray=self.ray, workers=self.workers, device=device) as crew:
            yield partial(crew.map, ordered=False)


def _start(loader: Loader, given: ModelLike, fingerprint: str) -> Callable[[Errand], list[Results]]:
    model = loader(given)
    if model.fingerprint != fingerprint:
        raise UnghostError(
            f"A worker's {model.name} has other weights than this process's: give every node the "
            "same files."
        )
    return lambda errand: list(errand(model))
