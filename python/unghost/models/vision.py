"""The image side of a dual encoder: what its library offers, and what is made of that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from unghost._utils.errors import UnghostError
from unghost.models.base import Capability, DenseFeatures, Footprint, Grid
from unghost.models.probing import Stamp
from unghost.models.runtime import evaluating, fast_linear_layers, plain_computation, upload

MAX_PATCHES = 64 * 64
# Well above half precision's drift, well below what a misread architecture gives.
_LARGEST_EMBEDDING_ERROR = {torch.float16: 0.03, torch.bfloat16: 0.1}
LARGEST_FULL_PRECISION_ERROR = 5e-3


@dataclass(frozen=True)
class PixelFormat:
    mean: Sequence[float]
    std: Sequence[float]
    resample: Image.Resampling = Image.Resampling.BICUBIC


@dataclass(frozen=True)
class LibraryPass:
    """The library's own way from pixels to an embedding."""

    name: str
    model: nn.Module
    embed: Callable[[Tensor], Tensor]  # of standardised [views, 3, height, width]
    form: PixelFormat
    size: tuple[int, int]  # as trained
    dtype: torch.dtype  # of its input
    device: torch.device
    stamp: Callable[[], Stamp]  # of the vision side, with its weights

    @property
    def tolerance(self) -> float:
        """How far a unit embedding may be from the library's."""
        return _LARGEST_EMBEDDING_ERROR.get(self.dtype, LARGEST_FULL_PRECISION_ERROR)

    @contextmanager
    def running(self) -> Iterator[None]:
        device = self.device
        with plain_computation(device), evaluating(self.model), fast_linear_layers(device):
            yield

    def upload(self, images: Sequence[np.ndarray]) -> Tensor:
        with plain_computation(self.device):
            return upload(images, self.device)

    def noise(self, size: tuple[int, int]) -> Tensor:
        return self.upload([np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)])

    def standardise(self, pixels: Tensor) -> Tensor:
        """From uint8 [views, height, width, 3]."""
        wide = pixels.to(torch.promote_types(self.dtype, torch.float32)).div_(255)
        mean, std = (wide.new_tensor(each) for each in (self.form.mean, self.form.std))
        return wide.sub_(mean).div_(std).to(self.dtype).permute(0, 3, 1, 2).contiguous()


class Vision(ABC):
    """A vision tower as the methods read it."""

    capabilities: ClassVar[frozenset[Capability]]

    @property
    @abstractmethod
    def family(self) -> str: ...

    @property
    @abstractmethod
    def depth(self) -> int:
        """How many layers a method may read."""

    @property
    @abstractmethod
    def trained_grid(self) -> Grid: ...

    @property
    @abstractmethod
    def cell(self) -> tuple[Fraction, Fraction]:
        """A cell's height and width in pixels."""

    @property
    @abstractmethod
    def probe_size(self) -> tuple[int, int]:
        """The least input that goes through every layer."""

    @abstractmethod
    def encoder(
        self, grid: Grid, layers: int, half: bool, paper: bool
    ) -> Callable[[Tensor], DenseFeatures]: ...

    @abstractmethod
    def embed(self, pixels: Tensor) -> Tensor:
        """Unit embeddings of uint8 views."""

    @abstractmethod
    def footprint(self, grid: Grid, layers: int, needs: Capability) -> Footprint: ...

    def grid_for(self, size: tuple[int, int] | None) -> Grid:
        if size is None:
            return self.trained_grid
        sides = zip(size, self.cell, strict=True)
        rows, columns = (max(1, round(side / cell)) for side, cell in sides)
        if rows * columns > MAX_PATCHES:
            raise UnghostError(
                f"Size {size[0]} x {size[1]} makes {rows * columns:,} patches, and the limit is "
                f"{MAX_PATCHES:,}: choose a smaller size."
            )
        return rows, columns

    def input_size(self, grid: Grid) -> tuple[int, int]:
        return round(grid[0] * self.cell[0]), round(grid[1] * self.cell[1])
