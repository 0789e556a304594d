"""The paper's methods as docs/methods.md defines them: plain autograd and loops.

They run the library's own forward pass in float64, and share no code with the package.
"""

import copy
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage


@contextmanager
def recorded_attention():
    """Collect every attention matrix, as a node of the graph that is really used."""
    matrices = []

    def softmax(logits, dim, **_):
        matrices.append(torch.softmax(logits, dim))
        return matrices[-1]

    def attention(q, k, v, *_, **__):
        return softmax(q @ k.mT / q.shape[-1] ** 0.5, -1) @ v

    with mock.patch.multiple(F, softmax=softmax, scaled_dot_product_attention=attention):
        yield matrices


class Slow:
    def __init__(self, model, pixels, grid):
        model = copy.deepcopy(model).double().requires_grad_()
        self.grid, self.patches = grid, grid[0] * grid[1]
        self._find_parts(model)
        self.inputs, self.outputs = [], []
        for block in self.blocks:
            block.register_forward_pre_hook(lambda _, given: self.inputs.append(given[0]))
            block.register_forward_hook(lambda _, __, output: self.outputs.append(output))
        with recorded_attention() as matrices:
            self.embedding = self.forward(pixels[None].double())[0]
        self.attention = matrices[: len(self.blocks)]

    def _find_parts(self, model):
        self.pooled = False
        if hasattr(model, "vision_model"):
            vision = model.vision_model
            self.blocks, self.norm = vision.encoder.layers, vision.post_layernorm
            self.forward = lambda x: model.get_image_features(x, interpolate_pos_encoding=True)[1]
            self.pooled = hasattr(vision, "head")
            self.pooler, self.projection = getattr(vision, "head", None), lambda x: x
            self.after_norm = (
                vision.head if self.pooled else lambda x: model.visual_projection(x[:, 0])
            )
            return
        self.forward, visual = model.encode_image, model.visual
        if hasattr(visual, "trunk"):
            self.blocks, self.norm = visual.trunk.blocks, visual.trunk.norm
            self.pooled = visual.trunk.attn_pool is not None
            self.pooler, self.projection = visual.trunk.attn_pool, visual.head
            self.after_norm = lambda x: visual.head(visual.trunk.forward_head(x))
        else:
            self.blocks, self.norm = visual.transformer.resblocks, visual.ln_post
            self.after_norm = lambda x: x[:, 0] @ visual.proj

    def head(self, tokens, paper):
        """The embedding of [1, tokens, width], and the pooler's attention if there is one."""
        with recorded_attention() as matrices:
            embedding = self.after_norm(tokens if paper and self.pooled else self.norm(tokens))[0]
        return embedding, matrices[0] if matrices else None

    def score(self, tokens, query, paper):
        embedding, pooler = self.head(tokens, paper)
        return F.cosine_similarity(embedding, query, dim=0), pooler

    def on_grid(self, values):
        return values[-self.patches :].detach().reshape(self.grid)

    def dense_inputs(self, layers):
        if self.pooled:
            normed = [self.norm(tokens) for tokens in self.outputs[-layers:]]
        else:
            normed = [attention_of(self.blocks[-1])[0](x) for x in self.inputs[-layers:]]
        return (sum(normed) / len(normed))[0, -self.patches :].detach().numpy()

    @torch.no_grad()
    def read_alone(self, tokens):
        """Embeddings. A sequence of copies of one token gives it all of the attention."""
        copies = torch.from_numpy(tokens)[:, None].repeat(1, self.outputs[-1].shape[1], 1)
        if not self.pooled:
            copies = self.norm(attention_of(self.blocks[-1])[1](copies))
        return self.after_norm(copies).numpy()

    def cam(self, query, paper, **_):
        # An image made of one token gives that token all of the attention.
        last = self.outputs[-1]
        alone = [self.head(token.expand_as(last), paper)[0] for token in last[0]]
        return self.on_grid(torch.stack(alone) @ query)

    def gradcam(self, query, paper, layers=2, **_):
        last = self.outputs[-1]
        tokens = last.mean(1, keepdim=True) if paper and not self.pooled else last
        activations = self.outputs[-layers]
        weights = _grad(self.score(tokens, query, paper)[0], activations)[0].mean(0)
        return self.on_grid((activations[0] * weights).mean(-1).relu())

    def legrad(self, query, paper, layers=2, empty=None):
        total = 0
        for tokens, attention in zip(self.outputs[-layers:], self.attention[-layers:], strict=True):
            if self.pooled:
                score, attention = self.score(tokens, query, paper)
            else:
                score, _ = self.score(tokens.mean(1, keepdim=True), query, paper)
            total += self.on_grid(_per_head(_grad(score, attention)).relu().mean((0, 1)))
        if paper and self.pooled and empty is not None:
            blank = self.legrad(empty, paper, layers)
            total[(blank - blank.min()) / (blank.max() - blank.min()) > 0.8] = 0
        return total

    def chefercam(self, query, paper, layers=None, **_):
        score, pooler = self.score(self.outputs[-1], query, paper)
        if paper:
            total = sum((_grad(score, a).relu() * a)[0].mean(0) for a in self.attention[1:])
            return self.on_grid(total.amax(0) if self.pooled else total[0])
        rollout = torch.eye(self.outputs[-1].shape[1], dtype=torch.float64)
        for a in self.attention[-(layers or len(self.blocks)) :]:
            rollout = rollout + (_grad(score, a) * a).relu()[0].mean(0) @ rollout
        if not self.pooled:
            return self.on_grid(rollout[0])
        row = _per_head(_grad(score, pooler) * pooler).relu().mean(0)[0]
        return self.on_grid(row @ rollout[-len(row) :])

    def attentioncam(self, query, paper, **_):
        score, pooler = self.score(self.outputs[-1], query, paper)
        a = pooler if self.pooled else self.attention[-1]
        g, a = _per_head(_grad(score, a)), _per_head(a)
        if not paper:
            return self.on_grid((g * a).relu().mean(0)[0])
        weights = g if self.pooled else g.mean((1, 2), keepdim=True)
        return self.on_grid((weights * a).mean(0).relu()[0])


def attention_of(block):
    """A block's norm, and what its attention adds to a normalised sequence."""
    if hasattr(block, "self_attn"):
        return block.layer_norm1, lambda x: block.self_attn(x)[0]
    if hasattr(block, "ln_1"):
        return block.ln_1, lambda x: block.ls_1(block.attention(q_x=x))
    return block.norm1, lambda x: block.ls1(block.attn(x))


def gaussian_means(values, sigma):
    """A Gaussian filter whose weights are renormalised where they overhang the edge."""
    blurred, weight = (
        ndimage.gaussian_filter(each, sigma, mode="constant", truncate=20)
        for each in (values.numpy(), np.ones(values.shape))
    )
    return torch.from_numpy(blurred / weight)


def bilinear(values, shape):
    factors = np.divide(shape, values.shape)
    zoomed = ndimage.zoom(values.numpy(), factors, order=1, mode="nearest", grid_mode=True)
    return torch.from_numpy(zoomed)


def mosaic(whole, tiles, grid, shape):
    """Each cell's mean over the whole image's map and the tiles', given by their corners."""
    stack = torch.full((1 + len(tiles), *shape), torch.nan, dtype=torch.float64)
    stack[0] = bilinear(whole, shape)
    for sheet, ((top, left), tile) in zip(stack[1:], tiles.items(), strict=True):
        sheet[top : top + grid[0], left : left + grid[1]] = bilinear(tile, grid)
    return stack.nanmean(0)


def _grad(score, tensor):
    return torch.autograd.grad(score, tensor, retain_graph=True)[0]


def _per_head(matrix):
    return matrix.reshape(-1, *matrix.shape[-2:])


def library_text_embeddings(model, processor, texts):
    """Unit float64 embeddings, made as the library's documentation says to."""
    with torch.no_grad():
        if hasattr(model, "encode_text"):
            return F.normalize(model.encode_text(processor(texts)).double(), dim=-1)
        window = model.config.text_config.max_position_embeddings
        inputs = processor(text=texts, padding="max_length", max_length=window, return_tensors="pt")
        if model.config.model_type == "siglip":
            inputs.pop("attention_mask", None)
        return F.normalize(model.get_text_features(**inputs).pooler_output.double(), dim=-1)
