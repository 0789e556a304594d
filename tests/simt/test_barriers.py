"""The kernels pass in several orders of threads, and fail without any one of their barriers."""

import re

import pytest
import torch

from ops.omp_oracle import assert_is_omp, coherent
from simt import test_attention_kernel, test_semi_nmf_kernel
from simt.emulator import CSRC, KernelFault, emulated_cuda
from unghost import ops

SEEDS = (1, 2, 3)


def omp(**emulation):
    targets, atoms = coherent(3, 150, 140, seed=5)
    options = {"max_atoms": 6, "max_cosine": 0.82}
    with emulated_cuda(**emulation):
        for dictionary in (atoms, [atoms, atoms[:40], atoms[70:]]):
            assert_is_omp(ops.omp(targets, dictionary, **options), targets, dictionary, **options)


def semi_nmf(**emulation):
    for shape in [(40, 270, 2), (36, 70, 3)]:
        test_semi_nmf_kernel.check(*shape, **emulation)


def attention(**emulation):
    arguments = test_attention_kernel.inputs(torch.float16, 40, queries=40)
    for mode in test_attention_kernel.MODES:
        test_attention_kernel.check(arguments | {"mode": mode}, **emulation)


# By folder of csrc. A barrier in any other folder fails its test until it has an entry.
EXERCISES = {"common": omp, "omp": omp, "semi_nmf": semi_nmf, "attention": attention}
BARRIERS = [
    pytest.param(path, number, id=f"{path.relative_to(CSRC)}:{number}")
    for path in sorted(CSRC.glob("*/*.cu*"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if re.search(r"__sync(threads|warp)\(\)", line)
]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("exercise", [omp, semi_nmf, attention])
def test_passes_with_every_barrier(exercise, seed):
    assert BARRIERS
    exercise(seed=seed)


@pytest.mark.parametrize(("path", "line"), BARRIERS)
def test_fails_without_any_one_barrier(path, line):
    exercise = EXERCISES[path.parent.name]
    with pytest.raises((AssertionError, KernelFault)):  # noqa: PT012
        for seed in SEEDS:
            exercise(seed=seed, without_barrier=(path, line))
