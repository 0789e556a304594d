"""Time each kernel beside its twin and its aim, after checking its answer."""

import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ops.attention_oracle import assert_attends, assert_close, on_cpu, problem
from ops.gpu import BACKEND, DEVICE, ON_GPU, bags_and_labels, capture, runtime
from ops.omp_oracle import assert_is_omp, coherent
from unghost import ops

Call = Callable[[], object]
Row = tuple[str, str, str, str, str, bool | None]  # as in HEADER
HEADER = ["Work", "Measured", "Torch twin", "Against", "Aim", "Met"]

_CALLS_PER_GRAPH = 10  # or a short kernel's time would be that of launching the graph


def seconds(call: Call, rounds: int = 15) -> float:
    """Return the median time between CUDA events around `call`, after one call to warm up."""
    call()
    return statistics.median(_time(call) for _ in range(rounds if ON_GPU else 1))


def _time(call: Call) -> float:
    if not ON_GPU:
        began = time.perf_counter()
        call()
        return time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def replayed_seconds(call: Call) -> float:
    """Return the time of `call` in a graph, which leaves out Python and the checks' waits."""
    _, replay = capture(lambda: [call() for _ in range(_CALLS_PER_GRAPH)])
    return seconds(replay) / _CALLS_PER_GRAPH


def ms(duration: float) -> str:
    return f"{duration * 1e3:.3f} ms"


def omp_rows() -> Iterator[Row]:
    batch, size, dim, steps = (5000, 1024, 256, 32) if ON_GPU else (20, 64, 48, 4)
    targets, atoms = coherent(batch, size, dim)
    call = partial(ops.omp, targets.to(DEVICE), atoms.to(DEVICE), max_atoms=steps, backend=BACKEND)
    some, result = slice(None, None, batch // 20), call()
    fields = (result.residual, result.support, result.coefficients, result.stop)
    sample = ops.OMPResult(*(field[some].cpu() for field in fields), result.backend)
    assert_is_omp(sample, targets[some], atoms, max_atoms=steps, near_ties=2)

    work = f"OMP: {batch:,} targets, {size:,} atoms, d = {dim}, {steps} steps"
    ours, twin = seconds(call), seconds(partial(call, backend="torch"), 3)
    yield work, ms(ours), ms(twin), f"{twin / ours:.1f}x the twin", "3 ms", ours <= 3e-3
    yield "OMP: the same, in a graph", ms(replayed_seconds(call)), "", "", "", None


def semi_nmf_rows() -> Iterator[Row]:
    # 524 MB in one chunk: several times the L2 cache of any GPU so far.
    count, size, dim, steps = (40, 1600, 2048, 40) if ON_GPU else (2, 70, 64, 4)
    bags, labels = bags_and_labels(count, size, dim, device=DEVICE)
    if ON_GPU and bags.nbytes < 3 * torch.cuda.get_device_properties(0).L2_cache_size:
        raise RuntimeError("The bags would be read from this GPU's L2 cache; enlarge them.")
    bandwidth = 2 * bags.nbytes / seconds(partial(torch.empty_like(bags).copy_, bags))
    yield "Copy, counting bytes read and written", f"{bandwidth / 1e9:.0f} GB/s", "", "", "", None

    call = partial(ops.semi_nmf, bags, init=labels, tol=0, backend=BACKEND)
    fit = call(max_iter=3)
    exact = ops.semi_nmf(bags[-1:].cpu().double(), init=labels[-1:].cpu(), max_iter=3, tol=0)
    assert_close(fit.codes[-1:].cpu(), exact.codes, 1e-4)
    assert_close(fit.atoms[-1:].cpu(), exact.atoms, 1e-4)

    def iteration(more: int, rounds: int, backend: str) -> float:
        """A difference, which leaves out the checks and the start."""
        few = more // 4  # enough to hide the host's work behind the device's in both calls
        short, long = (partial(call, max_iter=n, backend=backend) for n in (few, few + more))
        return (seconds(long, rounds) - seconds(short, rounds)) / more

    ours, twin = iteration(steps, 9, BACKEND), iteration(4, 3, "torch")
    share = bags.nbytes / ours / bandwidth
    work = f"Semi-NMF: an iteration on {count} bags of {size:,} x {dim:,}, rank 2"
    against = f"{bags.nbytes / ours / 1e9:.0f} GB/s, {share:.0%} of copy"
    yield work, ms(ours), ms(twin), against, "60% of copy", share >= 0.6


def explicit(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output and two tokens' heat the usual way, from all the probabilities."""
    probabilities = (q @ (k * q.shape[3] ** -0.5).mT).softmax(3)
    return probabilities @ v, probabilities[..., 5:7].mean((1, 3))


def attention_rows(queries: int, heads: int, dtype: torch.dtype) -> Iterator[Row]:
    queries, heads = (queries, heads) if ON_GPU else (queries // 64, heads // 5)
    q, k, v, targets, distractors = problem(2, heads, queries, 77, 64, 100, dtype)
    targets[:] = False
    targets[:, 5:7] = True
    moved = [tensor.to(DEVICE) for tensor in (q, k, v, targets, distractors)]
    twin_keys = ops.cross_attention(q.double(), k.double(), v.double(), targets, distractors).keys
    peers = (explicit, scaled_dot_product_attention)
    softmax, fused = (replayed_seconds(partial(peer, *moved[:3])) for peer in peers)

    for name, arguments, keys in [("plain", moved[:4], k), ("with OSP", moved, twin_keys)]:
        call = partial(ops.cross_attention, *arguments, backend=BACKEND)
        assert_attends(on_cpu(call()), q, keys, v, targets)
        ours, twin = replayed_seconds(call), seconds(partial(call, backend="torch"), 3)
        yield (
            f"Attention: {queries:,} x {heads}, {str(dtype).removeprefix('torch.')}, {name}",
            f"{ms(ours)} ({ms(seconds(call))} outside a graph)",
            ms(twin),
            f"{softmax / ours:.1f}x explicit's speed, {ours / fused:.1f}x SDPA's time",
            "3x, 1.5x",
            softmax >= 3 * ours and ours <= 1.5 * fused,
        )


def print_table() -> bool:
    """Return whether every answer was right. Rows appear at once, as time may run out."""
    groups = [omp_rows(), semi_nmf_rows()]
    for dtype in (torch.float16, torch.float32):
        groups += [attention_rows(*shape, dtype) for shape in [(4096, 5), (1024, 10), (256, 20)]]
    print(f"| {' | '.join(HEADER)} |\n{'| --- ' * len(HEADER)}|")
    failures = []
    for rows in groups:
        try:
            for work, measured, twin, against, aim, met in rows:
                verdict = {True: "yes", False: "NO", None: ""}[met]
                cells = [work, measured, twin, against, aim, verdict]
                if not ON_GPU:
                    cells = [work, "unmeasured", "", "", aim, ""]
                print(f"| {' | '.join(cells)} |")
            runtime.synchronize()
        except (AssertionError, RuntimeError, ValueError):  # the other kernels may be sound
            failures.append(traceback.format_exc())
    for failure in failures:
        print(f"\n{failure}")
    return not failures
