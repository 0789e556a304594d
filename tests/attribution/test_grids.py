import math

import pytest
import torch

from support.slow_methods import gaussian_means
from unghost.attribution.grids import min_max, regrid, smooth


@pytest.mark.parametrize("sigma", [0.3, 1.1, 5])
@pytest.mark.parametrize("shape", [(1, 1), (1, 6), (5, 3), (14, 14)])
def test_it_is_scipys_filter_renormalised_at_the_edges(shape, sigma):
    maps = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    expected = torch.stack([gaussian_means(each, sigma) for each in maps])
    torch.testing.assert_close(smooth(maps, sigma), expected)


def test_fewer_centres_sit_in_the_middle_of_their_cells():
    # Two centres on four cells lie at 0.5 and 2.5; one centre on two rows weighs both alike.
    near, middle, far = (math.exp(-(distance**2) / 2) for distance in (0.5, 1.5, 2.5))
    maps = torch.tensor([[2.0, 0, 0, 0], [0, 0, 0, 0]])
    expected = torch.tensor([[near, far]]) / (2 * near + middle + far)
    torch.testing.assert_close(smooth(maps, 1, (1, 2)), expected)


def test_min_max_by_hand():
    maps = torch.tensor([[[1.0, 2], [3, 5]], [[-2, 0], [2, 6]]])
    expected = torch.tensor([[[0, 0.25], [0.5, 1]]] * 2)
    assert torch.equal(min_max(maps), expected)


def test_flat_and_non_positive_maps_become_zeros():
    maps = torch.tensor([[[0.0, 0]], [[3, 3]], [[-2, -1]], [[1, 1 + 1e-7]]])
    assert torch.equal(min_max(maps), torch.zeros(4, 1, 2))


@pytest.mark.parametrize("size", [(1, 1), (5, 3), (7, 11), (21, 21), (2, 9)])
@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (7, 7)])
def test_regridding_is_torchs_bilinear_interpolation(shape, size):
    maps = torch.randn(2, 3, *shape, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.interpolate(maps, size, mode="bilinear")
    torch.testing.assert_close(regrid(maps, size), expected)
