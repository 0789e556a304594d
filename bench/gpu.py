"""Build, test and time the CUDA kernels and a run: `python bench/gpu.py`. See docs/gpu.md."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from gpu_process import ROOT, Command, Finished, StageError, find_tool, run, run_together

SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
OPS_TESTS_NEED = ("pytest", "numpy", "scipy", "sklearn")
RUN_NEEDS = ("transformers", "sentencepiece", "PIL", "tifffile", "pyarrow", "pycocotools", "xxhash")
RUN_NEEDS += ("braceexpand", "fsspec", "platformdirs", "tqdm")
REHEARSED_CAPABILITY = (9, 0)
CHILD_VARIABLES = {
    "PYTHONUNBUFFERED": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONOPTIMIZE": "",  # the checks are asserts
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "4"),  # the oracles' tensors are tiny
}


@dataclass(frozen=True)
class Stages:
    """Each stage takes its deadline, and returns its outcome or raises `StageError`."""

    folder: Path
    capabilities: list[tuple[int, int]]  # of the GPUs; empty in a rehearsal

    def build(self, deadline: float) -> str:
        from gpu_build import build, find_nvcc, kernel_resources

        targets = self.capabilities or ([REHEARSED_CAPABILITY] if find_nvcc() else [])
        kernels = kernel_resources(build(self.folder, targets, deadline))
        if not targets:
            return "passed, without CUDA: nvcc was not found"
        if not kernels:
            return "passed; ptxas reported no kernel, as when none has changed"
        print_table(["Kernel", "For", "Registers", "Stack bytes", "Spilled bytes"], kernels)
        spilling = sum(kernel[-1] != "0" for kernel in kernels)
        return f"passed; {spilling} of {len(kernels)} kernels spill registers"

    def cuda_tests(self, deadline: float) -> str:
        return f"passed: {self._run('cuda-tests', deadline).output.splitlines()[-1]}"

    def timing(self, stage: str, deadline: float) -> str:
        output = self._run(stage, deadline).output
        print(output, end="")
        if not self.capabilities:
            return "passed; nothing was measured"
        return f"passed; aims: {output.count('| yes |')} met, {output.count('| NO |')} missed"

    def whole_run(self, deadline: float) -> str:
        if missing := [name for name in RUN_NEEDS if find_spec(name) is None]:
            return f"not run: it needs {', '.join(missing)}"
        return self.timing("run", deadline)

    def ops_tests(self, deadline: float) -> str:
        if missing := [name for name in OPS_TESTS_NEED if find_spec(name) is None]:
            return f"not run: it needs {', '.join(missing)}"
        return f"passed: {self._run('ops-tests', deadline).output.splitlines()[-1]}"

    def sanitizer(self, deadline: float) -> str:
        if not self.capabilities:
            self._run("small-tests", deadline)
            return "not run: it needs a GPU. Its tests passed without it"
        if (sanitizer := find_tool("compute-sanitizer")) is None:
            return "not run: compute-sanitizer was not found"
        # Torch probes with calls that fail on purpose, and our own calls are checked.
        options = ["--error-exitcode", "9", "--report-api-errors", "no"]
        options += ["--launch-timeout", "0"]  # importing torch can outlast the default
        usage = run([sanitizer, "--help"], self.folder / "sanitizer-help.log", deadline).output
        only = "--kernel-name" if "--kernel-name" in usage else "--kernel-regex"
        options += [only, "kns=unghost"]
        tests = self._command("small-tests")
        commands = {
            self.folder / f"{tool}.log": [sanitizer, "--tool", tool, *options, *tests]
            for tool in SANITIZER_TOOLS
        }
        # Inside torch's large cached blocks, memcheck would see no tensor's end.
        results = run_together(
            commands, deadline, **CHILD_VARIABLES, PYTORCH_NO_CUDA_MEMORY_CACHING="1"
        )
        if all("device not supported" in result.output.lower() for result in results):
            return "not run: compute-sanitizer does not support this device"
        failures = []
        for tool, result in zip(SANITIZER_TOOLS, results, strict=True):
            try:
                result.require_success()
            except StageError as error:
                failures.append(f"{tool}: {error}")
        if failures:
            raise StageError("; ".join(failures))
        return f"passed: {', '.join(SANITIZER_TOOLS)}"

    def _command(self, stage: str) -> Command:
        device = "cuda" if self.capabilities else "cpu"
        return [sys.executable, ROOT / "bench/gpu_stage.py", self.folder / "site", stage, device]

    def _run(self, stage: str, deadline: float) -> Finished:
        log = self.folder / f"{stage}.log"
        result = run(self._command(stage), log, deadline, **CHILD_VARIABLES)
        result.require_success()
        return result


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")


def find_gpus(rehearse: bool) -> list[tuple[int, int]]:
    """Return the GPUs' compute capabilities, or exit with what is missing."""
    if rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if find_spec("torch") is None:
        raise SystemExit(f"{sys.executable} has no torch; install it, or use another Python.")
    import torch

    print(f"Python {sys.version.split()[0]}, torch {torch.__version__}")
    if rehearse:
        print("A rehearsal: the CPU kernels stand in, at small sizes. It says nothing of a GPU.")
        return []
    if not torch.cuda.is_available() or torch.version.hip:
        raise SystemExit("Torch sees no NVIDIA GPU. To try the stages on the CPU, pass --rehearse.")
    gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    for index, gpu in enumerate(gpus):
        print(f"cuda:{index}: {gpu.name}, sm_{gpu.major}{gpu.minor}")
        if gpu.major < 8:
            raise SystemExit("The kernels need sm_80 or newer; hide it with CUDA_VISIBLE_DEVICES.")
    return sorted({(gpu.major, gpu.minor) for gpu in gpus})


def run_stages(stages: Stages, began: float, budget: float) -> bool:
    # The share of the budget by which each must have ended, so spare time passes to the next.
    plan: list[tuple[str, Callable[[float], str], float]] = [
        ("Build", stages.build, 0.4),
        ("tests/cuda", stages.cuda_tests, 0.515),
        ("Timing", partial(stages.timing, "timing"), 0.62),
        ("A whole run", stages.whole_run, 0.76),
        ("tests/ops", stages.ops_tests, 0.86),
        ("compute-sanitizer", stages.sanitizer, 0.98),
    ]
    summary, passed = [], True
    for name, stage, share in plan:
        print(f"\n## {name}\n", flush=True)
        start = time.monotonic()
        try:
            outcome = stage(began + share * budget)
        except StageError as error:
            outcome, passed = f"FAILED: {error}", False
        print(f"\n{outcome}", flush=True)
        summary.append([name, outcome, f"{time.monotonic() - start:.0f} s"])
        if name == "Build" and not passed:
            break
    print("\n## Summary\n")
    print_table(["Stage", "Outcome", "Took"], summary)
    return passed


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run the stages on the CPU")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="build and log here, to reuse")
    parser.add_argument("--minutes", type=float, default=9, help="the time for all stages")
    options = parser.parse_args()
    capabilities = find_gpus(options.rehearse)
    with tempfile.TemporaryDirectory(prefix="unghost-gpu-") as temporary:
        folder = (options.keep or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        passed = run_stages(Stages(folder, capabilities), began, 60 * options.minutes)
    if not passed:
        raise SystemExit(
            "A stage failed. --keep DIR saves the logs, and --minutes gives more time."
        )


if __name__ == "__main__":
    main()
