"""What `ops.semi_nmf` returns."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

Codes = TypeVar("Codes", Tensor, list[Tensor])


class ChunkFit(NamedTuple):
    """What a back end makes of a chunk, in the units of its rescaled rows."""

    codes: Tensor
    atoms: Tensor
    loss: Tensor
    """In float64. This and the next two may be on the CPU."""
    iterations: Tensor
    converged: Tensor


@dataclass(frozen=True, eq=False)
class SemiNMFResult(Generic[Codes]):
    """Bag `i` is approximated by `codes[i] @ atoms[i]`."""

    codes: Codes
    """[B, M, rank], or a list of [M_i, rank] if the bags were a list. Never negative."""
    atoms: Tensor
    """[B, rank, p], of unit length. One that the bag does not define is zero, as are its codes."""
    loss: Tensor
    """[B]: the sum of squared errors, without the L1 penalty."""
    iterations: Tensor
    """[B] int64."""
    converged: Tensor
    """[B] bool: whether the loss settled within `tol`."""
    backend: str
    """Which of `ops.backends()` ran."""
