"""The options that fitting and encoding share."""

from collections.abc import Sequence

from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost.ops import _capture, _checks
from unghost.ops._bags import Chunk

MOST_RANK = 1 << 14  # each bag has matrices of rank x rank
MOST_ITERATIONS = 1 << 30
_MOST_L1 = 1e18  # far beyond any rescaled bag, and still finite in float32

Penalty = float | Sequence[float] | Tensor


def penalties(l1: object, count: int) -> list[float]:
    """Return `l1` as one number for each of `count` bags."""
    if isinstance(l1, Tensor):
        _checks.has_memory(l1, "l1")
        _capture.refuse_read(l1, "l1")
    values = l1.tolist() if hasattr(l1, "tolist") else l1
    if not isinstance(values, list | tuple):
        return [_checks.non_negative(values, "l1")] * count
    if len(values) != count:
        raise UnghostError(f"l1 has {len(values)} values for {count} bags; pass one, or one each.")
    return [_checks.non_negative(value, f"l1[{i}]") for i, value in enumerate(values)]


def scaled(l1: list[float], chunk: Chunk) -> list[float]:
    """Return the penalties of the bags in `chunk`, in the units of its rescaled rows."""
    pairs = zip(l1[chunk.span], chunk.scales, strict=True)
    return [min(penalty / scale, _MOST_L1) for penalty, scale in pairs]
