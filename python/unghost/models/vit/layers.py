"""A transformer's layers as functions of borrowed weights, each with its vector-Jacobian product.

Nothing here hooks or patches the user's model. The products are written out instead of left to
autograd, so that one forward pass serves any number of queries, in any grad mode. Every layer
computes in the dtype of its input.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unghost._utils.errors import UnghostError
from unghost.ops.matmul import linear

PullBack = Callable[[Tensor], Tensor]
"""Takes gradients at a layer's output to those at its input: [views, queries, ...]."""


@dataclass(frozen=True)
class Affine:
    weight: Tensor
    bias: Tensor | None = None
    _casts: dict[torch.dtype, tuple[Tensor, Tensor | None]] = field(
        default_factory=dict, init=False, repr=False
    )

    def like(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The weight and bias in `x`'s dtype. They are cast once."""
        if x.dtype not in self._casts:
            bias = None if self.bias is None else self.bias.to(x.dtype)
            self._casts[x.dtype] = self.weight.to(x.dtype), bias
        return self._casts[x.dtype]


@dataclass(frozen=True)
class Linear(Affine):
    gain: Affine | None = None  # LayerScale

    @classmethod
    def of(cls, module: nn.Module, gain: Tensor | None = None) -> "Linear":
        if not isinstance(module, nn.Linear) or not module.weight.is_floating_point():
            raise UnghostError(
                f"The vision tower has a {type(module).__name__} where a plain linear layer "
                "belongs: merge adapters into the weights, and load the model unquantised."
            )
        return cls(module.weight, module.bias, None if gain is None else Affine(gain))

    def split(self, parts: int) -> list["Linear"]:
        """The projections that a fused one, such as QKV, holds."""
        biases = [None] * parts if self.bias is None else self.bias.chunk(parts)
        return [Linear(w, b) for w, b in zip(self.weight.chunk(parts), biases, strict=True)]

    def __call__(self, x: Tensor) -> Tensor:
        y = linear(x, *self.like(x))
        return y if self.gain is None else y.mul_(self.gain.like(x)[0])

    def pull_back(self, grad: Tensor) -> Tensor:
        if self.gain is not None:
            grad = grad * self.gain.like(grad)[0]
        return linear(grad, self.like(grad)[0].T)

    def jacobian(self, x: Tensor) -> Tensor:
        weight = self.like(x)[0]
        return weight if self.gain is None else weight * self.gain.like(x)[0][:, None]


@dataclass(frozen=True)
class Norm(Affine):
    eps: float = 1e-5

    @classmethod
    def of(cls, module: nn.Module) -> "Norm":
        if not isinstance(module, nn.LayerNorm) or module.weight is None:
            raise UnghostError(
                f"The vision tower normalises with {type(module).__name__}: "
                "only LayerNorm is supported."
            )
        return cls(module.weight, module.bias, module.eps)

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], *self.like(x), self.eps)

    def linearise(self, x: Tensor) -> PullBack:
        centred = (x - x.mean(-1, keepdim=True))[:, None]
        inverse_std = (centred.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        standard = centred * inverse_std

        def pull_back(grad: Tensor) -> Tensor:
            grad = grad * self.like(grad)[0]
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

    def __call__(self, x: Tensor, precision: torch.dtype | None = None) -> Tensor:
        normed = self.norm(x).to(precision or x.dtype)
        return _residual(x, self.down(self.activation(self.up(normed))))

    def linearise(self, x: Tensor) -> PullBack:
        through_hidden = self._linearise_hidden(x)
        return lambda grad: through_hidden(self.down.pull_back(grad)).add_(grad)

    def jacobian(self, x: Tensor) -> Tensor:
        """[views, width, width], at x [views, width]."""
        jacobian = self._linearise_hidden(x)(self.down.jacobian(x))
        jacobian.diagonal(dim1=-2, dim2=-1).add_(1)
        return jacobian

    def _linearise_hidden(self, x: Tensor) -> PullBack:
        hidden, through_norm = self.up(self.norm(x))[:, None], self.norm.linearise(x)
        with torch.enable_grad():
            point = hidden.detach().requires_grad_()
            (slope,) = torch.autograd.grad(self.activation(point.clone()).sum(), point)
        return lambda grad: through_norm(self.up.pull_back(grad * slope))


@dataclass(frozen=True)
class Block:
    """A pre-norm transformer block."""

    norm: Norm
    query: Linear
    key: Linear
    value: Linear
    out: Linear
    heads: int
    mlp: ResidualMlp

    def project(self, normed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (split_heads(p(normed), self.heads) for p in (self.query, self.key, self.value))
        return q, k, v

    def __call__(self, x: Tensor, precision: torch.dtype) -> Tensor:
        """Products are taken in `precision`. Norms and the residual stream keep `x`'s dtype."""
        mixed = F.scaled_dot_product_attention(*self.project(self.norm(x).to(precision)))
        return self.mlp(_residual(x, self.out(merge_heads(mixed))), precision)


def _residual(x: Tensor, update: Tensor) -> Tensor:
    return update.add_(x) if update.dtype == x.dtype else x + update


@dataclass(frozen=True)
class BlockGradient:
    """Gradients inside a block. Each starts with [views, queries]."""

    residual: Tensor  # [rows, width], between the attention and the MLP
    mixed: Tensor  # [heads, rows, head width], at the attention's weighted values
    attention: Tensor  # [heads, rows, tokens], at the attention probabilities


class LinearisedBlock:
    """A block at some views' tokens, for a score that reads only its first `rows` outputs."""

    def __init__(self, block: Block, tokens: Tensor, rows: int) -> None:
        self._block, self._rows = block, rows
        q, self._k, self._v = (each[:, None] for each in block.project(block.norm(tokens)))
        self._scale = q.shape[-1] ** -0.5
        self._q = q[..., :rows, :]
        # [views, 1, heads, rows, tokens]
        self.attention = (self._q @ self._k.mT * self._scale).softmax(-1)
        residual = tokens[:, :rows] + block.out(merge_heads(self.attention @ self._v))[:, 0]
        self._through_mlp = block.mlp.linearise(residual)
        self._through_norm = block.norm.linearise(tokens)

    def gradient(self, grad: Tensor) -> BlockGradient:
        """`grad` is [views, queries, rows, width], with one row when all share it."""
        residual = self._through_mlp(grad)
        mixed = split_heads(self._block.out.pull_back(residual), self._block.heads)
        attention = torch.einsum("vqhrd,vhnd->vqhrn", mixed, self._v[:, 0])
        return BlockGradient(residual, mixed, attention)

    def input_gradient(self, inner: BlockGradient) -> Tensor:
        """Carry on to the block's input: [views, queries, tokens, width]."""
        block = self._block
        logits = softmax_pull_back(self.attention, inner.attention).mul_(self._scale)
        normed = block.value.pull_back(merge_heads(self.attention.mT @ inner.mixed))
        normed += block.key.pull_back(merge_heads(logits.mT @ self._q))
        normed[:, :, : self._rows] += block.query.pull_back(merge_heads(logits @ self._k))
        grad = self._through_norm(normed)
        grad[:, :, : self._rows] += inner.residual
        return grad


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[..., tokens, width] to [..., heads, tokens, width / heads]."""
    return x.unflatten(-1, (heads, -1)).transpose(-3, -2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(-3, -2).flatten(-2)


def softmax_pull_back(probabilities: Tensor, grad: Tensor) -> Tensor:
    weighted = probabilities * grad
    return weighted.addcmul_(probabilities, weighted.sum(-1, keepdim=True), value=-1)
