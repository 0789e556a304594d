"""The kernels against float64, over awkward shapes, strides and dtypes.

This folder needs only torch and unittest. Without a GPU it runs on the CPU kernels.
It has no __init__.py, which would hide NVIDIA's `cuda` package from torch.
"""

from itertools import product
from unittest import TestCase

import torch

from ops.attention_oracle import assert_attends, assert_close, expected_keys, on_cpu, problem
from ops.gpu import BACKEND, DEVICE, bags_and_labels
from ops.omp_oracle import assert_is_omp, assert_same, coherent
from unghost import UnghostError, ops

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
MODES = ["omp", "sequential"]
VIEWS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "unaligned": lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    "stepped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "negated": lambda x: torch._neg_view(-x),
}


def check_omp(targets, atoms, view=lambda x: x, **options):
    ragged = isinstance(atoms, list)
    moved = [view(part.to(DEVICE)) for part in atoms] if ragged else view(atoms.to(DEVICE))
    given = view(targets.to(DEVICE))
    result = ops.omp(given, moved, backend=BACKEND, **options)
    assert_is_omp(result, targets, atoms, near_ties=1 + len(targets) // 50, **options)
    assert_same(ops.omp(given, ops.prepare_atoms(moved), backend=BACKEND, **options), result)


def check_semi_nmf(bags, labels, rank, view=lambda x: x):
    options = {"init": labels, "max_iter": 2, "tol": 0, "l1": 0.1}
    moved, exact = [view(bag.to(DEVICE)) for bag in bags], [bag.double() for bag in bags]
    fit, twin = (
        ops.semi_nmf(moved, rank, backend=BACKEND, **options),
        ops.semi_nmf(exact, rank, **options),
    )
    assert_close(torch.cat(fit.codes).cpu(), torch.cat(twin.codes), 1e-4)
    assert_close(fit.atoms.cpu(), twin.atoms, 1e-4)
    assert_close(fit.loss.cpu(), twin.loss, 1e-3)
    codes = ops.semi_nmf_encode(moved, fit.atoms, max_iter=5, tol=0, backend=BACKEND)
    expected = ops.semi_nmf_encode(exact, fit.atoms.cpu(), max_iter=5, tol=0)
    assert_close(torch.cat(codes).cpu(), torch.cat(expected), 1e-4)


def check_attention(arguments, view=lambda x: x, **options):
    q, k, v, targets, distractors = arguments
    words = torch.stack([targets, ~targets], 1)
    moved = [view(x.to(DEVICE)) if x.ndim == 4 else x.to(DEVICE) for x in arguments]
    result = ops.cross_attention(*moved, heat_tokens=words.to(DEVICE), backend=BACKEND, **options)
    assert_attends(on_cpu(result), q, expected_keys(k, targets, distractors, **options), v, words)
    wide = q.dtype is torch.float32 and q.shape[3] > 128  # beyond some GPUs' shared memory
    assert result.backend == BACKEND or wide


class Small(TestCase):
    """Every kernel, in little time: compute-sanitizer runs these."""

    def test_omp(self):
        targets, atoms = coherent(3, 150, 140)
        check_omp(targets, atoms, max_atoms=4, max_cosine=0.82)
        check_omp(targets, [atoms[:40], atoms[:0], atoms[70:]], max_atoms=4)

    def test_omp_beyond_shared_memory(self):
        check_omp(*coherent(1, 4, 20_001, cosine=0), max_atoms=3)

    def test_semi_nmf(self):
        for size, dim, rank in [(41, 270, 2), (5, 4100, 2), (37, 70, 3)]:
            with self.subTest(size=size, dim=dim, rank=rank):
                check_semi_nmf(*bags_and_labels(2, size, dim, rank), rank)

    def test_attention(self):
        for dtype, mode in product(DTYPES, MODES):
            with self.subTest(dtype=str(dtype), mode=mode):
                check_attention(problem(1, 2, 21, 77, 40, 6, dtype), max_atoms=2, mode=mode)


class Shapes(TestCase):
    def test_omp(self):
        for shape in [(1, 1, 3), (5, 33, 31), (700, 257, 65), (9, 1025, 513), (2, 60_000, 9)]:
            with self.subTest(shape=shape):
                check_omp(*coherent(*shape, cosine=0), max_atoms=6)

    def test_omp_for_many_steps_on_coherent_atoms(self):
        check_omp(*coherent(8, 300, 200, cosine=0.99), max_atoms=70)

    def test_omp_with_a_dictionary_each(self):
        targets, atoms = coherent(7, 7 * 45, 50)
        check_omp(targets, atoms.view(7, 45, 50))

    def test_semi_nmf(self):
        shapes = [(9, 5, 1), (75, 291, 2), (17_000, 5, 2), (9, 4096, 2), (9, 8200, 2), (90, 99, 34)]
        for size, dim, rank in shapes:
            with self.subTest(size=size, dim=dim, rank=rank):
                bags, labels = bags_and_labels(2, size, dim, rank)
                check_semi_nmf([bags[0], bags[1, 3:]], [labels[0], labels[1, 3:]], rank)

    def test_attention(self):
        shapes = [(1, 1, 1, 1, 5), (3, 2, 17, 9, 13), (1, 1, 1031, 80, 64), (2, 3, 130, 77, 160)]
        for shape, dtype in product([*shapes, (2, 150, 3, 4, 8)], DTYPES):
            with self.subTest(shape=shape, dtype=str(dtype)):
                check_attention(problem(*shape, 7, dtype), max_atoms=2, beta=0.8)

    def test_strides_and_half_types(self):
        targets, atoms = coherent(5, 20, 36)
        bags, labels = bags_and_labels(2, 21, 36)
        for name, dtype in product(VIEWS, DTYPES):
            with self.subTest(view=name, dtype=str(dtype)):
                check_omp(targets.to(dtype), atoms.to(dtype), VIEWS[name], max_atoms=3)
                check_semi_nmf(bags.to(dtype), labels, 2, VIEWS[name])
                check_attention(problem(dtype=dtype), VIEWS[name], max_atoms=2)

    def test_nan_is_refused(self):
        rows = torch.ones(300, 33, device=DEVICE)
        rows[-1, -1] = torch.nan
        with self.assertRaisesRegex(UnghostError, "atoms holds NaN"):  # noqa: PT027
            ops.omp(rows[:1], rows)
