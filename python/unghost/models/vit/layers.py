"""A transformer's layers as functions of borrowed weights, each with its vector-Jacobian product.

Nothing here hooks, patches or copies the user's model. The products are written out instead of
left to autograd, so that one forward pass serves any number of queries, in any grad mode.
Every layer computes in the dtype of its input.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unghost._utils.errors import UnghostError
from unghost.ops.matmul import linear

PullBack = Callable[[Tensor], Tensor]
"""Takes gradients at a layer's output, one per query along axis 0, to gradients at its input."""


def _like(weight: Tensor | None, x: Tensor) -> Tensor | None:
    return None if weight is None else weight.to(x.dtype)


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None = None
    gain: Tensor | None = None  # LayerScale

    @classmethod
    def of(cls, module: nn.Module, gain: Tensor | None = None) -> "Linear":
        if not isinstance(module, nn.Linear) or not module.weight.is_floating_point():
            raise UnghostError(
                f"The vision tower has a {type(module).__name__} where a plain linear layer "
                "belongs: merge adapters into the weights, and load the model unquantised."
            )
        return cls(module.weight, module.bias, gain)

    def split(self, parts: int) -> list["Linear"]:
        """The projections that a fused one, such as QKV, holds."""
        biases = [None] * parts if self.bias is None else self.bias.chunk(parts)
        return [Linear(w, b) for w, b in zip(self.weight.chunk(parts), biases, strict=True)]

    def __call__(self, x: Tensor) -> Tensor:
        y = linear(x, self.weight.to(x.dtype), _like(self.bias, x))
        return y if self.gain is None else y * self.gain.to(x.dtype)

    def pull_back(self, grad: Tensor) -> Tensor:
        if self.gain is not None:
            grad = grad * self.gain.to(grad.dtype)
        return linear(grad, self.weight.to(grad.dtype).T)


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None
    eps: float

    @classmethod
    def of(cls, module: nn.Module) -> "Norm":
        if not isinstance(module, nn.LayerNorm) or module.weight is None:
            raise UnghostError(
                f"The vision tower normalises with {type(module).__name__}: "
                "only LayerNorm is supported."
            )
        return cls(module.weight, module.bias, module.eps)

    def __call__(self, x: Tensor) -> Tensor:
        # Mixed-precision models keep their norms in float32, and expect them to run so.
        wide = x.to(torch.promote_types(x.dtype, self.weight.dtype))
        weight, bias = _like(self.weight, wide), _like(self.bias, wide)
        return F.layer_norm(wide, x.shape[-1:], weight, bias, self.eps).to(x.dtype)

    def linearise(self, x: Tensor) -> PullBack:
        centred = x - x.mean(-1, keepdim=True)
        inverse_std = (centred.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        standard = centred * inverse_std

        def pull_back(grad: Tensor) -> Tensor:
            grad = grad * self.weight.to(grad.dtype)
            along = (grad * standard).mean(-1, keepdim=True)
            grad -= grad.mean(-1, keepdim=True)
            return grad.addcmul_(along, standard, value=-1).mul_(inverse_std)

        return pull_back


@dataclass(frozen=True)
class ResidualMlp:
    """x + down(activation(up(norm(x))))."""

    norm: Norm
    up: Linear
    activation: Callable[[Tensor], Tensor]
    down: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return x + self.down(self.activation(self.up(self.norm(x))))

    def linearise(self, x: Tensor) -> PullBack:
        slope = _slope(self.activation, self.up(self.norm(x)))
        through_norm = self.norm.linearise(x)

        def pull_back(grad: Tensor) -> Tensor:
            return through_norm(self.up.pull_back(self.down.pull_back(grad) * slope)).add_(grad)

        return pull_back


def _slope(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.inference_mode(False), torch.enable_grad():
        point = x.detach().clone().requires_grad_()
        return torch.autograd.grad(activation(point.clone()).sum(), point)[0]


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[..., tokens, width] to [..., heads, tokens, width / heads]."""
    return x.unflatten(-1, (heads, -1)).transpose(-3, -2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(-3, -2).flatten(-2)


def softmax_pull_back(probabilities: Tensor, grad: Tensor) -> Tensor:
    weighted = probabilities * grad
    return weighted.addcmul_(probabilities, weighted.sum(-1, keepdim=True), value=-1)


@dataclass(frozen=True)
class Block:
    norm: Norm
    query: Linear
    key: Linear
    value: Linear
    out: Linear
    heads: int
    mlp: ResidualMlp

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        normed = self.norm(x)
        q, k, v = (split_heads(p(normed), self.heads) for p in (self.query, self.key, self.value))
        return q, k, v

    def __call__(self, x: Tensor) -> Tensor:
        mixed = F.scaled_dot_product_attention(*self.project(x))
        return self.mlp(x + self.out(merge_heads(mixed)))


@dataclass(frozen=True)
class BlockGradient:
    """Gradients inside a block, one per query."""

    residual: Tensor  # [queries, rows, width], between the attention and the MLP
    mixed: Tensor  # [queries, heads, rows, head width], at the attention's weighted values
    attention: Tensor  # [queries, heads, rows, tokens], at the attention probabilities


class LinearisedBlock:
    """A block at one image's tokens, for a score that reads only its first `rows` outputs."""

    def __init__(self, block: Block, tokens: Tensor, rows: int) -> None:
        self._block, self._rows = block, rows
        q, self._k, self._v = block.project(tokens)
        self._scale = q.shape[-1] ** -0.5
        self._q = q[:, :rows]
        self.attention = (self._q @ self._k.mT * self._scale).softmax(-1)  # [heads, rows, tokens]
        residual = tokens[:rows] + block.out(merge_heads(self.attention @ self._v))
        self._through_mlp = block.mlp.linearise(residual)
        self._through_norm = block.norm.linearise(tokens)

    def gradient(self, grad: Tensor) -> BlockGradient:
        """`grad` is [queries, rows, width], or [queries, 1, width] when all rows share it."""
        residual = self._through_mlp(grad)
        mixed = split_heads(self._block.out.pull_back(residual), self._block.heads)
        return BlockGradient(residual, mixed, torch.einsum("qhrd,hnd->qhrn", mixed, self._v))

    def input_gradient(self, inner: BlockGradient) -> Tensor:
        """Carry on to the block's input: [queries, tokens, width]."""
        block = self._block
        logits = softmax_pull_back(self.attention, inner.attention).mul_(self._scale)
        normed = block.value.pull_back(merge_heads(self.attention.mT @ inner.mixed))
        normed += block.key.pull_back(merge_heads(logits.mT @ self._q))
        normed[:, : self._rows] += block.query.pull_back(merge_heads(logits @ self._k))
        grad = self._through_norm(normed)
        grad[:, : self._rows] += inner.residual
        return grad
