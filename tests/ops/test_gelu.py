import pytest
import torch
import torch.nn.functional as F

from unghost.ops import dispatch
from unghost.ops.gelu import tanh_gelu_


@pytest.mark.parametrize("level", dispatch.CPU_LEVELS)
@pytest.mark.parametrize("count", [0, 1, 7, 33, 100_003])
def test_it_is_torchs_in_float64_and_stays_within_its_tensor(level, count):
    around = torch.linspace(-12, 12, count + 2)
    expected = F.gelu(around.double(), approximate="tanh")
    expected[[0, -1]] = around[[0, -1]].double()
    tanh_gelu_(around[1:-1], level)
    torch.testing.assert_close(around.double(), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("level", dispatch.CPU_LEVELS)
def test_extremes(level):
    values = torch.tensor([0, 1e-30, -1e30, 1e30, torch.inf, torch.nan])
    expected = torch.tensor([0, 5e-31, 0, 1e30, torch.inf, torch.nan])
    torch.testing.assert_close(
        tanh_gelu_(values, level), expected, atol=0, rtol=1e-6, equal_nan=True
    )


def test_what_the_kernel_cannot_take_goes_to_torch():
    for values in (torch.randn(5, 3).T, torch.randn(9)[::2], torch.randn(4).double()):
        expected = F.gelu(values, approximate="tanh")
        torch.testing.assert_close(tanh_gelu_(values), expected)
