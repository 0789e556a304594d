"""Which back end runs, and how it lives with threads and processes."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from ops.attention_oracle import problem
from ops.omp_oracle import assert_same, coherent
from unghost import _native, ops
from unghost._utils.errors import UnghostError, UnghostWarning
from unghost.ops import dispatch
from unghost.ops.omp import _MAX_GRAM_ATOMS

GPU = torch.device("cuda", 0)


def test_the_default_on_the_cpu_is_the_best_native_level():
    levels = [name for name in ops.backends() if name.startswith("cpu")]
    assert levels[-1] == "cpu-portable"
    assert ops.omp(*coherent(2, 5, 8)).backend == levels[0]
    # Torch's own detection keeps a broken check of ours from turning tests into skips.
    expected = {"AVX2": "cpu-avx2", "AVX512": "cpu-avx512"}
    assert expected.get(torch.backends.cpu.get_cpu_capability(), "cpu-portable") in levels


def test_other_devices_use_the_twin():
    assert dispatch.choose(None, torch.device("mps"), torch.float32) == "torch"


def test_an_override_does_not_skip_the_hardware_check(monkeypatch):
    monkeypatch.delitem(dispatch.CPU_LEVELS, "cpu-avx512", raising=False)
    with pytest.raises(UnghostError, match="cannot run on this CPU"):
        ops.omp(*coherent(2, 5, 8), backend="cpu-avx512")


@pytest.fixture
def fresh_cuda_checks():
    caches = (dispatch.why_no_cuda, dispatch._default_on_gpu)
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


BAGS = coherent(12, 0, 8)[0].view(2, 6, 8)
OPS = {
    "omp": partial(ops.omp, *coherent(2, 5, 8)),
    "semi_nmf": partial(ops.semi_nmf, BAGS, max_iter=2),
    "cross_attention": partial(ops.cross_attention, *problem()),
}


@pytest.mark.usefixtures("fresh_cuda_checks")
@pytest.mark.parametrize("first", OPS)
@pytest.mark.parametrize(("version", "cause"), [(None, "without CUDA"), ("13.0", "old driver")])
def test_a_gpu_without_kernels_warns_once_and_uses_the_twin(monkeypatch, first, version, cause):
    choose = dispatch.choose
    monkeypatch.setattr(dispatch, "choose", lambda name, _, dtype: choose(name, GPU, dtype))
    monkeypatch.setattr(_native, "CUDA_VERSION", version)
    monkeypatch.setattr(_native, "cuda_why_unusable", lambda _: "old driver", raising=False)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    with pytest.warns(UnghostWarning, match=cause) as caught:
        assert OPS[first]().backend == "torch"
    with warnings.catch_warnings(action="error"):
        assert [call().backend for call in OPS.values()] == ["torch"] * 3
    assert len(caught) == 1
    with pytest.raises(UnghostError, match=cause):
        OPS[first](backend="cuda")


@pytest.mark.usefixtures("fresh_cuda_checks")
@pytest.mark.parametrize("version", [None, "13.0"])
@pytest.mark.parametrize("capability", [(7, 0), (7, 5)])
def test_a_v100_or_t4_uses_the_twin_with_no_advice_to_rebuild(monkeypatch, version, capability):
    choose = dispatch.choose
    monkeypatch.setattr(dispatch, "choose", lambda name, _, dtype: choose(name, GPU, dtype))
    monkeypatch.setattr(_native, "CUDA_VERSION", version)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    with warnings.catch_warnings(action="error"):
        assert [call().backend for call in OPS.values()] == ["torch"] * 3
    with pytest.raises(UnghostError, match=r"sm_80 or newer; use the torch back end\.$"):
        OPS["omp"](backend="cuda")


def test_a_cuda_call_that_fails_raises():
    if _native.CUDA_VERSION is None:
        assert not hasattr(_native, "cuda_omp")
    else:
        with pytest.raises(RuntimeError, match="CUDA failed to query the device"):
            _native.cuda_omp_scratch_floats(1, 1, 1, 1, 1000)


def test_a_large_dictionary_gets_no_gram_matrix():
    assert ops.prepare_atoms(torch.ones(100, 2))._gram is not None
    assert ops.prepare_atoms(torch.ones(_MAX_GRAM_ATOMS + 1, 2))._gram is None


@pytest.mark.parametrize("batch", [1, 2, 50])
def test_the_thread_count_changes_nothing(batch):
    targets, atoms = coherent(batch, 1500, 100)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(ops.omp(targets, atoms))
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        assert_same(result, results[0])


def test_python_threads_can_share_a_dictionary():
    targets, atoms = coherent(64, 400, 100)
    prepared = ops.prepare_atoms(atoms)
    expected = ops.omp(targets, prepared)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: ops.omp(targets, prepared), range(16)):
            assert_same(result, expected)


# Per-target atoms need no matrix product: torch's own threads would hang in the child.
FORK = """
import os, signal, torch
from unghost import ops

torch.set_num_threads(2)
targets, atoms = torch.randn(16, 128), torch.randn(16, 300, 128)
expected = ops.omp(targets, atoms).support.tolist()
if os.fork() == 0:
    signal.alarm(30)
    os._exit(ops.omp(targets, atoms).support.tolist() != expected)
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_forked_child_can_use_threads():
    subprocess.run([sys.executable, "-c", FORK], check=True, timeout=120)


# In a process of its own: the failure is a use after free.
COMPILED = """
import sys, torch
from unghost import ops

targets, atoms = torch.randn(512, 600).T, torch.randn(512, 900).T  # the kernels get copies
def run(targets):
    dictionaries = (atoms, ops.prepare_atoms(atoms), [atoms[:9]] * len(targets))
    return torch.stack([ops.omp(targets + 1, each).residual for each in dictionaries])

imported = "torch._dynamo" in sys.modules
expected = run(targets)
assert imported == ("torch._dynamo" in sys.modules)
compiled = torch.compile(run, backend="aot_eager")
for _ in range(2):
    assert torch.equal(compiled(targets), expected)
"""


def test_torch_compile_changes_nothing():
    subprocess.run([sys.executable, "-c", COMPILED], check=True, timeout=300)
