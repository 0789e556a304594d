import pytest
import torch


@pytest.fixture(autouse=True)
def _poison_new_tensors(monkeypatch):
    def new_poisoned(tensor, *size, **options):
        result = torch._C.TensorBase.new_empty(tensor, *size, **options)
        return result.fill_(torch.nan if result.is_floating_point() else -7)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_poisoned)
