"""What one forward pass leaves behind: all that an attribution method may ask of a model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost.models.vit.heads import AttentionPoolHead, Head, Readout
from unghost.models.vit.layers import LinearisedBlock
from unghost.models.vit.tower import VisionTower, working_dtype

# Elements in a chunk's largest temporary. On a CPU, larger ones fall out of cache.
_CHUNK_ELEMENTS = {"cpu": 2**22}
_ACCELERATOR_CHUNK_ELEMENTS = 2**26


class Trace:
    """One image's tokens at every layer. Layers count back from the end: -1 is the last block."""

    def __init__(self, tower: VisionTower, states: Sequence[Tensor], grid: tuple[int, int]) -> None:
        self.tower, self.grid = tower, grid
        self._states = states
        self._readouts: dict[tuple[int, bool, bool], Readout] = {}
        self._blocks: dict[tuple[int, int], LinearisedBlock] = {}
        self._value_inputs: dict[int, Tensor] = {}
        self._patch_embeddings: dict[int, Tensor] = {}

    @cached_property
    def embedding(self) -> Tensor:
        """The model's own unit image embedding."""
        return F.normalize(self.readout().embedding, dim=-1)

    def tokens(self, layer: int) -> Tensor:
        """A block's output: [tokens, width]."""
        return self._states[layer].to(working_dtype(self._states[layer]))

    def head(self, *, pooler_norm: bool = True) -> Head:
        head = self.tower.head
        skip = isinstance(head, AttentionPoolHead) and not pooler_norm
        return replace(head, norm=None) if skip else head  # type: ignore[arg-type]

    def readout(
        self, layer: int = -1, *, from_mean: bool = False, pooler_norm: bool = True
    ) -> Readout:
        """The output head, fed with one layer's tokens.

        `from_mean` gives a class-token head the token mean; `pooler_norm=False` skips the
        LayerNorm before an attention pooler. Each means nothing to the other kind of head.
        """
        head = self.head(pooler_norm=pooler_norm)
        pooled = isinstance(head, AttentionPoolHead)
        key = (layer, from_mean and not pooled, pooler_norm or not pooled)
        if key not in self._readouts:
            if isinstance(head, AttentionPoolHead):
                self._readouts[key] = head.read(self.tokens(layer))
            else:
                self._readouts[key] = head.read(self.tokens(layer), from_mean=from_mean)
        return self._readouts[key]

    def value_inputs(self, layers: int) -> Tensor:
        """The tokens as the last attention reads them, averaged over the last `layers` layers.

        The last attention is the pooler if there is one, and otherwise the last block's.
        """
        if layers not in self._value_inputs:
            head = self.tower.head
            if isinstance(head, AttentionPoolHead):
                normed = [head.normalise(self.tokens(-i - 1)) for i in range(layers)]
            else:
                normed = [self.tower.blocks[-1].norm(self.tokens(-i - 2)) for i in range(layers)]
            self._value_inputs[layers] = torch.stack(normed).mean(0)
        return self._value_inputs[layers]

    def through_values(self, inputs: Tensor) -> Tensor:
        """An embedding for each row, as if it were all that the last attention had read."""
        if isinstance(self.tower.head, AttentionPoolHead):
            return self.head(pooler_norm=False).each_token(inputs)
        block = self.tower.blocks[-1]
        return self.tower.head.each_token(block.out(block.value(inputs)))

    def patch_embeddings(self, layers: int) -> Tensor:
        if layers not in self._patch_embeddings:
            self._patch_embeddings[layers] = self.through_values(self.value_inputs(layers))
        return self._patch_embeddings[layers]

    def block(self, layer: int, rows: int) -> LinearisedBlock:
        if (layer, rows) not in self._blocks:
            block, tokens = self.tower.blocks[layer], self.tokens(layer - 1)
            self._blocks[layer, rows] = LinearisedBlock(block, tokens, rows)
        return self._blocks[layer, rows]

    def attention_gradients(
        self, readout: Readout, queries: Tensor, layers: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """(A, dS/dA) of the last `layers` blocks, last first. Rows that S never reads are cut."""
        grad, rows = readout.token_gradient(queries), readout.rows
        for layer in range(-1, -layers - 1, -1):
            block = self.block(layer, rows)
            inner = block.gradient(grad)
            yield block.attention, inner.attention
            if layer > -layers:
                grad = block.input_gradient(inner)
                rows = grad.shape[1]

    def chunks(self, queries: Tensor) -> Sequence[Tensor]:
        """Queries in groups small enough to take through a block together."""
        block, count = self.tower.blocks[-1], len(self._states[-1])
        per_query = count * max(block.heads * count, len(block.mlp.up.weight))
        budget = _CHUNK_ELEMENTS.get(queries.device.type, _ACCELERATOR_CHUNK_ELEMENTS)
        return queries.split(max(1, budget // per_query))

    def on_grid(self, per_token: Tensor) -> Tensor:
        """[..., tokens] to [..., rows, columns], without the class and register tokens."""
        return per_token[..., len(self.tower.stem.prefix) :].unflatten(-1, self.grid)
