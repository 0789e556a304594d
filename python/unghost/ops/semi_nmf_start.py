"""The codes that Semi-NMF starts from: given ones, given labels, or those of seeded k-means."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost.ops import capture, checks
from unghost.ops.bags import Chunk

_LLOYD_STEPS = 10  # it is only a start
_OFFSET = 0.2  # a multiplicative update never leaves zero
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def checked(
    init: object, sizes: Sequence[int], rank: int, device: torch.device
) -> list[Tensor] | None:
    """Return `init` as one tensor of labels or codes per bag, for bags on `device`."""
    if init is None:
        return None
    if isinstance(init, Tensor) and not init.is_nested and init.ndim:
        checks.has_memory(init, "init")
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
    checks.has_memory(value, name)
    if value.device != device:
        capture.refuse(device, f"Copying {name} from {value.device}", f"move it to {device} before")
    trusted = capture.is_capturing(device)
    if value.dtype in _INTEGERS and value.shape == (size,):
        value = value.long()
        if trusted:
            return value.clamp(0, rank - 1)  # labels become indices
        if ((value < 0) | (value >= rank)).any():
            raise UnghostError(f"{name} has a label out of range; pass 0 to {rank - 1}.")
        return value
    if not value.is_floating_point() or value.shape != (size, rank):
        raise UnghostError(f"{name} is {value.dtype} {list(value.shape)}; pass {wanted}.")
    value = checks.float_tensor(value, name, wanted, (2,))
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
            start = start.to(checks.compute_dtype(start, result))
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
        labels += list(_kmeans(bags, rank, seed) if size else bags[..., 0])
        first += count * size
    return labels


def _kmeans(bags: Tensor, clusters: int, seed: int) -> Tensor:
    """Return labels [B, M] for `bags` [B, M, p] with M >= 1, from k-means++ and Lloyd's steps."""
    if bags.device.type == "mps":  # it has no float64
        return _kmeans(bags.cpu(), clusters, seed).to(bags.device)
    batch, size, _ = bags.shape
    clusters = min(clusters, size)
    if clusters == 1:
        return bags.new_zeros((batch, size), dtype=torch.int64)
    # In float64 and without the shared mean, so that every back end gets the same labels.
    points = bags.to(torch.float64, copy=True)
    points -= points[:, :1].clone()
    squares = torch.linalg.vector_norm(points, dim=2).square()[:, None]

    def distances(centres: Tensor) -> Tensor:
        return (centres.square().sum(2, keepdim=True) - 2 * centres @ points.mT).add_(squares)

    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(clusters, generator=generator, dtype=torch.float64, device="cpu").tolist()
    each, chosen = torch.arange(batch, device=bags.device)[:, None], []
    weights = torch.ones_like(squares)
    for draw in draws:
        running = weights.cumsum(2)
        chosen.append(points[each, (running < draw * running[..., -1:]).sum(2)])
        latest = distances(chosen[-1]).clamp_min(0)
        weights = latest if len(chosen) == 1 else torch.minimum(weights, latest)

    centres, labels = torch.cat(chosen, 1), each.new_full((batch, size), -1)
    names = torch.arange(clusters, device=bags.device)[:, None]
    for _ in range(_LLOYD_STEPS):
        # Rounded coarsely, so that a tie goes to the lowest label however the sums were ordered.
        nearest = (distances(centres) + squares.mean(2, keepdim=True)).float().argmin(1)
        if not capture.is_capturing(bags.device) and torch.equal(nearest, labels):
            break  # further steps would change nothing
        labels = nearest
        members = (labels[:, None] == names).double()
        counts = members.sum(2, keepdim=True)
        centres = torch.where(counts > 0, members @ points / counts, centres)
    return labels
