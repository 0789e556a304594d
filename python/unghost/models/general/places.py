"""Where in a tensor the image's cells are. Shapes suggest it, and a test with images decides."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unghost.models.base import Grid
from unghost.models.general.tape import Slot, Tape

_MOST_EXTRA_TOKENS = 16  # class and register tokens


@dataclass(frozen=True)
class Places:
    """The layout of one view's tensor at a slot of the tape."""

    slot: int
    shape: tuple[int, ...]
    axes: tuple[int, ...]  # rows and columns, or tokens. All the others are channels
    grid: Grid
    first: int = 0  # the token of the top left cell

    @property
    def count(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    def views(self, batch: Tensor, count: int) -> Tensor:
        """[views, *shape], from a pass over `count` views, whichever axis they were along."""
        axis = next((i for i, size in enumerate(self.shape) if batch.shape[i] != size), 0)
        return batch.unflatten(axis, (count, -1)).movedim(axis, 0)

    def tokens(self, views: Tensor) -> Tensor:
        """[views, tokens, channels]."""
        moved = views.movedim([axis + 1 for axis in self.axes], [1, 2][: len(self.axes)])
        return moved.reshape(len(views), self.count, -1)

    def cells(self, views: Tensor) -> Tensor:
        """[views, rows, columns, channels]."""
        cells = self.tokens(views)[:, self.first : self.first + math.prod(self.grid)]
        return cells.unflatten(1, self.grid)

    def filled(self, cell: Tensor) -> Tensor:
        """The tensor of a view that is this cell all over."""
        sizes = [1 if axis in self.axes else size for axis, size in enumerate(self.shape)]
        return cell.reshape(sizes).expand(self.shape)


def layouts(tape: Tape, slot: int) -> Iterator[Places]:
    """All that the shape allows, the likeliest first."""
    shape, (height, width) = tuple(tape.shapes[slot]), tape.shapes[0][-2:]
    convolved = [tape.shapes[step.outputs[0]][-2:] for step in tape.steps if step.name == "conv2d"]
    strides = range(2, min(height, width) // 2 + 1)
    known = [(rows, columns) for rows, columns in convolved[::-1] if min(rows, columns) > 1]
    even = [(height // s, width // s) for s in strides if height % s == width % s == 0]
    grids = list(dict.fromkeys(known + even))
    if len(shape) < 3:
        return
    for axis in range(len(shape) - 1):
        if (sides := (shape[axis], shape[axis + 1])) in grids and math.prod(shape) > math.prod(
            sides
        ):
            yield Places(slot, shape, (axis, axis + 1), sides)
    for axis, count in enumerate(shape):
        fitting = [grid for grid in grids if 0 <= count - math.prod(grid) <= _MOST_EXTRA_TOKENS]
        if fitting and math.prod(shape) > count:
            grid = max([grid for grid in fitting if grid in known] or fitting, key=math.prod)
            yield Places(slot, shape, (axis,), grid, _first_cell(tape, math.prod(grid), count))


def _first_cell(tape: Tape, cells: int, count: int) -> int:
    """Other tokens come before the cells, unless the model is seen to join them otherwise."""
    for step in tape.steps:
        if step.name in ("cat", "concat") and step.args:
            axis = step.args[1] if len(step.args) > 1 else step.kwargs.get("dim", 0)
            shapes = [
                tape.shapes[x.number] if isinstance(x, Slot) else x.shape for x in step.args[0]
            ]
            sizes = [shape[axis] for shape in shapes]
            if sum(sizes) == count and cells in sizes:
                return sum(sizes[: sizes.index(cells)])
    return count - cells


def trial_images(size: tuple[int, int]) -> list[np.ndarray]:
    """Blotches of colour, and four copies with other blotches in one quarter each."""
    random, (height, width) = np.random.default_rng(0), size
    coarse = (Image.fromarray(random.integers(0, 256, (12, 12, 3), np.uint8)) for _ in range(2))
    base, other = (np.array(each.resize(size[::-1], Image.Resampling.BICUBIC)) for each in coarse)
    images = [base]
    for rows in (slice(height // 2), slice(height // 2, None)):
        for columns in (slice(width // 2), slice(width // 2, None)):
            images.append(base.copy())
            images[-1][rows, columns] = other[rows, columns]
    return images


def located(candidates: Sequence[Places], batch: Tensor) -> Places | None:
    """The layout in which each corner's cells answer most to that corner of `trial_images`."""
    leads = {places: _lead(places.cells(places.views(batch.float(), 5))) for places in candidates}
    return max(
        (places for places in leads if leads[places] > 0), key=leads.__getitem__, default=None
    )


def _lead(cells: Tensor) -> float:
    change = (cells[1:] - cells[:1]).norm(dim=-1)
    # Each cell has one say, so that the few of a high norm do not decide.
    shares = change / change.sum(0).clamp_min(1e-30)
    rows, columns = (side // 2 for side in shares.shape[1:])
    quarters = [
        shares[:, down, across].mean((1, 2))
        for down in (slice(rows), slice(-rows, None))
        for across in (slice(columns), slice(-columns, None))
    ]
    table = torch.stack(quarters).cpu()  # [of the cells, of the image]
    # Padding and strides shift a convolution's field, so all cells may favour one corner.
    table = table - table.mean(0)
    others = table.clone().fill_diagonal_(-torch.inf).amax(1)
    return float((table.diagonal() - others).min()) - 1e-3
