"""Time ops.semi_nmf against a read of the bag and overcomplete: `python bench/semi_nmf.py`."""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from timing import machine, medians
from unghost import ops

SIZE, DIM = 1600, 2048
STEPS = 100  # per timed call of the kernels; the call's set-up is included
PEER_STEPS = 10
SCALING_STEPS = 20


def import_overcomplete() -> Callable[..., Any]:
    """Return overcomplete's solver, without the package's plotting code, which it never calls."""
    plotting = ModuleType("overcomplete.visualization")  # needs cm.get_cmap, gone from matplotlib
    for name in ("overlay_top_heatmaps", "evidence_top_images", "zoom_top_images"):
        setattr(plotting, name, None)
    vars(plotting)["contour_top_image"] = None
    sys.modules[plotting.__name__] = plotting
    from overcomplete.optimization.semi_nmf import snmf_multiplicative_update

    solver: Callable[..., Any] = snmf_multiplicative_update
    return solver


def residuals(seed: int = 0) -> tuple[Tensor, Tensor]:
    """A bag and its labels: two atoms at cosine 0.8 that share a few huge coordinates."""
    generator = torch.Generator().manual_seed(seed)
    directions = torch.randn(3, DIM, generator=generator)
    directions[0, :3] *= DIM**0.5
    directions = normalize(directions)
    labels = torch.arange(SIZE) % 2
    codes = 0.7 * one_hot(labels) + 0.3 * torch.rand(SIZE, 2, generator=generator)
    clean = 50 * codes @ normalize(2 * directions[0] + directions[1:])
    return torch.randn(SIZE, DIM, generator=generator).mul_(0.1).add_(clean), labels


def check(bag: Tensor, codes: Tensor, atoms: Tensor, name: str, within: float) -> None:
    """Exit unless the loss is at most `within` times that of the best fit of rank 2."""
    rows = bag.double()
    basis = atoms.double().T
    for _ in range(5):  # subspace iteration; the third singular value is far below the second
        basis = torch.linalg.qr(rows.T @ (rows @ basis)).Q
    best = rows.square().sum() - (rows @ basis).square().sum()
    ratio = float((rows - codes.double() @ atoms.double()).square().sum() / best)
    print(f"  {name}: loss {ratio:.4f} times the SVD's after {STEPS} iterations")
    if not ratio <= within or codes.min() < 0:
        raise SystemExit(f"{name} gave a wrong answer.")


def one_bag(backend: str | None, rounds: int) -> None:
    """Print the cost of an iteration, and of a whole fit."""
    bag, labels = residuals()
    peer = import_overcomplete()
    start = one_hot(labels) + 0.2
    atoms = torch.linalg.lstsq(start, bag).solution

    def ours(steps: int, name: str | None) -> ops.SemiNMFResult[Tensor]:
        return ops.semi_nmf(bag[None], init=[labels], max_iter=steps, tol=0, backend=name)

    fit = ours(STEPS, backend)
    print(f"One bag of {SIZE} x {DIM}, rank 2, {fit.backend}")
    check(bag, fit.codes[0], fit.atoms[0], "unghost", 1.02)
    peer_codes, peer_atoms = peer(bag, start, atoms, max_iter=STEPS, tol=0)
    check(bag, peer_codes, peer_atoms, "overcomplete", 1.1)
    seconds = medians(
        {
            "read": lambda: [bag.sum() for _ in range(STEPS)],
            "unghost": lambda: ours(STEPS, backend),
            "twin": lambda: ours(PEER_STEPS, "torch"),
            "overcomplete": lambda: peer(bag, start, atoms, max_iter=PEER_STEPS, tol=0),
            "whole": lambda: ops.semi_nmf(bag[None], backend=backend),
        },
        rounds=rounds,
    )
    read, step = seconds["read"] / STEPS, seconds["unghost"] / STEPS
    print(f"  bag.sum(): {read * 1e3:.3f} ms")
    print(
        f"  an iteration: {step * 1e3:.3f} ms, {step / read:.1f} reads, "
        f"{bag.nbytes / step / 1e9:.1f} GB/s"
    )
    for name in ("twin", "overcomplete"):
        theirs = seconds[name] / PEER_STEPS
        print(f"  an iteration of {name}: {theirs * 1e3:.2f} ms, {theirs / step:.1f}x")
    print(f"  a whole fit with the defaults, k-means included: {seconds['whole'] * 1e3:.0f} ms")


def many_bags(counts: list[int], backend: str | None) -> None:
    """Print time and memory. Run it in a new process: peak memory never falls."""
    # Eight distinct bags take turns: more than a cache holds, without the 13 GB of a thousand.
    pool = [residuals(seed) for seed in range(8)]
    print(f"Many bags of {SIZE} x {DIM}, {SCALING_STEPS} iterations each")
    ops.semi_nmf([pool[0][0]], init=[pool[0][1]], max_iter=1, backend=backend)
    for count in counts:
        bags, labels = zip(*(pool[i % len(pool)] for i in range(count)), strict=True)
        begin = time.perf_counter()
        fit = ops.semi_nmf(bags, init=labels, max_iter=SCALING_STEPS, tol=0, backend=backend)
        seconds = time.perf_counter() - begin
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
        result = fit.atoms.nbytes + sum(codes.nbytes for codes in fit.codes)
        print(
            f"  {count:5} bags: {seconds:6.2f} s, {seconds / count * 1e3:.1f} ms a bag; "
            f"the process's peak {peak / 1e6:.0f} MB, the result {result / 1e6:.1f} MB"
        )


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=[b for b in ops.backends() if b.startswith("cpu")])
    parser.add_argument("--quick", action="store_true", help="fewer rounds, and up to 100 bags")
    options = parser.parse_args()
    print(machine(), flush=True)
    # First, because on Linux a child starts with its parent's peak memory.
    counts = [10, 100] if options.quick else [10, 100, 1000]
    child = multiprocessing.get_context("spawn").Process(
        target=many_bags, args=(counts, options.backend)
    )
    child.start()
    child.join()
    if child.exitcode:
        raise SystemExit(child.exitcode)
    one_bag(options.backend, 3 if options.quick else 9)


if __name__ == "__main__":
    main()
