"""For .ci/sanitize: prove that the sanitizers watch the module, then run the ops' tests on it."""

import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from unghost import _native, ops

# The first two run on the emulator, which has its own sanitizers. The rest add no native code.
LEFT_OUT = ["simt", "test_capture.py", "[torch]", "[torch-", "torch_compile"]
SELECTION = " and ".join(f"not {keyword}" for keyword in LEFT_OUT)


def report_of_an_overrun() -> str:
    """What a child prints when a kernel is told that a tensor has a row more than it has."""
    source, result = torch.ones(3, 16), torch.ones(2, 16)
    problem = _native.UnitRowsProblem(source.data_ptr(), result.data_ptr(), 3, 16, 16)
    with tempfile.TemporaryFile("w+") as report:
        if (child := os.fork()) == 0:
            os.dup2(report.fileno(), 2)
            _native.cpu_unit_rows(problem, _native.Isa.PORTABLE, 1)
            os._exit(0)
        os.waitpid(child, 0)
        report.seek(0)
        return report.read()


def main() -> int:
    module = Path(_native.__file__)
    if b"__ubsan_handle_add_overflow_abort" not in module.read_bytes():
        sys.exit(f"{module} was not built with UBSan, or recovers from its errors.")
    if "heap-buffer-overflow" not in report_of_an_overrun():
        sys.exit(f"ASan did not see {module} write past the end of a tensor.")
    print(f"Sanitized: {module}, with {', '.join(ops.backends())}")
    # A sanitizer's report would die with pytest's usual capture of the file descriptors.
    return pytest.main(["tests/ops", "--capture=sys", "-q", "-k", SELECTION, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
