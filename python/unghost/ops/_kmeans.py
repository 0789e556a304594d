"""Seeded k-means, for the start of Semi-NMF."""

import torch
from torch import Tensor

from unghost.ops import _capture

_LLOYD_STEPS = 10  # it is only a start


def kmeans(bags: Tensor, clusters: int, seed: int) -> Tensor:
    """Return labels [B, M] for `bags` [B, M, p] with M >= 1, from k-means++ and Lloyd's steps."""
    if bags.device.type == "mps":  # it has no float64
        return kmeans(bags.cpu(), clusters, seed).to(bags.device)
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
        if not _capture.is_capturing(bags.device) and torch.equal(nearest, labels):
            break  # further steps would change nothing
        labels = nearest
        members = (labels[:, None] == names).double()
        counts = members.sum(2, keepdim=True)
        centres = torch.where(counts > 0, members @ points / counts, centres)
    return labels
