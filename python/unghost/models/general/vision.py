"""A vision tower that nobody described: its library runs it, and a tape shows its features."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost.models.base import (
    Capability,
    DifferentiableFeatures,
    Footprint,
    Grid,
    UnreadableError,
)
from unghost.models.general.head import Head, Reading
from unghost.models.general.places import trial_images
from unghost.models.general.search import find_head, widened
from unghost.models.general.tape import Tape
from unghost.models.probing import Stamp
from unghost.models.vision import LibraryPass, Vision

# How the libraries turn down a size, and how a call fails when it is run again.
_FAILURES = (AssertionError, IndexError, KeyError, RuntimeError, TypeError, ValueError)


class RecordedFeatures(DifferentiableFeatures):
    region_layers = 1

    def __init__(self, head: Head, features: Tensor, values: Tensor, embedding: Tensor) -> None:
        super().__init__(head.reading.features.grid, embedding.device)
        self._head, self._features, self._values, self._unit = head, features, values, embedding

    def __len__(self) -> int:
        return len(self._unit)

    def __getitem__(self, views: slice | list[int]) -> "RecordedFeatures":
        parts = self._features, self._values, self._unit
        return RecordedFeatures(self._head, *(part[views] for part in parts))

    def embedding(self) -> Tensor:
        return self._unit

    def cells(self, layers: int) -> Tensor:
        return self._values

    def embed(self, cells: Tensor) -> Tensor:
        return self._head.embed(cells.flatten(0, 2)).unflatten(0, (len(cells), -1))

    def weighted_channels(self, queries: Tensor, layers: int) -> Tensor:
        places, weights = self._head.reading.features, []
        for view, own in zip(self._features, queries.expand(len(self), -1, -1), strict=True):
            with torch.enable_grad():
                leaf = view.detach().requires_grad_()
                unit = F.normalize(self._head.whole(leaf), dim=-1)[0]
            for query in own:  # one by one, so that memory does not grow with them
                (gradient,) = torch.autograd.grad(unit, leaf, query, retain_graph=True)
                weights.append(places.tokens(gradient[None])[0].mean(0))
        cells = places.cells(self._features)
        each = torch.stack(weights).unflatten(0, (len(self), -1))
        return torch.einsum("vqc,vyxc->vqyx", each, cells) / cells.shape[-1]


@dataclass
class Findings:
    """What is known of one model, by input size, for as long as its layers stay the same."""

    readings: dict[tuple[int, int], Reading] = field(default_factory=dict)
    heads: dict[tuple[int, int], tuple[Stamp, Head]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {"readings": dict(self.readings), "heads": {}}  # a copy has other weights


class RecordedVision(Vision):
    capabilities = frozenset({Capability.DENSE_FEATURES, Capability.FEATURE_GRADIENTS})
    family, depth = "clip", 1  # the family matters only to the paper's methods, which it lacks

    def __init__(self, library: LibraryPass, findings: Findings) -> None:
        self._library, self._findings = library, findings

    @property
    def trained_grid(self) -> Grid:
        return self._reading(self._library.size).features.grid

    @property
    def cell(self) -> tuple[Fraction, Fraction]:
        (height, width), (rows, columns) = self._library.size, self.trained_grid
        return Fraction(height, rows), Fraction(width, columns)

    def encoder(
        self, grid: Grid, layers: int, half: bool, paper: bool
    ) -> Callable[[Tensor], RecordedFeatures]:
        head, library = self._head(grid), self._library
        features, values = head.reading.features, head.reading.values

        def encode(pixels: Tensor) -> RecordedFeatures:
            with library.running():
                tape = Tape(
                    library.embed, library.standardise(pixels), {features.slot, values.slot}
                )
            self._require_same_steps(tape, head.reading)
            last, averaged = (
                each.views(widened(tape.kept[each.slot]), len(pixels))
                for each in (features, values)
            )
            embedding = F.normalize(widened(tape.embedding), dim=-1)
            return RecordedFeatures(head, last, values.cells(averaged), embedding)

        return encode

    def embed(self, pixels: Tensor) -> Tensor:
        with self._library.running():
            embedding = self._library.embed(self._library.standardise(pixels))
        return F.normalize(widened(embedding), dim=-1)

    @property
    def probe_size(self) -> tuple[int, int]:
        return self._library.size

    def footprint(self, grid: Grid, layers: int, needs: Capability) -> Footprint:
        reading = self._grid_reading(grid)
        features = 4 * math.prod(reading.features.shape)
        # A ViT holds a dozen copies of its tokens. A convolution's early maps follow the pixels.
        forward = max(16 * features, 512 * math.prod(self.input_size(grid)))
        return Footprint(forward, 12 * features, features // reading.features.count)

    def verify(self) -> None:
        self._reading(self._library.size)

    def _grid_reading(self, grid: Grid) -> Reading:
        size, library = self.input_size(grid), self._library
        try:
            reading = self._reading(size)
            if reading.features.grid != grid:
                raise UnreadableError("its grid does not follow the size")
        except UnreadableError as error:
            raise UnghostError(
                f"{library.name} does not take {size[0]} x {size[1]} pixels ({error}): leave out "
                f"size, for its own {library.size[0]} x {library.size[1]}. More tiles give "
                "finer maps."
            ) from error
        return reading

    def _reading(self, size: tuple[int, int]) -> Reading:
        if size not in self._findings.readings:
            library = self._library
            trials = library.standardise(library.upload(trial_images(size)))
            try:
                with library.running():
                    head = find_head(library, trials)
            except (torch.OutOfMemoryError, UnghostError):
                raise
            except _FAILURES as error:
                raise UnreadableError(str(error).strip().partition("\n")[0][:200]) from error
            self._findings.readings[size] = head.reading
            self._findings.heads[size] = library.stamp(), head
        return self._findings.readings[size]

    def _head(self, grid: Grid) -> Head:
        """With the weights as they are now."""
        reading, size, library = self._grid_reading(grid), self.input_size(grid), self._library
        stamp, known = library.stamp(), self._findings.heads.get(size)
        if known and stamp.matches(known[0]):
            return known[1]
        with library.running():
            tape = Tape(library.embed, library.standardise(library.upload(trial_images(size)[:1])))
            self._require_same_steps(tape, reading)
            head = Head(tape, reading)
        self._findings.heads = {size: (stamp, head)}
        return head

    def _require_same_steps(self, tape: Tape, reading: Reading) -> None:
        if tape.names != reading.names:
            raise UnghostError(
                f"The forward pass of {self._library.name} took other steps than when it was "
                "checked: do not change the model during a job."
            )
