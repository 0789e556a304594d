"""What a report needs from a run or an evaluation."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

Row = dict[str, Any]
BATCH_ROWS = 65_536


class Source(ABC):
    kind: str
    report_name: str
    model: str
    subject: str
    """The name of the folder or the dataset."""
    images: int
    facts: dict[str, Any]
    """The model and the settings, nested as they are stored."""
    skipped: Sequence[tuple[str, str]]
    notes: list[str]
    method: str
    scale: str
    threshold: float
    arms: list[str]
    """A row has a map for each: "plain", "osp" or both."""
    removed: dict[str, Any]
    evaluation: dict[str, Any] | None = None

    @abstractmethod
    def batches(self) -> Iterator[pa.RecordBatch]:
        """Rows with at least image, prompt, presence, peak, area and labelled."""

    @abstractmethod
    def maps(self, rows: Sequence[Row]) -> list[list["Map | None"]]:
        """For each row, a map for each of `arms`: None if it was not kept."""

    @abstractmethod
    def photo(self, image: str) -> Image.Image:
        """Raises UnghostError if it is gone."""


class Map:
    """A grid as one byte a cell, with the peak and the area that were measured on it."""

    LONGEST_SIDE = 48

    def __init__(self, grid: np.ndarray, peak: float, area: float, scale: str) -> None:
        self.peak, self.area = peak, area
        values = np.nan_to_num(grid.astype(np.float32), posinf=0).clip(0)
        if scale == "raw" and values.any():
            values /= values.max()
        if max(values.shape) > self.LONGEST_SIDE:
            height, width = (min(side, self.LONGEST_SIDE) for side in values.shape)
            smaller = Image.fromarray(values).resize((width, height), Image.Resampling.BOX)
            values = np.asarray(smaller)
        self.height, self.width = values.shape
        # The page pads with zeros, so a dark map costs nothing.
        self.cells = (255 * values.clip(0, 1)).round().astype(np.uint8).tobytes().rstrip(b"\0")
