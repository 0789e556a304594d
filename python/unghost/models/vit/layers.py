"""A transformer's layers as functions of borrowed weights, each with its vector-Jacobian product.

Nothing here hooks or patches the user's model. The products are written out instead of left to
autograd, so that one forward pass serves any number of queries, in any grad mode. Every layer
computes in the dtype of its input.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unghost.models.adapters import is_plain_lora, lora_update
from unghost.models.base import UnreadableError
from unghost.ops.gelu import tanh_gelu_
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
            self._casts[x.dtype] = self._weight().to(x.dtype), bias
        return self._casts[x.dtype]

    def _weight(self) -> Tensor:
        return self.weight


@dataclass(frozen=True)
class Linear(Affine):
    gain: Affine | None = None  # LayerScale
    update: Callable[[], Tensor] | None = None  # a LoRA's, which is worked out on first use

    @classmethod
    def of(cls, module: Any, gain: Tensor | None = None) -> "Linear":
        update = None
        if is_plain_lora(module):
            update, module = partial(lora_update, module), module.base_layer
        if not isinstance(module, nn.Linear) or not module.weight.is_floating_point():
            raise UnreadableError(f"it has a {type(module).__name__} for a linear layer")
        return cls(module.weight, module.bias, None if gain is None else Affine(gain), update)

    def split(self, parts: int) -> list["Linear"]:
        """The projections that a fused one, such as QKV, holds."""
        biases = [None] * parts if self.bias is None else self.bias.chunk(parts)
        return [
            Linear(weight, bias, None, self.update and partial(_part, self.update, parts, i))
            for i, (weight, bias) in enumerate(zip(self.weight.chunk(parts), biases, strict=True))
        ]

    def _weight(self) -> Tensor:
        return self.weight if self.update is None else self.weight + self.update()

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


def _part(whole: Callable[[], Tensor], parts: int, index: int) -> Tensor:
    return whole().chunk(parts)[index]


@dataclass(frozen=True)
class Norm(Affine):
    eps: float = 1e-5

    @classmethod
    def of(cls, module: nn.Module) -> "Norm":
        if not isinstance(module, nn.LayerNorm) or module.weight is None:
            raise UnreadableError(f"it normalises with {type(module).__name__}")
        return cls(module.weight, module.bias, module.eps)

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], *self.like(x), self.eps)

    def standardise(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Before the gain and the bias; and 1 / the standard deviation."""
        centred = x - x.mean(-1, keepdim=True)
        inverse_std = (centred.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return centred * inverse_std, inverse_std

    def linearise(self, x: Tensor) -> PullBack:
        standard, inverse_std = self.standardise(x[:, None])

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

    def __call__(
        self, x: Tensor, precision: torch.dtype | None = None, scratch: Tensor | None = None
    ) -> Tensor:
        """`scratch` is for the hidden layer: a CPU is slow to map that much fresh memory."""
        normed = self.norm(x).to(precision or x.dtype)
        hidden = linear(normed, *self.up.like(normed), out=scratch)
        activate = tanh_gelu_ if _is_tanh_gelu(self.activation) else self.activation
        return _residual(x, self.down(activate(hidden)))

    def linearise(self, x: Tensor) -> PullBack:
        slope, through_norm = self.slope(self.up(self.norm(x)))[:, None], self.norm.linearise(x)

        def pull_back(grad: Tensor) -> Tensor:
            return through_norm(self.up.pull_back(self.down.pull_back(grad) * slope)).add_(grad)

        return pull_back

    def slope(self, hidden: Tensor) -> Tensor:
        """Of the activation."""
        point = hidden.detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(self.activation(point.clone()).sum(), point)[0]


def _is_tanh_gelu(activation: object) -> bool:
    """As transformers and timm name it. One with a hook may compute anything."""
    return type(activation).__name__ == "GELUTanh" and not (
        vars(activation)["_forward_hooks"] or vars(activation)["_forward_pre_hooks"]
    )


class MlpJacobian:
    """Of a `ResidualMlp` after a linear layer, with all that no view changes multiplied out."""

    def __init__(self, before: Linear, mlp: ResidualMlp, like: Tensor) -> None:
        self._mlp, self._down = mlp, mlp.down.jacobian(like)
        self._before = before.jacobian(like).T.contiguous()
        up = mlp.up.jacobian(like) * mlp.norm.like(like)[0]
        self._up = up - up.mean(-1, keepdim=True)  # with the norm's gain and its centring
        self._bias = mlp.up(mlp.norm(like.new_zeros(up.shape[1])))
        self._before_up = before.pull_back(self._up).T.contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        """[views, inputs, outputs], at the MLP's own inputs x [views, width]."""
        standard, inverse_std = self._mlp.norm.standardise(x)
        along = standard @ self._up.T
        slope = self._mlp.slope(along + self._bias) * inverse_std
        # View by view: each product is large enough, and its operand stays in cache.
        jacobian = torch.stack([linear(self._before_up, self._down * each) for each in slope])
        jacobian += self._before
        # The norm takes out any change along its own output.
        inputs, outputs = standard @ self._before.T, (slope * along) @ self._down.T
        return jacobian.addcmul_(inputs[:, :, None], outputs[:, None], value=-1 / x.shape[-1])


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

    def __call__(self, x: Tensor, precision: torch.dtype, scratch: Tensor | None) -> Tensor:
        """Products are taken in `precision`. Norms and the residual stream keep `x`'s dtype."""
        mixed = F.scaled_dot_product_attention(*self.project(self.norm(x).to(precision)))
        return self.mlp(_residual(x, self.out(merge_heads(mixed))), precision, scratch)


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
