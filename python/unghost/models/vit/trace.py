"""What a forward pass leaves behind: all that an attribution method may ask of a ViT."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost.models.base import DifferentiableFeatures, Grid, memoised
from unghost.models.vit.heads import Readout
from unghost.models.vit.layers import LinearisedBlock
from unghost.models.vit.tower import VisionTower, working_dtype

REGION_LAYERS = 3
# Elements in a chunk's largest temporary. On a CPU, larger ones fall out of cache.
_CHUNK_ELEMENTS = {"cpu": 2**22}
_ACCELERATOR_CHUNK_ELEMENTS = 2**26


class Trace(DifferentiableFeatures):
    """The tokens of a batch of views. Layers count back from the end: -1 is the last block.

    Each state is [views, tokens, width]. Gradients are taken in float32, and dense features in the
    `precision` of the forward pass.
    """

    def __init__(
        self, tower: VisionTower, states: Sequence[Tensor], grid: Grid, precision: torch.dtype
    ) -> None:
        super().__init__(grid, states[-1].device)
        self.tower, self.states, self._precision = tower, states, precision
        self.region_layers = min(REGION_LAYERS, len(tower.blocks))

    def __len__(self) -> int:
        return len(self.states[-1])

    def __getitem__(self, views: slice | list[int]) -> "Trace":
        return Trace(
            self.tower, [state[views] for state in self.states], self.grid, self._precision
        )

    @memoised
    def embedding(self) -> Tensor:
        return F.normalize(self.readout().embedding, dim=-1)

    def cells(self, layers: int) -> Tensor:
        first, *rest = (self.tower.head.value_inputs(self, -i - 1) for i in range(layers))
        mean = sum(rest, first) / layers if rest else first
        return mean[:, len(self.tower.stem.prefix) :].unflatten(1, self.grid)

    def embed(self, cells: Tensor) -> Tensor:
        inputs = cells.flatten(1, 2).to(self._precision)
        embeddings = self.tower.head.through_values(self.tower.blocks[-1], inputs)
        return embeddings.to(working_dtype(embeddings))

    def tokens(self, layer: int) -> Tensor:
        """A block's output."""
        return self.states[layer].to(working_dtype(self.states[layer]))

    @memoised
    def readout(self) -> Readout:
        """The output head, as the model runs it."""
        return self.tower.head.read(self.tokens(-1))

    @memoised
    def layer_readout(self, layer: int) -> Readout:
        """The output head, fed with all of one layer's tokens."""
        if layer == -1 and self.readout().rows == self.states[-1].shape[1]:
            return self.readout()
        return self.tower.head.read_all(self.tokens(layer))

    @memoised
    def without_pooler_norm(self) -> "Trace":
        head = self.tower.head.without_pooler_norm()
        return Trace(replace(self.tower, head=head), self.states, self.grid, self._precision)

    @memoised
    def block(self, layer: int, rows: int) -> LinearisedBlock:
        return LinearisedBlock(self.tower.blocks[layer], self.tokens(layer - 1), rows)

    def attention_gradients(self, queries: Tensor, layers: int) -> Iterator[tuple[Tensor, Tensor]]:
        """(A, dS/dA) of the last `layers` blocks, last first. Rows that S never reads are cut."""
        grad, rows = self.readout().token_gradient(queries), self.readout().rows
        for layer in range(-1, -layers - 1, -1):
            block = self.block(layer, rows)
            inner = block.gradient(grad)
            yield block.attention, inner.attention
            if layer > -layers:
                grad = block.input_gradient(inner)
                rows = grad.shape[2]

    def weighted_channels(
        self, queries: Tensor, layers: int, readout: Readout | None = None
    ) -> Tensor:
        readout, tokens, maps = readout or self.readout(), self.tokens(-layers), []
        _, count, width = tokens.shape
        for chunk in self.chunks(queries):
            grad = readout.token_gradient(chunk).expand(-1, -1, readout.rows, -1)
            for layer in range(-1, -layers, -1):
                block = self.block(layer, grad.shape[2])
                grad = block.input_gradient(block.gradient(grad))
            weights = grad.sum(2) / count  # rows that were cut have zero gradient
            maps.append(weights @ tokens.mT / width)
        return self.on_grid(torch.cat(maps, 1))

    def chunks(self, queries: Tensor, rows: int | None = None) -> Sequence[Tensor]:
        """Queries in groups small enough to take through a block's `rows`, or all, together."""
        block, count = self.tower.blocks[-1], self.states[-1].shape[1]
        per_query = len(self) * (rows or count) * max(block.heads * count, len(block.mlp.up.weight))
        budget = _CHUNK_ELEMENTS.get(queries.device.type, _ACCELERATOR_CHUNK_ELEMENTS)
        return queries.split(max(1, budget // per_query), 1)

    def on_grid(self, per_token: Tensor) -> Tensor:
        """[..., tokens] to [..., rows, columns], without the class and register tokens."""
        return per_token[..., len(self.tower.stem.prefix) :].unflatten(-1, self.grid)
