"""The two ways a tower turns tokens into an embedding: a class token, or attention pooling.

A head's "last attention" is the one that its embedding comes from: the pooler's, or else the last
block's. Queries are [views, queries, width], or [1, queries, width] when all views share them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost.models.vit.layers import (
    Block,
    Linear,
    MlpJacobian,
    Norm,
    PullBack,
    ResidualMlp,
    softmax_pull_back,
    split_heads,
)

if TYPE_CHECKING:
    from unghost.models.vit.trace import Trace


class Readout(Protocol):
    """A head at some views' tokens."""

    embedding: Tensor  # [views, width]
    rows: int  # the leading tokens that the embedding reads

    def token_gradient(self, queries: Tensor) -> Tensor:
        """d cosine / d token: [views, queries, rows, width], with one row when all share it."""

    def relevance(self, queries: Tensor) -> Tensor:
        """How much of each token reaches the cosine, where a rollout starts."""

    def attention_gradients(
        self, trace: "Trace", layer: int, queries: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The last attention A and d cosine / dA, for each chunk of queries.

        Both are [views, 1 or queries, heads, rows, tokens]. `layer` is the one that was read.
        """


class Step(NamedTuple):
    """An attention with one query, and the MLP after it. Each tensor starts with [views]."""

    owner: "Block | AttentionPoolHead"
    normed: Tensor  # [tokens, width]
    logits: Tensor  # [heads, tokens]
    before: Tensor  # [width]: the stream that both add to


class Stream(NamedTuple):
    """The residual stream that the embedding is read from, through `norm` and `projections`."""

    steps: list[Step]
    norm: Norm | None
    projections: tuple[Linear, ...]


class Head(ABC):
    family: ClassVar[str]

    @abstractmethod
    def read(self, tokens: Tensor) -> Readout: ...

    def read_all(self, tokens: Tensor) -> Readout:
        """As `read`, but from all tokens, as befits a layer before the last."""
        return self.read(tokens)

    @abstractmethod
    def each_token(self, tokens: Tensor) -> Tensor:
        """The embedding that each token would give if it were the only one."""

    @abstractmethod
    def value_inputs(self, trace: "Trace", layer: int) -> Tensor:
        """A layer's tokens as the last attention would read them."""

    @abstractmethod
    def through_values(self, last: Block, inputs: Tensor) -> Tensor:
        """An embedding for each input, as if it were all that the last attention had read."""

    def without_pooler_norm(self) -> "Head":
        return self

    def stream(self, trace: "Trace") -> Stream:
        """Only for a model with `Capability.HEAD_SHARES`."""
        raise NotImplementedError

    def stream_heads(self, blocks: Sequence[Block]) -> list[int]:
        """How many heads each step of `stream` has."""
        return [block.heads for block in blocks]


@dataclass(frozen=True)
class ClassTokenHead(Head):
    norm: Norm
    projections: tuple[Linear, ...]

    family = "clip"

    def read(self, tokens: Tensor) -> Readout:
        return _ClassTokenReadout(self, tokens, 1)

    def read_all(self, tokens: Tensor) -> Readout:
        return _ClassTokenReadout(self, tokens, tokens.shape[1])

    def each_token(self, tokens: Tensor) -> Tensor:
        return _project(self.projections, self.norm(tokens))

    def value_inputs(self, trace: "Trace", layer: int) -> Tensor:
        return trace.tower.blocks[-1].norm(trace.states[layer - 1])

    def through_values(self, last: Block, inputs: Tensor) -> Tensor:
        return self.each_token(last.out(last.value(inputs)))

    def stream(self, trace: "Trace") -> Stream:
        steps, blocks = [], trace.tower.blocks
        for layer, block in enumerate(blocks, -len(blocks)):
            normed = block.norm(tokens := trace.tokens(layer - 1))
            query = block.query(normed[:, 0]).unflatten(-1, (block.heads, -1))
            # Folded into the key weights, as the pooler's `probe_keys` are.
            weights = block.key.jacobian(query).unflatten(0, (block.heads, -1))
            keys = torch.einsum("vhd,hdw->vhw", query, weights) * query.shape[-1] ** -0.5
            steps.append(Step(block, normed, keys @ normed.mT, tokens[:, 0]))
        return Stream(steps, self.norm, self.projections)


class _ClassTokenReadout:
    """The head at the mean of the first `rows` tokens: the class token alone, or all."""

    def __init__(self, head: ClassTokenHead, tokens: Tensor, rows: int) -> None:
        self._head, self.rows, self._count = head, rows, tokens.shape[1]
        self._summary = tokens[:, :rows].mean(1)
        self.embedding = head.each_token(self._summary)

    def token_gradient(self, queries: Tensor) -> Tensor:
        grad = _cosine_gradient(self._head.projections, self.embedding, queries)
        return self._head.norm.linearise(self._summary)(grad)[:, :, None] / self.rows

    def relevance(self, queries: Tensor) -> Tensor:
        read = queries.new_ones(len(self.embedding), queries.shape[1], self.rows)
        return F.pad(read, (0, self._count - self.rows))

    def attention_gradients(
        self, trace: "Trace", layer: int, queries: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        block = trace.block(layer, self.rows)
        for chunk in trace.chunks(queries, self.rows):
            yield block.attention, block.gradient(self.token_gradient(chunk)).attention


@dataclass(frozen=True)
class AttentionPoolHead(Head):
    norm: Norm | None
    probe: Tensor  # [width], before the query projection
    query: Linear
    key: Linear
    value: Linear
    out: Linear
    heads: int
    mlp: ResidualMlp
    projections: tuple[Linear, ...] = ()
    unread_prefix: int = 0  # leading tokens, such as registers, that the pooler does not see

    family = "siglip"

    def read(self, tokens: Tensor) -> Readout:
        return _PooledReadout(self, tokens)

    def each_token(self, tokens: Tensor) -> Tensor:
        return self._embed(self.normalise(tokens))

    def value_inputs(self, trace: "Trace", layer: int) -> Tensor:
        return self.normalise(trace.states[layer])

    def through_values(self, last: Block, inputs: Tensor) -> Tensor:
        return self._embed(inputs)

    def without_pooler_norm(self) -> Head:
        return replace(self, norm=None)

    def stream(self, trace: "Trace") -> Stream:
        normed = self.normalise(trace.tokens(-1))
        step = Step(self, normed, self.logits(normed), torch.zeros_like(normed[:, 0]))
        return Stream([step], None, self.projections)

    def stream_heads(self, blocks: Sequence[Block]) -> list[int]:
        return [self.heads]

    def logits(self, normed: Tensor) -> Tensor:
        """[views, heads, tokens]."""
        logits = (normed @ self.probe_keys.T).mT
        logits[..., : self.unread_prefix].fill_(-torch.inf)
        return logits

    def normalise(self, tokens: Tensor) -> Tensor:
        return tokens if self.norm is None else self.norm(tokens)

    def per_head(self, projection: Linear, x: Tensor) -> Tensor:
        """The weights as [heads, head width, width], in `x`'s dtype."""
        return projection.like(x)[0].unflatten(0, (self.heads, -1))

    @cached_property
    def probe_keys(self) -> Tensor:
        """[heads, width]. With the one probe folded into the key weights, no token needs a key.

        The key's bias shifts all logits alike, so the softmax drops it.
        """
        probe = self.query(self.probe.to(torch.promote_types(self.probe.dtype, torch.float32)))
        probe = probe.unflatten(0, (self.heads, -1))
        keys = torch.einsum("hd,hdw->hw", probe, self.per_head(self.key, probe))
        return keys * probe.shape[-1] ** -0.5

    @cached_property
    def jacobian(self) -> MlpJacobian:
        """From the attention's weighted values to the MLP's output."""
        return MlpJacobian(self.out, self.mlp, like=self.probe_keys)

    def _embed(self, normed: Tensor) -> Tensor:
        return _project(self.projections, self.mlp(self.out(self.value(normed))))


class _PooledReadout:
    def __init__(self, head: AttentionPoolHead, tokens: Tensor) -> None:
        self._head, self._tokens, self.rows = head, tokens, tokens.shape[1]
        self._normed = head.normalise(tokens)
        self._attention = head.logits(self._normed).softmax(-1)  # [views, heads, tokens]
        # Attention sums to one, so the tokens may be mixed before they become values.
        mixed = self._attention @ self._normed
        values = torch.einsum("vhw,hdw->vhd", mixed, head.per_head(head.value, mixed)).flatten(1)
        bias = head.value.like(values)[1]
        self._pooled = head.out(values if bias is None else values + bias)
        self.embedding = _project(head.projections, head.mlp(self._pooled))

    def token_gradient(self, queries: Tensor) -> Tensor:
        head, attention, mixed = self._head, self._attention[:, None], self._mixed_gradient(queries)
        logits = softmax_pull_back(attention, self._attention_gradient(mixed))
        by_value = torch.einsum("vqhd,hdw->vqhw", mixed, head.per_head(head.value, mixed))
        grad = attention.mT @ by_value + logits.mT @ head.probe_keys
        return grad if head.norm is None else head.norm.linearise(self._tokens)(grad)

    def relevance(self, queries: Tensor) -> Tensor:
        gradient = self._attention_gradient(self._mixed_gradient(queries))
        return (gradient.relu_() * self._attention[:, None]).mean(2)

    def attention_gradients(
        self, trace: "Trace", layer: int, queries: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        for mixed in trace.chunks(self._mixed_gradient(queries), rows=1):
            yield self._attention[:, None, :, None], self._attention_gradient(mixed)[:, :, :, None]

    def _attention_gradient(self, mixed: Tensor) -> Tensor:
        return torch.einsum("vqhd,vhnd->vqhn", mixed, self._values)

    def _mixed_gradient(self, queries: Tensor) -> Tensor:
        """At the attention's weighted values: [views, queries, heads, head width]."""
        head = self._head
        hidden, width = head.mlp.up.weight.shape
        # Many queries cost less through the whole Jacobian than each through the MLP.
        if 2 * hidden * queries.shape[1] > width * (hidden + width):
            grad = (self._jacobian @ queries.squeeze(0).mT).mT  # one product, if they are shared
        else:
            grad = _cosine_gradient(head.projections, self.embedding, queries)
            grad = head.out.pull_back(self._through_mlp(grad))
        return grad.unflatten(-1, (head.heads, -1))

    @cached_property
    def _values(self) -> Tensor:
        return split_heads(self._head.value(self._normed), self._head.heads)

    @cached_property
    def _through_mlp(self) -> PullBack:
        return self._head.mlp.linearise(self._pooled)

    @cached_property
    def _jacobian(self) -> Tensor:
        """Of the unit embedding: [views, the attention's weighted values, embedding]."""
        jacobian = self._head.jacobian(self._pooled)
        for projection in self._head.projections:
            jacobian = jacobian @ projection.jacobian(jacobian).T
        return _cosine_gradient((), self.embedding, jacobian)  # which is a symmetric map


def _project(projections: tuple[Linear, ...], x: Tensor) -> Tensor:
    for projection in projections:
        x = projection(x)
    return x


def _cosine_gradient(projections: tuple[Linear, ...], embedding: Tensor, queries: Tensor) -> Tensor:
    """The gradient of each unit query's cosine with the embedding, before the projections."""
    length = embedding.norm(dim=-1)[:, None, None]
    direction = embedding[:, None] / length
    grad = queries.addcmul(queries @ direction.mT, direction, value=-1).div_(length)
    for projection in reversed(projections):
        grad = projection.pull_back(grad)
    return grad
