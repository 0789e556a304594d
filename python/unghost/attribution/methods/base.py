"""What an attribution method is."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from unghost.attribution.grids import min_max
from unghost.models.base import Capability
from unghost.models.vit.trace import Trace

SCALES = ("calibrated", "minmax", "raw")


@dataclass(frozen=True)
class Method:
    title: str
    # From features, queries and a number of layers to raw [views, queries, rows, columns].
    # What the features and the queries are follows from `needs`.
    compute: Callable[[Any, Any, int], Tensor]
    _: KW_ONLY
    needs: Capability = Capability.ATTENTION_GRADIENTS
    # From the model's number of blocks. `None`: the method has no layers to choose.
    default_layers: Callable[[int], int] | None = None
    revision: int = 1  # runs record it, so whatever changes the maps must raise it
    tiles: int = 1
    bears_half: bool = False  # bench/precision.py shows that its calibrated maps do
    signed: bool = False  # the opposite query has the opposite map; otherwise it is rectified
    fitted: bool = False  # it needs the head weights that `tune` fits
    contrast: float = 1  # the power that the calibrated scale raises the min-max map to
    threshold: float = 0.4
    floor: float = 0  # a map with no value above this shows nothing

    def rescale(self, raw: Tensor, scale: str, presence: Tensor | None = None) -> Tensor:
        if scale == "raw":
            return raw
        stretched = min_max(raw, self.floor)
        if scale == "minmax":
            return stretched
        assert presence is not None
        return stretched.pow_(self.contrast).mul_(presence[..., None, None])


def in_chunks(trace: Trace, queries: Tensor, per_token: Callable[[Tensor], Tensor]) -> Tensor:
    """Maps from a function of queries whose memory grows with the square of the token count."""
    return trace.on_grid(torch.cat([per_token(chunk) for chunk in trace.chunks(queries)], 1))


def last_two(blocks: int) -> int:
    return min(2, blocks)
