"""What only the emulator can show of the CUDA OMP kernel. tests/ops runs its properties."""

import pytest
import torch

from ops.omp_oracle import assert_is_omp, assert_same, coherent
from simt.emulator import STREAM, emulated_cuda
from unghost import ops


# Beside 256 bytes for reductions: the factor takes 240, the vectors 1,968 and the scores 608.
@pytest.mark.parametrize(
    "shared_bytes",
    [256, 496, 1104, 2464, 3071, 3072],
    ids=["nothing", "factor", "no-vectors", "no-scores", "one-byte-short", "exact-fit"],
)
def test_result_is_the_same_whatever_fits_in_shared_memory(shared_bytes):
    targets, atoms = coherent(7, 150, 70, seed=6)  # more targets than blocks, if scratch is used
    with emulated_cuda():
        expected = ops.omp(targets, atoms, max_atoms=6, max_cosine=0.85)
    with emulated_cuda(seed=2, shared_bytes=shared_bytes):
        assert_same(ops.omp(targets, atoms, max_atoms=6, max_cosine=0.85), expected)


@pytest.mark.parametrize("steps", [32, 33, 66])
def test_more_coefficients_than_a_warp_has_lanes(steps):
    targets, atoms = coherent(1, 70, 96, seed=9)
    with emulated_cuda():
        result = ops.omp(targets, [atoms], max_atoms=steps)
    assert_is_omp(result, targets, [atoms], max_atoms=steps)


def test_a_row_leaves_nothing_behind_for_the_blocks_next():
    targets, atoms = coherent(12, 20, 40, seed=7)
    dictionaries = [atoms, atoms[:0], targets, atoms[:2], torch.zeros(3, 40), targets[:6]] * 2
    for max_cosine in (None, 0.3):
        with emulated_cuda(shared_bytes=256):
            result = ops.omp(targets, dictionaries, max_atoms=4, max_cosine=max_cosine)
        assert_is_omp(result, targets, dictionaries, max_atoms=4, max_cosine=max_cosine)


def test_a_prepared_dictionary_outlives_the_launch_on_any_stream():
    targets, atoms = coherent(2, 20, 40, seed=8)
    recorded = {}
    with emulated_cuda(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "record_stream", lambda t, s: recorded.update({id(t): s}))
        prepared = ops.prepare_atoms(atoms)
        ops.omp(targets, prepared)
    assert recorded[id(prepared._rows)].cuda_stream == STREAM
    assert recorded[id(prepared._gram)].cuda_stream == STREAM
