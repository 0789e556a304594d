"""Time ops.cross_attention against torch at SD2's shapes: `python bench/attention.py`."""

import argparse
import os

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.profiler import ProfilerActivity, profile

from timing import machine, medians
from unghost import ops

SHAPES = [(4096, 5), (1024, 10), (256, 20)]  # queries and heads
TOKENS, DIM, DISTRACTORS = 77, 64, 100
TARGET = slice(5, 7)
LEAST_RATIO = 1.3


def explicit(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output and the heat the usual way, from all the probabilities."""
    probabilities = (q @ (k * DIM**-0.5).mT).softmax(3)
    return probabilities @ v, probabilities[..., TARGET].mean((1, 3))


def check(result: ops.AttentionResult, q: Tensor, keys: Tensor, v: Tensor) -> None:
    """Exit unless `result` is attention over `keys`."""
    expected = explicit(q.double(), keys.double(), v.double())
    for actual, wanted in zip((result.output, result.heat), expected, strict=True):
        if not (actual - wanted).abs().max() <= 1e-4 * wanted.abs().max():
            raise SystemExit(f"{result.backend} gave a wrong answer.")


def scratch_bytes(*arguments: Tensor, backend: str) -> int:
    """Return what one call without OSP allocates, less its results."""
    q, k, v, targets = arguments
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        result = ops.cross_attention(q, k, v, targets, backend=backend)
    taken: int = sum(max(event.self_cpu_memory_usage, 0) for event in run.events() or [])
    return taken - result.output.nbytes - result.heat.nbytes - result.keys.nbytes


def compare(queries: int, heads: int, backend: str) -> float:
    """Print one row, and return how much faster the op does what `explicit` does."""
    generator = torch.Generator().manual_seed(0)
    q, k, v, distractors = (
        torch.randn(1, rows, heads, DIM, generator=generator).transpose(1, 2)
        for rows in (queries, TOKENS, TOKENS, DISTRACTORS)
    )
    targets = torch.zeros(1, TOKENS, dtype=torch.bool)
    targets[:, TARGET] = True

    def attend(keys: Tensor | None) -> ops.AttentionResult:
        return ops.cross_attention(q, k, v, targets, keys, backend=backend)

    check(attend(None), q, k, v)
    twin = ops.cross_attention(q.double(), k.double(), v.double(), targets, distractors)
    check(attend(distractors), q, twin.keys, v)
    seconds = medians(
        {
            "plain": lambda: attend(None),
            "osp": lambda: attend(distractors),
            "explicit": lambda: explicit(q, k, v),
            "sdpa": lambda: scaled_dot_product_attention(q, k, v),
        },
        rounds=15,
        calls=2,
    )
    ratio = seconds["explicit"] / seconds["plain"]
    scratch = scratch_bytes(q, k, v, targets, backend=backend)
    probabilities = heads * queries * TOKENS * q.itemsize
    cells = [
        f"{queries} x {heads}",
        *(f"{value * 1e3:.3f} ms" for value in seconds.values()),
        *(
            f"{seconds[peer] / seconds['plain']:.2f}x, {seconds[peer] / seconds['osp']:.2f}x"
            for peer in ("explicit", "sdpa")
        ),
        f"{scratch / 1e6:.2f} MB",
        f"{probabilities / 1e6:.2f} MB",
    ]
    print_row(cells)
    return ratio


def print_row(cells: list[str]) -> None:
    """Print `cells` in columns."""
    print("".join(f"{cell:>14}" for cell in cells))


def main() -> None:
    """Run the benchmark."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler writes into the table
    on_cpu = [name for name in ops.backends() if name.startswith("cpu")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=on_cpu, default=on_cpu[0])
    backend = parser.parse_args().backend
    print(f"{machine()}\n{TOKENS} keys, d = {DIM}; OSP: 2 tokens, 8 of {DISTRACTORS} distractors")
    print(f"\n{backend}, float32. The peers do no OSP; ratios: without it, with it")
    times = ["op", "op with OSP", "explicit", "SDPA, no heat"]
    print_row(["N x heads", *times, "vs explicit", "vs SDPA", "scratch", "probabilities"])
    lowest = min(compare(queries, heads, backend) for queries, heads in SHAPES)
    verdict = "met" if lowest >= LEAST_RATIO else "MISSED"
    print(f"The aim of {LEAST_RATIO}x the explicit softmax, for equal work, is {verdict}.")


if __name__ == "__main__":
    main()
