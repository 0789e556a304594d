"""Run the CUDA back end of `unghost.ops` on CPU tensors, with the real kernels under ASan.

Inside `with emulated_cuda():`, `backend="cuda"` goes through the package's own Python and C++
launch code. Only csrc/bindings.cpp and the CUDA runtime are replaced.
"""

import ctypes
import hashlib
import os
import struct
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from unghost import _native
from unghost.ops import dispatch

HERE = Path(__file__).resolve().parent
CSRC = HERE.parents[1] / "csrc"
BUILDS = HERE.parents[1] / "build" / "simt"
STREAM = 0x57  # not the default stream, and a launch on any other fails

PROBLEMS = ["UnitRowsProblem", "OmpProblem", "SemiNmfProblem", "DescendProblem", "AttentionProblem"]
FUNCTIONS = [
    "cuda_unit_rows",
    "cuda_omp_scratch_floats",
    "cuda_omp",
    "cuda_semi_nmf",
    "cuda_descend",
    "cuda_attention_scratch_floats",
    "cuda_cross_attention",
]


class KernelFault(Exception):
    """ASan, UBSan, the scheduler or a launch check stopped a kernel."""


class Address(int):
    """A `data_ptr()` that remembers how far its tensor reaches."""

    def __new__(cls, tensor):
        address = super().__new__(cls, torch._C.TensorBase.data_ptr(tensor))
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        address.size = (last + 1) * tensor.element_size() if tensor.numel() else 0
        return address


def _flatten(value):
    if isinstance(value, tuple | list):
        return [x for item in value for x in _flatten(item)]
    return [getattr(value, "value", value)]  # an enum goes as its number


@cache
def _build():
    """Return the driver, compiled unless an earlier run did so from the same sources."""
    compiler = os.environ.get("CXX", "c++")
    command = [
        compiler,
        *["-std=c++17", "-O1", "-g1", "-ffp-contract=off"],
        *["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
        *(["-D_XOPEN_SOURCE", "-D_DARWIN_C_SOURCE"] if sys.platform == "darwin" else []),
        *[f"-I{HERE}", f"-I{CSRC}", str(HERE / "driver.cpp")],
    ]
    digest = hashlib.sha256(repr(command).encode())
    digest.update(subprocess.check_output([compiler, "--version"]))
    digest.update(subprocess.check_output([*command, "-E"]))
    driver = BUILDS / digest.hexdigest()[:16]
    if not driver.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILDS) as folder:  # another run may be building too
            subprocess.run([*command, "-o", f"{folder}/driver"], check=True)
            Path(folder, "driver").replace(driver)
    return driver


class Driver:
    """The process that tests/simt/driver.cpp builds into."""

    def __init__(self, log):
        self._log = log
        self._process = subprocess.Popen(
            [_build()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"},
        )

    def call(self, name, *arguments):
        flat = _flatten(arguments)
        request = [struct.pack("=32sq", name.encode(), len(flat))]
        arrays = []
        for value in flat:
            if isinstance(value, Address | bytes):
                data = value if isinstance(value, bytes) else ctypes.string_at(value, value.size)
                offset = 0 if isinstance(value, bytes) else value % 16  # UBSan checks alignment
                request += [struct.pack("=cqq", b"b", len(data), offset), data]
                arrays.append((value, data))
            elif isinstance(value, float):
                request.append(struct.pack("=cd", b"f", value))
            else:
                request.append(struct.pack("=cq", b"i", value or 0))  # a CPU's index is None
        self._process.stdin.write(b"".join(request))
        self._process.stdin.flush()

        (result,) = struct.unpack("=q", self._read(8))
        for address, before in arrays:
            after = self._read(len(before))
            if after != before:
                ctypes.memmove(address, after, len(after))
        return result

    def close(self):
        self._process.kill()
        self._process.communicate()

    def _read(self, size):
        data = self._process.stdout.read(size)
        if len(data) < size:
            self._process.wait()
            self._log.seek(0)
            raise KernelFault(self._log.read().decode(errors="replace"))
        return data


@contextmanager
def emulated_cuda(*, seed=1, shared_bytes=227 * 1024, without_barrier=("", 0)):
    """Make the emulator the CUDA back end, and the default one for float32.

    `seed` sets the order of threads. `without_barrier` is the file and line of a
    `__syncthreads()` or `__syncwarp()` to take out.
    """
    real_choose = dispatch.choose

    def choose(requested, device, dtype):
        if requested in ("cuda", None) and dtype is torch.float32:
            return "cuda"
        return real_choose(requested, device, dtype)

    with tempfile.TemporaryFile() as log, pytest.MonkeyPatch.context() as patch:
        driver = Driver(log)
        try:
            file, line = without_barrier
            driver.call("configure", seed, shared_bytes, STREAM, os.fsencode(file), line)
            patch.setattr(dispatch, "choose", choose)
            patch.setattr(torch.cuda, "device", nullcontext)
            patch.setattr(
                torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=STREAM)
            )
            patch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
            patch.setattr(torch.Tensor, "data_ptr", lambda tensor: Address(tensor))
            for name in PROBLEMS:
                patch.setattr(_native, name, lambda *fields: fields)
            for name in FUNCTIONS:
                patch.setattr(_native, name, partial(driver.call, name), raising=False)
            yield driver
        finally:
            driver.close()
