"""CHILI as docs/chili.md defines it, on the library's own modules in float64.

A head's output for a token is what the library's attention gives when that one probability is
kept, less what it gives when none is.
"""

from functools import cache
from itertools import product
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage

from support.slow_methods import Slow, attention_of, library_text_embeddings
from support.tiny_models import photo, pixels
from unghost.attribution.head_weights import HeadWeights
from unghost.attribution.presets import Preset
from unghost.attribution.settings import Settings
from unghost.models.vit.shares import layers_and_heads


class SlowChili(Slow):
    def __init__(self, model, pixels, grid, heads=4):
        super().__init__(model, pixels, grid)
        self.heads, last = heads, self.outputs[-1]
        self.length = self.embedding.norm()
        if self.pooled:
            layers, self.read = [self._pooler(self.norm(last))], self.projection
        else:
            layers = list(map(self._block, self.blocks, self.inputs, self.outputs))
            self.spread = (last[0, 0].var(correction=0) + self.norm.eps).sqrt()
            self.read = self._after_blocks
        # [layers, heads, tokens, embedding] and [layers, embedding]
        self.of_tokens, self.of_mlps = (
            ((self.read(written) - self.read(written * 0)) / self.length).detach()
            for written in map(torch.stack, zip(*layers, strict=True))
        )

    def _block(self, block, given, output):
        norm, attend = attention_of(block)
        with _only(None, self.heads):
            mlp = (output - given - attend(norm(given)))[0, 0]
        return self._each(lambda: attend(norm(given))[0, 0], given.shape[1]), mlp

    def _pooler(self, tokens):
        pooler, seen = self.pooler, []
        mlp_norm = pooler.layernorm if hasattr(pooler, "layernorm") else pooler.norm
        mlp_norm.register_forward_pre_hook(lambda _, given: seen.append(given[0].flatten()))

        def pooled():
            self.after_norm(tokens)
            return seen.pop()

        count = self.head(self.outputs[-1], False)[1].shape[-1]
        with _only(None, self.heads):
            mlp = pooler.mlp(mlp_norm(pooled()))
        return self._each(pooled, count), mlp

    def _each(self, attend, tokens):
        with _only((), self.heads):
            bias = attend()
        outputs = []
        for place in product(range(self.heads), range(tokens)):
            with _only(place, self.heads):
                outputs.append(attend() - bias)
        return torch.stack(outputs).unflatten(0, (self.heads, tokens))

    def _after_blocks(self, written):
        normed = (written - written.mean(-1, keepdim=True)) / self.spread * self.norm.weight
        copies = normed.reshape(-1, 1, normed.shape[-1]).expand(-1, self.outputs[-1].shape[1], -1)
        return self.after_norm(copies).reshape(*written.shape[:-1], -1)

    def maps(self, query):
        """A and F: [layers, heads, rows, columns]."""
        each = (self.of_tokens @ query)[..., -self.patches :].unflatten(-1, self.grid).numpy()
        return each, ndimage.median_filter(each, (1, 1, 3, 3))

    def object_map(self, query, weights):
        return torch.from_numpy(np.tensordot(np.array(weights), self.maps(query)[1], 2))


def _only(place, heads):
    """Keep one (head, token) of the attention, or none for (), or all for None."""

    def softmax(logits, dim, **_):
        matrix = torch.softmax(logits, dim)
        if place is None:
            return matrix
        kept = torch.zeros(heads, 1, matrix.shape[-1])
        if place:
            kept[place[0], :, place[1]] = 1
        return matrix * kept

    def attention(q, k, v, *_, **__):
        return softmax(q @ k.mT / q.shape[-1] ** 0.5, -1) @ v

    return mock.patch.multiple(F, softmax=softmax, scaled_dot_product_attention=attention)


@cache
def slow_chili(tiny, kind, size=(32, 32)):
    """Of `photo()`. `tiny` is the fixture."""
    given = pixels(tiny(kind).explainer, photo(), size)
    return SlowChili(tiny(kind).model, given, (size[0] // 8, size[1] // 8))


def embed(case, words):
    texts = [f"a photo of a {word}." for word in words]
    return library_text_embeddings(case.model, case.processor, texts)


def random_preset(explainer, seed=0):
    values = np.random.default_rng(seed).random(layers_and_heads(explainer.adapter.tower()))
    weights = HeadWeights(tuple(map(tuple, values.tolist())), 1, "fitted", explainer.identity())
    return Preset(Settings("chili", head_weights=weights))


def assert_close(actual, expected):
    expected = torch.as_tensor(expected)
    assert expected.abs().max() > 0
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-4 * expected.abs().max())
