import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from unghost.models import runtime
from unghost.models.vit.layers import Linear
from unghost.ops import matmul
from unghost.ops.matmul import row_products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")


class Calls(TorchDispatchMode):
    onednn = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.onednn += "mkldnn" in str(func)
        return func(*args, **(kwargs or {}))


@pytest.fixture
def layer(monkeypatch):
    monkeypatch.setattr(matmul, "is_faster", lambda: True)
    torch.manual_seed(0)
    return torch.nn.Linear(300, 260)


@pytest.mark.parametrize("shape", [(40, 300), (3, 20, 300), (2, 3, 7, 300)])
@pytest.mark.parametrize("strided", [False, True])
def test_onednn_matches_float64(layer, shape, strided):
    x = torch.randn(*shape[::-1]).permute(*reversed(range(len(shape))))
    x = x if strided else x.contiguous()
    with torch.no_grad():
        expected = x.double() @ layer.weight.double().T
        with Calls() as calls, runtime.fast_linear_layers(x.device):
            with_bias, without = layer(x), matmul.linear(x, layer.weight)
        assert calls.onednn == 2
        torch.testing.assert_close(without, expected.float())
        torch.testing.assert_close(with_bias, (expected + layer.bias).float())


@pytest.mark.parametrize("shape", [(40, 130), (3, 20, 130)])
@pytest.mark.usefixtures("layer")
def test_pull_backs_through_onednn_match_autograd(shape):
    fused = torch.nn.Linear(600, 260)
    second_half = Linear.of(fused).split(2)[1]
    grad, x = torch.randn(shape), torch.zeros(*shape[:-1], 600, requires_grad=True)
    with torch.no_grad(), Calls() as calls:
        pulled = second_half.pull_back(grad)
    assert calls.onednn == 1
    torch.testing.assert_close(pulled, torch.autograd.grad(fused(x)[..., 130:], x, grad)[0])


@pytest.mark.parametrize(("precision", "expected_calls"), [("highest", 1), ("medium", 0)])
def test_the_ops_products_keep_full_precision(layer, precision, expected_calls):
    x, weight, before = (
        torch.randn(40, 300),
        layer.weight.detach(),
        torch.get_float32_matmul_precision(),
    )
    torch.set_float32_matmul_precision(precision)
    try:
        with Calls() as calls:
            products = row_products(x, weight)
    finally:
        torch.set_float32_matmul_precision(before)
    assert calls.onednn == expected_calls
    torch.testing.assert_close(products, (x.double() @ weight.double().T).float())


def test_gradients_and_autocast_stay_with_torch(layer):
    x = torch.randn(40, 300, requires_grad=True)
    with runtime.fast_linear_layers(x.device):
        layer(x).sum().backward()
        with torch.no_grad(), torch.autocast("cpu"):
            assert layer(x).dtype is torch.bfloat16
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand(40, -1))
