"""What every model offers, and what tells one from another."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
import xxhash
from huggingface_hub import errors, try_to_load_from_cache
from torch import Tensor

from unghost._utils.errors import UnghostError


class Model(ABC):
    """What caches, runs and Ray's workers need of any model."""

    name: str
    # Loads it again, and takes `device`. `None` for a model that the user loaded.
    reload: "partial[Any] | None" = None

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes with whatever decides the model's results."""


M = TypeVar("M", bound=Model)


@dataclass(frozen=True)
class Portable(Generic[M]):
    """How a worker on another machine gets a model."""

    load: Callable[[], M]
    device: str | None  # "cpu" or "cuda", or `None` for the best that the worker has


def portable(model: M) -> Portable[M]:
    """A model with a name is loaded again by that name. The user's own is sent as it is."""
    if model.reload is None:
        if str(model.device) not in ("cpu", "cuda:0"):
            raise UnghostError(
                f"A model on {model.device} cannot be sent to Ray's workers: move it to the CPU "
                "or cuda:0, or give it by name."
            )
        return Portable(lambda: model, model.device.type)
    device = None if model.reload.keywords["device"] is None else model.device.type
    load = partial(model.reload, device=device)
    return Portable(partial(_the_same, load, model.fingerprint()), device)


def _the_same(load: Callable[[], M], fingerprint: str) -> M:
    model = load()
    if model.fingerprint() != fingerprint:
        raise UnghostError(
            f"A worker's {model.name} has other weights than this process's: give every node "
            "the same files and the same versions of the libraries."
        )
    return model


def hash_of(weights: Iterable[Tensor], description: str) -> str:
    """`description` is whatever else decides the model's results."""
    digest = xxhash.xxh3_128(description.encode())
    for weight in weights:
        digest.update(f"{weight.dtype}{tuple(weight.shape)}".encode())
        digest.update(weight.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def hub_revision(name: str) -> str | None:
    """The commit that a hub name was last downloaded at. A folder has none."""
    if Path(name).is_dir():
        return None
    for file in ("config.json", "open_clip_config.json", "model_index.json"):
        try:
            if isinstance(path := try_to_load_from_cache(name.removeprefix("hf-hub:"), file), str):
                return Path(path).parent.name
        except errors.HFValidationError:
            break
    return None


def weights_version(name: str, folder: Path) -> str:
    """Changes with the weights, without reading them. The hub names a folder after its commit."""
    if not Path(name).is_dir():
        return f"{name}@{folder.name}"
    kinds = (".safetensors", ".bin", ".jinja")
    files = sorted(p for p in folder.iterdir() if p.suffix in kinds and p.is_file())
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return f"{folder.resolve()} {stamps}"
