"""What an attribution method is."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from unghost.attribution.scales import min_max
from unghost.models.vit.tower import VisionTower
from unghost.models.vit.trace import Trace


@dataclass(frozen=True)
class Recipe:
    """The choices a method is given."""

    layers: int  # how far back from the last block it reads
    paper: bool = False  # follow the OSP authors' code where it departs from their text
    empty_query: Tensor | None = None  # the embedding of the template with nothing in it


@dataclass(frozen=True)
class Scaling:
    """How a method's raw values are read."""

    title: str
    _: KW_ONLY
    contrast: float = 1  # the power that the calibrated scale raises the min-max map to
    threshold: float = 0.4
    floor: float = 0  # a map with no value above this shows nothing

    def rescale(self, raw: Tensor, scale: str, presence: Tensor | None) -> Tensor:
        if scale == "raw":
            return raw
        stretched = min_max(raw, self.floor)
        if scale == "minmax":
            return stretched
        assert presence is not None
        return stretched**self.contrast * presence[:, None, None]


@dataclass(frozen=True)
class Method(Scaling):
    """A method for dual encoders."""

    compute: Callable[[Trace, Tensor, Recipe], Tensor]
    # From the tower and `Recipe.paper`. `None`: the method has no layers to choose.
    default_layers: Callable[[VisionTower, bool], int] | None = None
    linear: bool = False  # in the query; otherwise it is rectified
    tiles: int = 1


def in_chunks(trace: Trace, queries: Tensor, per_token: Callable[[Tensor], Tensor]) -> Tensor:
    """Maps from a function of queries whose memory grows with the square of the token count."""
    return trace.on_grid(torch.cat([per_token(chunk) for chunk in trace.chunks(queries)]))
