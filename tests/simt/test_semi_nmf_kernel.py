"""What only the emulator can show of the CUDA Semi-NMF kernels. tests/ops runs their properties."""

import pytest
import torch

from ops.semi_nmf_oracle import assert_near, ding, residuals
from simt.emulator import STREAM, emulated_cuda
from unghost import _native, ops


def check(size, dim, rank, **emulation):
    bag, labels, _ = residuals(size, dim, rank=rank)
    with emulated_cuda(**emulation):
        fit = ops.semi_nmf([bag], rank, init=[labels], max_iter=2, backend="cuda")
    codes, atoms = ding(bag, labels, rank, 2)
    assert_near(fit.codes[0], codes, 1e-4)
    assert_near(fit.atoms[0], atoms, 1e-4)


@pytest.mark.parametrize("shape", [(1100, 4, 2), (36, 40, 34)], ids=["tiles", "atoms"])
def test_more_than_a_warp_has_lanes(shape):
    check(*shape)


def test_one_call_runs_many_bags_and_iterations():
    calls = []
    with emulated_cuda(), pytest.MonkeyPatch.context() as patch:
        run = _native.cuda_semi_nmf
        patch.setattr(_native, "cuda_semi_nmf", lambda *call: calls.append(run(*call)))
        fit = ops.semi_nmf(residuals(12, 8)[0].view(3, 4, 8), max_iter=5, tol=0)
    assert (len(calls), fit.iterations.tolist()) == (1, [5, 5, 5])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_descent_ends_on_a_row_that_is_not_finite(bad):
    """In a CUDA graph, nothing checks the rows."""
    slopes, codes = torch.tensor([[bad, 1, bad], [2, -1, 3]]), torch.zeros(2, 3)
    gram = torch.eye(3)
    with emulated_cuda() as driver:
        problem = (slopes.data_ptr(), gram.data_ptr(), 0, codes.data_ptr(), 2, 3, 1 << 30, 1e-4)
        driver.call("cuda_descend", problem, 0, STREAM)
    assert codes[1].tolist() == [2, 0, 3]
