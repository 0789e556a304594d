"""Semi-NMF in plain torch: the specification of csrc/semi_nmf, whose constants these are."""

from typing import NamedTuple

import torch
from torch import Tensor

from unghost.ops import capture
from unghost.ops.bags import Chunk
from unghost.ops.matmul import aligned, matmul

_CODE_UPDATES = 8  # they cost no read of the bag, and one alone crawls when the atoms are close
_DEPENDENT = 1e-6  # a column of codes: its squared sine with the span of the earlier ones
_EXACT_FIT = 1e-8  # a loss below this share of the bag's sum of squares is near rounding error
_SMALLEST_CODE = 1e-20  # a code that dies would otherwise pass through the slow denormals


class ChunkFit(NamedTuple):
    """What a back end makes of a chunk, in the units of its rescaled rows."""

    codes: Tensor
    atoms: Tensor
    loss: Tensor
    """In float64. This and the next two may be on the CPU."""
    iterations: Tensor
    converged: Tensor


def fit(chunk: Chunk, codes: Tensor, max_iter: int, tol: float) -> ChunkFit:
    """Fit each bag of `chunk` on its own."""
    capture.refuse_twin(codes.device)
    bags = zip(chunk.rows.split(chunk.sizes), codes.split(chunk.sizes), chunk.l1, strict=True)
    fitted, atoms, *rest = zip(*(_fit_bag(*bag, max_iter, tol) for bag in bags), strict=True)
    fields = zip(rest, (torch.float64, torch.int64, torch.bool), strict=True)
    per_bag = (torch.tensor(values, dtype=dtype, device="cpu") for values, dtype in fields)
    return ChunkFit(torch.cat(fitted), torch.stack(atoms), *per_bag)


def _fit_bag(
    bag: Tensor, codes: Tensor, l1: float, max_iter: int, tol: float
) -> tuple[Tensor, Tensor, float, int, bool]:
    """Return the codes, atoms, loss, number of iterations and convergence of one bag [M, p]."""
    bag, codes = aligned(bag), aligned(codes)
    atoms, residual = bag.new_zeros((codes.shape[1], bag.shape[1])), bag
    loss = energy = _sum_of_squares(bag)
    for iteration in range(1, max_iter + 1):
        # Least squares as a correction: a large shared mean then costs no precision.
        exact = _double(atoms) + _solve(_double(codes), _double(matmul(codes.T, residual)))
        lengths = exact.norm(dim=1, keepdim=True)
        atoms = (exact / torch.where(lengths > 0, lengths, 1)).to(bag)
        codes = codes * lengths.T.to(bag)

        products, gram = matmul(bag, atoms.T), matmul(atoms, atoms.T)
        # A product never leaves zero. Lifting to slope / rank does, and cannot raise the loss.
        codes = torch.maximum(codes, (products - l1 - matmul(codes, gram)) / len(gram))
        for _ in range(_CODE_UPDATES):
            up = products.relu() + matmul(codes, (-gram).relu())
            down = (-products).relu() + matmul(codes, gram.relu()) + l1
            codes = codes * (up / down.clamp_min(_SMALLEST_CODE)).sqrt()
            codes = torch.where(codes < _SMALLEST_CODE, 0, codes)

        residual = matmul(-codes, atoms).add_(bag)
        previous, loss = loss, _sum_of_squares(residual)
        if tol > 0 and abs(previous - loss) <= tol * (previous + _EXACT_FIT * energy):
            return codes, atoms, loss, iteration, True
    return codes, atoms, loss, max_iter, False


def descend(slopes: Tensor, gram: Tensor, max_iter: int, tol: float) -> Tensor:
    """Minimise z gram z'/2 - z.slope over z >= 0 for each row of `slopes`, one z[k] at a time."""
    codes, slopes = torch.zeros_like(slopes), slopes.clone()
    active = torch.ones_like(slopes[:, 0])
    for _ in range(max_iter):
        before = codes.clone()
        for k in range(len(gram)):
            step = torch.maximum(slopes[:, k], -codes[:, k]) * active
            codes[:, k] += step
            slopes -= step[:, None] * gram[k]
        active *= (codes - before).abs().amax(1) > tol * codes.amax(1)
        if not active.any():
            break
    return codes


def _double(tensor: Tensor) -> Tensor:
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


def _sum_of_squares(rows: Tensor) -> float:
    return float(_double(torch.linalg.vector_norm(rows, dim=1)).square().sum())


def _solve(codes: Tensor, right: Tensor) -> Tensor:
    """Solve codes' codes x = right, with x = 0 for each column that depends on earlier ones."""
    gram = codes.T @ codes
    floors = _DEPENDENT * gram.diagonal()
    kept = floors > 0
    factor, failed = torch.linalg.cholesky_ex(gram + torch.diag(~kept))
    if failed or (factor.diagonal().square() <= floors).any():
        factor = torch.zeros_like(gram)
        for k in range(len(gram)):
            column = gram[k:, k] - factor[k:, :k] @ factor[k, :k]
            kept[k] = column[0] > floors[k]
            factor[k:, k] = torch.where(kept[k], column / column[0].sqrt(), 0)
        factor = factor * kept[:, None] + torch.diag(~kept)
    return torch.cholesky_solve(right * kept[:, None], factor)
