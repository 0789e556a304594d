"""What bench/gpu.py runs in a process of its own: `gpu_stage.py SITE STAGE DEVICE`."""

import sys
import unittest
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from gpu_process import ROOT

TESTS = ROOT / "tests"


class BuiltPackage:
    """Imports unghost from `site`. With sys.path alone, an editable install would come first."""

    def __init__(self, site: str) -> None:
        self._site = site

    def find_spec(
        self, name: str, path: Sequence[str] | None, _: object = None
    ) -> ModuleSpec | None:
        ours = name.partition(".")[0] == "unghost"
        return PathFinder.find_spec(name, path or [self._site]) if ours else None


class OneBackEnd:
    """A pytest plugin that keeps the tests on one back end, and counts skips."""

    def __init__(self, name: str) -> None:
        self._name, self.skips = name, 0

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        def backend(item: Any) -> object:
            parameters = item.callspec.params if hasattr(item, "callspec") else {}
            return parameters.get("backend", parameters.get("native"))

        items[:] = [item for item in items if backend(item) == self._name]

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.skips += report.skipped


def cuda_tests(pattern: str) -> tuple[bool, int]:
    loader = unittest.TestLoader()
    loader.testNamePatterns = [pattern]
    result = unittest.TextTestRunner(verbosity=2).run(loader.discover(str(TESTS / "cuda")))
    print(f"{result.testsRun - len(result.skipped)} ran, {len(result.skipped)} skipped")
    return result.wasSuccessful() and result.testsRun > 0, len(result.skipped)


def ops_tests(backend: str) -> tuple[bool, int]:
    plugin, folder = OneBackEnd(backend), TESTS / "ops"
    arguments = [str(folder), f"--confcutdir={folder}", "-q", "--tb=short", "-pno:cacheprovider"]
    return import_module("pytest").main(arguments, [plugin]) == 0, plugin.skips


def main(site: str, stage: str, expected_device: str) -> None:
    sys.meta_path.insert(0, BuiltPackage(site))
    sys.path[:0] = [str(TESTS), site]
    gpu = import_module("ops.gpu")
    if not import_module("unghost._native").__file__.startswith(site):
        raise SystemExit("Another unghost was imported than the one just built.")
    if expected_device != gpu.DEVICE:  # or the CPU would stand in, and pass
        raise SystemExit(f"This process should run on {expected_device}, but has {gpu.DEVICE}.")
    stages = {
        "cuda-tests": lambda: cuda_tests("*"),
        "small-tests": lambda: cuda_tests("*.Small.*"),
        "ops-tests": lambda: ops_tests(gpu.BACKEND),
        "run": lambda: (import_module("gpu_run").print_table(gpu.ON_GPU), 0),
        "timing": lambda: (import_module("gpu_timing").print_table(), 0),
    }
    passed, skips = stages[stage]()
    if skips and gpu.ON_GPU:
        raise SystemExit(f"{skips} tests were skipped, which on a GPU is a failure.")
    raise SystemExit(0 if passed else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
