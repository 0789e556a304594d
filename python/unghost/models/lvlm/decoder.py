"""Runs the language model on rows that each bring their own keys and values.

Caches are padded on the left and new tokens on the right, so a row's real tokens stay adjacent.
That keeps sliding windows right, whatever else is in the batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from unghost.models.lvlm.families import Family
from unghost.models.lvlm.tiles import EncodedImage


@dataclass(frozen=True, eq=False)
class KVCache:
    """The keys and values of what one row has read."""

    states: tuple[Tensor, ...] = ()  # keys, then values, of each layer: [tokens, heads, size]
    position: int = 0  # of the next token; less than the length after one of Qwen's images

    def __len__(self) -> int:
        return len(self.states[0]) if self.states else 0

    def without_last(self, count: int) -> "KVCache":
        """Forget some tokens of text."""
        kept = len(self) - count
        return KVCache(tuple(state[:kept] for state in self.states), self.position - count)


class DecoderBatch:
    """Rows that read on together. The caches that they start from are left as they are."""

    def __init__(self, family: Family, caches: Sequence[KVCache]) -> None:
        from transformers import DynamicCache

        self._family = family
        self._length = max(map(len, caches))
        self._starts = torch.tensor([self._length - len(cache) for cache in caches])
        self._positions = torch.tensor([cache.position for cache in caches])
        # Without a configuration, sliding layers keep all their keys too; the mask limits them.
        self._joined: Any = DynamicCache()

        empty = [state[:0] for state in max(caches, key=len).states]
        columns = list(zip(*(cache.states or empty for cache in caches), strict=True))
        for layer in range(len(columns) // 2):
            keys, values = (
                pad_sequence(list(column), batch_first=True, padding_side="left").transpose(1, 2)
                for column in columns[2 * layer : 2 * layer + 2]
            )
            self._joined.update(keys, values, layer)

    def read(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """The final-norm output at each new token, [rows, longest, width].

        After rows of unequal length the batch holds padding: go on from `caches` instead.
        """
        ids = self._pad(rows)
        positions = self._positions[:, None] + torch.arange(ids.shape[1])
        self._positions = self._positions + torch.tensor([len(row) for row in rows])
        return self._run(ids, self._family.embed(ids), positions)

    def see(self, images: Sequence[EncodedImage]) -> Tensor:
        """Read an image's prompt into each empty row, as `read` does."""
        features = torch.cat([image.features for image in images])
        ids = self._pad([image.ids for image in images])
        is_image = torch.zeros(ids.shape, dtype=torch.bool)
        for row, image in enumerate(images):
            is_image[row, image.slots] = True
        is_image = is_image.to(ids.device)
        # Gemma 3's image token may lie beyond its table.
        embeddings = self._family.embed(ids.masked_fill(is_image, 0))
        embeddings = embeddings.index_put((is_image,), features.to(embeddings))
        self._positions = torch.stack([image.positions.max() + 1 for image in images])
        positions = pad_sequence([image.positions.t() for image in images]).transpose(0, -1)
        return self._run(ids, embeddings, positions, **self._family.seeing(images, is_image))

    def caches(self, lengths: Sequence[int]) -> list[KVCache]:
        """Each row's cache, as views, given how many tokens it has read in all."""
        states = [s.transpose(1, 2) for x in self._joined.layers for s in (x.keys, x.values)]
        spans = zip(self._starts.tolist(), lengths, self._positions.tolist(), strict=True)
        return [
            KVCache(tuple(state[row, start : start + length] for state in states), position)
            for row, (start, length, position) in enumerate(spans)
        ]

    def keep(self, rows: list[int]) -> None:
        self._joined.batch_select_indices(torch.tensor(rows))
        self._starts, self._positions = self._starts[rows], self._positions[rows]

    def _pad(self, rows: Sequence[Sequence[int]]) -> Tensor:
        # No real token attends to a later one, so any token of text will do as padding.
        longest, filler = max(map(len, rows)), rows[0][0]
        padded = [[*row, *[filler] * (longest - len(row))] for row in rows]
        return torch.tensor(padded, device=self._family.device)

    def _run(self, ids: Tensor, embeddings: Tensor, positions: Tensor, **more: Any) -> Tensor:
        self._length += positions.shape[-1]
        mask = torch.arange(self._length) >= self._starts[:, None]
        mask, positions = mask.to(ids.device), positions.to(ids.device)
        output = self._family.decode(ids, embeddings, mask, positions, self._joined, **more)
        return output.last_hidden_state
