"""`unghost doctor` on a sound installation, and on ones broken on purpose."""

import json
import subprocess
import sys
from importlib import import_module, metadata
from types import SimpleNamespace

import pytest
import torch

from unghost import _native, ops
from unghost.ops import dispatch

KERNELS = ["omp", "semi_nmf", "cross_attention"]
LEVELS = [name for name in ops.backends() if name.startswith("cpu")]


@pytest.fixture
def examine(run_cli):
    def run():
        result = run_cli("doctor", "--json")
        report = json.loads(result.out)
        found = {each["name"]: SimpleNamespace(**each) for each in report["findings"]}
        problems = {name for name, each in found.items() if each.status == "problem"}
        assert (result.status, report["ok"]) == ((1, False) if problems else (0, True))
        assert all(found[name].advice for name in problems)
        return found, problems

    return run


def test_a_sound_installation(examine, run_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("UNGHOST_CACHE_DIR", str(tmp_path / "new" / "cache"))
    found, problems = examine()
    assert not problems
    assert found["torch"].value == torch.__version__
    assert f"cpu-{found['SIMD'].value}" == LEVELS[0]
    assert {f"{kernel} on {level}" for kernel in KERNELS for level in LEVELS} <= set(found)
    assert found["cache"].value == str(tmp_path / "new" / "cache")
    assert not (tmp_path / "new").exists()
    assert run_cli("doctor").out.endswith("No problems found.\n")


@pytest.mark.parametrize("factor", [1.001, torch.nan])
@pytest.mark.parametrize(
    ("kernel", "module", "function", "field"),
    [
        ("omp", "omp", "_pursue_natively", "coefficients"),
        ("semi_nmf", "semi_nmf", "_fit_natively", "atoms"),
        ("cross_attention", "attention", "_attend_natively", "heat"),
    ],
)
def test_a_wrong_answer_is_caught(examine, monkeypatch, kernel, module, function, field, factor):
    module = import_module(f"unghost.ops.{module}")
    real = getattr(module, function)

    def wrong_on_one_level(*arguments):
        result = real(*arguments)
        if arguments[-1] == "cpu-portable":
            getattr(result, field)[-1].mul_(factor)
        return result

    monkeypatch.setattr(module, function, wrong_on_one_level)
    expected = {f"{kernel} on cpu-portable"}
    if kernel == "cross_attention" and factor is torch.nan:  # 0.1% is within float16's rounding
        expected.add("float16 attention on cpu-portable")
    assert examine()[1] == expected


def test_a_kernel_that_raises_hides_no_other(run_cli, monkeypatch):
    monkeypatch.delattr(_native, "cpu_semi_nmf")
    result = run_cli("doctor")
    assert result.status == 1
    assert result.out.count("PROBLEM") == result.out.count("AttributeError") == len(LEVELS)
    assert "cross_attention on cpu-portable" in result.out


@pytest.mark.parametrize(("major", "status"), [(9, "problem"), (7, "note")])
def test_a_gpu_that_the_build_cannot_use(examine, monkeypatch, major, status):
    examine()  # libraries must not be imported under the pretence
    gpu = SimpleNamespace(name="Pretend", major=major, minor=0, total_memory=80 << 30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(_native, "CUDA_VERSION", None)
    monkeypatch.setattr(dispatch, "why_no_cuda", dispatch.why_no_cuda.__wrapped__)
    found, _ = examine()
    assert found["cuda:0"].value == f"Pretend, sm_{major}0, 80 GiB"
    assert found["kernels on cuda:0"].status == status
    assert ("UNGHOST_CUDA=ON" in str(found["kernels on cuda:0"].advice)) == (major == 9)


def test_missing_and_old_packages(examine, monkeypatch):
    examine()
    real = metadata.version

    def version(name):
        if name == "nltk":
            raise metadata.PackageNotFoundError(name)
        return "0.1" if name in ("safetensors", "h5py") else real(name)

    monkeypatch.setattr(metadata, "version", version)
    found, problems = examine()
    assert problems == {"dependencies"}
    assert "safetensors is 0.1" in found["dependencies"].value
    assert "[wordnet]" in found["extra wordnet"].advice
    assert "h5py is 0.1" in found["extra imagenet-seg"].value


def test_a_cache_that_cannot_be_written(examine, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("UNGHOST_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert examine()[1] == {"cache"}


@pytest.mark.parametrize(("module", "survivor"), [("torch", "SIMD"), ("unghost._native", "cpu")])
def test_a_module_that_does_not_import(module, survivor):
    script = f"import sys; sys.modules[{module!r}] = None; import unghost.__main__"
    command = [sys.executable, "-c", script, "doctor", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    statuses = {each["name"]: each["status"] for each in json.loads(result.stdout)["findings"]}
    assert result.returncode == 1
    assert (statuses[module], statuses["kernels"], statuses[survivor]) == ("problem", "note", "ok")
