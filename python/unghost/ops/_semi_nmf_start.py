"""The codes that Semi-NMF starts from."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost.ops import _capture, _checks
from unghost.ops._bags import Chunk
from unghost.ops._kmeans import kmeans

_OFFSET = 0.2  # a multiplicative update never leaves zero
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def checked(
    init: object, sizes: Sequence[int], rank: int, device: torch.device
) -> list[Tensor] | None:
    """Return `init` as one tensor of labels or codes per bag, for bags on `device`."""
    if init is None:
        return None
    if isinstance(init, Tensor) and not init.is_nested and init.ndim:
        _checks.has_memory(init, "init")
        init = list(init)
    if not isinstance(init, list | tuple) or len(init) != len(sizes):
        raise UnghostError(
            f"init needs one entry for each of {len(sizes)} bags; "
            "pass labels [B, M], codes [B, M, rank], a list of either, or None."
        )
    return [_entry(init[i], f"init[{i}]", size, rank, device) for i, size in enumerate(sizes)]


def _entry(value: object, name: str, size: int, rank: int, device: torch.device) -> Tensor:
    wanted = f"integer labels [{size}] or float codes [{size}, {rank}]"
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_nested:
        raise UnghostError(f"{name} is not a dense tensor; pass {wanted}.")
    _checks.has_memory(value, name)
    if value.device != device:
        _capture.refuse(
            device, f"Copying {name} from {value.device}", f"move it to {device} before"
        )
    trusted = _capture.is_capturing(device)
    if value.dtype in _INTEGERS and value.shape == (size,):
        value = value.long()
        if trusted:
            return value.clamp(0, rank - 1)  # labels become indices
        if ((value < 0) | (value >= rank)).any():
            raise UnghostError(f"{name} has a label out of range; pass 0 to {rank - 1}.")
        return value
    if not value.is_floating_point() or value.shape != (size, rank):
        raise UnghostError(f"{name} is {value.dtype} {list(value.shape)}; pass {wanted}.")
    value = _checks.float_tensor(value, name, wanted, (2,))
    if not trusted and not (value.isfinite() & (value >= 0)).all():
        raise UnghostError(f"{name} has a negative, NaN or infinite code; pass finite codes >= 0.")
    return value


def codes(chunk: Chunk, init: list[Tensor] | None, rank: int, seed: int) -> Tensor:
    """Return new codes [rows, rank] for `chunk`, each column of each bag with a peak near 1."""
    starts = _clustered(chunk, rank, seed) if init is None else init[chunk.span]
    result = chunk.rows.new_zeros((len(chunk.rows), rank))
    for target, start in zip(result.split(chunk.sizes), starts, strict=True):
        if not len(start):
            continue
        if start.is_floating_point():
            start = start.to(_checks.compute_dtype(start, result))
            peaks = start.amax(0)  # the first atoms undo any scale of a column
            target.copy_(start / torch.where(peaks > 0, peaks, 1))
        else:
            target.scatter_(1, start.to(target.device)[:, None], 1)
            target += _OFFSET * target.amax(0)  # a label that no row has defines no atom
    return result


def _clustered(chunk: Chunk, rank: int, seed: int) -> list[Tensor]:
    labels: list[Tensor] = []
    first = 0
    for size, run in groupby(chunk.sizes):
        count = len(list(run))
        bags = chunk.rows[first : first + count * size].view(count, size, chunk.rows.shape[1])
        labels += list(kmeans(bags, rank, seed) if size else bags[..., 0])
        first += count * size
    return labels
