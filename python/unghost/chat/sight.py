"""What every method starts from, and what it gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost.chat.phrases import Mention
from unghost.models.lvlm.inspection import Inspection
from unghost.models.lvlm.model import LVLM
from unghost.models.lvlm.tiles import Box

_MOST_CELLS = 64  # along a side of a map's grid
_CACHED_TOKENS = 8192  # in one batch: each row has its own copy of the image's keys and values


@dataclass(frozen=True)
class Statement:
    """An answer, with the words in it that are to be judged."""

    question: str
    answer: str
    mentions: Sequence[Mention]


@dataclass(frozen=True, eq=False)
class Verdict:
    grounding: float
    grid: Tensor | None = None  # [rows, columns] over the whole photo, on any scale


@dataclass(frozen=True, eq=False)
class Sight:
    """One photo, encoded once."""

    model: LVLM
    inspection: Inspection

    @property
    def rows_at_once(self) -> int:
        return max(_CACHED_TOKENS // len(self.inspection.encoded.ids), 1)

    def token_map(self, values: Tensor, each: Callable[[Tensor], Tensor] = torch.clone) -> Tensor:
        """[maps, image tokens] to [maps, rows, columns]. `each` filters a tile's own grid."""
        tiles = self.inspection.encoded.tiles
        return self._merged([each(values[:, tile.tokens]) for tile in tiles])

    def patch_map(self, values: Tensor) -> Tensor:
        """[maps, patches] to the same grid."""
        return self._merged([values[:, tile.patches] for tile in self.inspection.encoded.tiles])

    def _merged(self, grids: Sequence[Tensor]) -> Tensor:
        """The mean of the tiles that show each cell. Padding is dropped."""
        tiles = self.inspection.encoded.tiles
        finest = [_cells(tile.box, *tile.patches.shape) for tile in tiles]
        rows, columns = (min(max(side), _MOST_CELLS) for side in zip(*finest, strict=True))
        y, x = ((torch.arange(n, device=grids[0].device) + 0.5) / n for n in (rows, columns))
        centres = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
        total, weights = centres.new_zeros(len(grids[0]), rows, columns), 0 * centres[..., 0]
        for tile, grid in zip(tiles, grids, strict=True):
            low, high = centres.new_tensor(tile.box).view(2, 2)
            at = 2 * (centres - low) / (high - low) - 1
            inside = at.abs().amax(-1)
            # A strip that no whole patch covers takes the nearest tile's edge.
            weight = torch.where(inside <= 1, 1, 1e-6 * inside**-16)
            sampled = F.grid_sample(grid[None], at[None].clamp(-1, 1), "bilinear", "border", False)
            total += weight * sampled[0]
            weights += weight
        return total / weights


def _cells(box: Box, rows: int, columns: int) -> tuple[int, int]:
    """How many cells of that size the whole photo has."""
    left, top, right, bottom = box
    return max(round(rows / (bottom - top)), 1), max(round(columns / (right - left)), 1)


@dataclass(frozen=True)
class Method:
    judge: Callable[[Sight, Sequence[Statement]], list[Verdict]]  # one for each mention, in order
    revision: int = 1  # runs record it: raise it when results change
