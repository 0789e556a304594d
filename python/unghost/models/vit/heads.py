"""The two ways a tower turns tokens into an embedding: a class token, or attention pooling."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unghost.models.vit.layers import Linear, Norm, ResidualMlp, softmax_pull_back, split_heads


@dataclass(frozen=True)
class ClassTokenHead:
    norm: Norm
    projections: tuple[Linear, ...]

    def each_token(self, tokens: Tensor) -> Tensor:
        """The embedding that each token would give if it were the only one."""
        return _project(self.projections, self.norm(tokens))

    def read(self, tokens: Tensor, *, from_mean: bool = False) -> "ClassTokenReadout":
        return ClassTokenReadout(self, tokens, from_mean)


@dataclass(frozen=True)
class AttentionPoolHead:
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

    def normalise(self, tokens: Tensor) -> Tensor:
        return tokens if self.norm is None else self.norm(tokens)

    def each_token(self, tokens: Tensor) -> Tensor:
        """The embedding that each token would give if it took all of the pooler's attention."""
        return _project(self.projections, self.mlp(self.out(self.value(self.normalise(tokens)))))

    def read(self, tokens: Tensor) -> "PooledReadout":
        return PooledReadout(self, tokens)


class ClassTokenReadout:
    """The head at one image's class token, or at its token mean."""

    def __init__(self, head: ClassTokenHead, tokens: Tensor, from_mean: bool) -> None:
        self._head = head
        self.rows = len(tokens) if from_mean else 1  # the leading tokens that the score reads
        summary = tokens[: self.rows].mean(0)
        self.embedding = head.each_token(summary)
        self._through_norm = head.norm.linearise(summary)

    def token_gradient(self, queries: Tensor) -> Tensor:
        """d cosine / d token, which all `rows` tokens share: [queries, 1, width]."""
        grad = _cosine_gradient(self._head.projections, self.embedding, queries)
        return self._through_norm(grad)[:, None] / self.rows


class PooledReadout:
    """The pooler at one image's tokens."""

    def __init__(self, head: AttentionPoolHead, tokens: Tensor) -> None:
        self._head, self._tokens = head, tokens
        self.rows = len(tokens)
        normed = head.normalise(tokens)
        # With a single probe, folding it into the key weights saves projecting every token.
        # The key's bias shifts all logits alike, so the softmax drops it.
        probe = head.query(head.probe.to(tokens.dtype)).unflatten(0, (head.heads, -1))
        self._keys = torch.einsum("hd,hdw->hw", probe, self._per_head(head.key))
        self._keys *= probe.shape[-1] ** -0.5
        logits = self._keys @ normed.T
        logits[:, : head.unread_prefix] = -torch.inf
        self.attention = logits.softmax(-1)  # [heads, tokens]
        self._values = split_heads(head.value(normed), head.heads)
        pooled = head.out(torch.einsum("hn,hnd->hd", self.attention, self._values).flatten())
        self.embedding = _project(head.projections, head.mlp(pooled))
        self._through_mlp = head.mlp.linearise(pooled)

    def attention_gradient(self, queries: Tensor) -> Tensor:
        """d cosine / d attention: [queries, heads, tokens]."""
        return torch.einsum("qhd,hnd->qhn", self._mixed_gradient(queries), self._values)

    def token_gradient(self, queries: Tensor) -> Tensor:
        """d cosine / d token: [queries, tokens, width]."""
        mixed = self._mixed_gradient(queries)
        logits = softmax_pull_back(
            self.attention, torch.einsum("qhd,hnd->qhn", mixed, self._values)
        )
        by_value = torch.einsum("qhd,hdw->qhw", mixed, self._per_head(self._head.value))
        grad = self.attention.T @ by_value + logits.mT @ self._keys
        return grad if self._head.norm is None else self._head.norm.linearise(self._tokens)(grad)

    def _mixed_gradient(self, queries: Tensor) -> Tensor:
        head = self._head
        grad = self._through_mlp(_cosine_gradient(head.projections, self.embedding, queries))
        return head.out.pull_back(grad).unflatten(-1, (head.heads, -1))

    def _per_head(self, projection: Linear) -> Tensor:
        return projection.weight.to(self._tokens.dtype).unflatten(0, (self._head.heads, -1))


Head = ClassTokenHead | AttentionPoolHead
Readout = ClassTokenReadout | PooledReadout


def _project(projections: tuple[Linear, ...], x: Tensor) -> Tensor:
    for projection in projections:
        x = projection(x)
    return x


def _cosine_gradient(projections: tuple[Linear, ...], embedding: Tensor, queries: Tensor) -> Tensor:
    """The gradient of each unit query's cosine with the embedding, before the projections."""
    length = embedding.norm()
    direction = embedding / length
    grad = (queries - (queries @ direction)[:, None] * direction) / length
    for projection in reversed(projections):
        grad = projection.pull_back(grad)
    return grad
