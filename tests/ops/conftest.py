"""The `backend` fixture: each test that takes it runs on every back end at hand."""

from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch

from ops.attention_oracle import on_cpu
from simt.emulator import emulated_cuda
from unghost import ops

NATIVE = ["cpu-portable", "cpu-avx2", "cpu-avx512", "simt", "cuda"]


@dataclass(frozen=True)
class Backend:
    name: str
    device: str
    emulated: bool

    def move(self, value):
        if isinstance(value, list):
            return [self.move(item) for item in value]
        return value.to(self.device) if isinstance(value, torch.Tensor) else value

    def omp(self, targets, atoms, **options):
        result = ops.omp(self.move(targets), self.move(atoms), backend=self.name, **options)
        assert result.backend == self.name
        return result

    def semi_nmf(self, bags, rank=2, **options):
        result = ops.semi_nmf(self.move(bags), rank, backend=self.name, **options)
        assert result.backend == self.name
        return result

    def attend(self, *arguments, **options):
        options = {name: self.move(value) for name, value in options.items()}
        result = ops.cross_attention(*map(self.move, arguments), backend=self.name, **options)
        q = arguments[0]  # wide float32 heads exceed the shared memory of some real GPUs
        wide = self.device == "cuda" and q.dtype is torch.float32 and q.shape[3] > 128
        assert result.backend == self.name or wide
        return on_cpu(result)

    def encode(self, bags, atoms, **options):
        return ops.semi_nmf_encode(self.move(bags), self.move(atoms), backend=self.name, **options)


def _backend(kind, monkeypatch):
    if kind == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if kind.startswith("cpu-avx") and kind not in ops.backends():
        pytest.skip("this CPU lacks the instruction set")

    def new_poisoned(tensor, *size, **options):
        result = torch._C.TensorBase.new_empty(tensor, *size, **options)
        return result.fill_(torch.nan if result.is_floating_point() else -7)

    # Outputs and scratch that a kernel forgets to write must not pass by luck.
    monkeypatch.setattr(torch.Tensor, "new_empty", new_poisoned)
    emulated = kind == "simt"
    with emulated_cuda() if emulated else nullcontext():
        yield Backend("cuda" if emulated else kind, "cuda" if kind == "cuda" else "cpu", emulated)


@pytest.fixture(params=["torch", *NATIVE])
def backend(request, monkeypatch):
    yield from _backend(request.param, monkeypatch)


@pytest.fixture(params=NATIVE)
def native(request, monkeypatch):
    yield from _backend(request.param, monkeypatch)
