"""How a worker on another machine gets the model of an `Explainer`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from unghost._utils.errors import UnghostError
from unghost.attribution.explainer import Explainer
from unghost.models.diffusion import Diffusion
from unghost.models.vit.encoder import DualEncoder

Encoder = DualEncoder | Diffusion


@dataclass(frozen=True)
class Portable:
    load: Callable[[], Encoder]
    device: str | None  # "cpu" or "cuda", or `None` for the best that the worker has


def portable(explainer: Explainer) -> Portable:
    """A model with a name is loaded again by that name. The user's own is sent as it is."""
    encoder, load = explainer._encoder, explainer._load
    if load is None:
        if str(encoder.device) not in ("cpu", "cuda:0"):
            raise UnghostError(
                f"A model on {encoder.device} cannot be sent to Ray's workers: move it to the CPU "
                "or cuda:0, or use from_pretrained."
            )
        return Portable(lambda: encoder, encoder.device.type)
    device = None if load.keywords["device"] is None else encoder.device.type
    return Portable(partial(_the_same, partial(load, device=device), encoder.fingerprint()), device)


def _the_same(load: Callable[[], Encoder], fingerprint: str) -> Encoder:
    encoder = load()
    if encoder.fingerprint() != fingerprint:
        raise UnghostError(
            f"A worker's {encoder.name} has other weights than this process's: give every node "
            "the same files and the same versions of the libraries."
        )
    return encoder
