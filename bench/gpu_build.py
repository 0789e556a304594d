"""Build a private copy of the package with plain CMake, and read what ptxas says of it."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import torch

from gpu_process import ROOT, StageError, find_tool, run

# All that CMakeLists.txt asks of pybind11's package, for the headers that torch ships.
_PYBIND11_STAND_IN = """
function(pybind11_add_module name)
  cmake_parse_arguments(ARG "NO_EXTRAS" "" "" ${ARGN})
  Python_add_library(${name} MODULE WITH_SOABI ${ARG_UNPARSED_ARGUMENTS})
  target_include_directories(${name} SYSTEM PRIVATE "${pybind11_DIR}")
endfunction()
"""
_PTXAS_ENTRY = re.compile(
    r"Compiling entry function '(\w+)' for '(\w+)'.*?(\d+) bytes stack frame, "
    r"(\d+) bytes spill stores, (\d+) bytes spill loads.*?Used (\d+) registers",
    re.DOTALL,
)


def find_nvcc() -> str | None:
    return os.environ.get("CUDACXX") or find_tool("nvcc")


def build(folder: Path, capabilities: list[tuple[int, int]], deadline: float) -> str:
    """Put the package in `folder`/site, with CUDA for `capabilities` if there are any.

    Returns the compilers' output, which in a folder used before covers only what changed.
    """
    cmake, tree = find_tool("cmake"), folder / "build"
    if cmake is None:
        raise StageError("CMake was not found; install version 3.24 or newer (pip install cmake)")
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": _pybind11(folder),
        "UNGHOST_CUDA": "ON" if capabilities else "OFF",
    }
    if capabilities:
        if (nvcc := find_nvcc()) is None:
            raise StageError("nvcc was not found; put version 12 or newer on the PATH")
        options["CMAKE_CUDA_COMPILER"] = nvcc
        options["CMAKE_CUDA_ARCHITECTURES"] = ";".join(f"{a}{b}-real" for a, b in capabilities)
        options["CMAKE_CUDA_FLAGS"] = f"{os.environ.get('CUDAFLAGS', '')} -Xptxas=-v"
    if ninja := find_tool("ninja"):
        options["CMAKE_MAKE_PROGRAM"] = ninja
    configure = [cmake, "-S", ROOT, "-B", tree, "-G", "Ninja" if ninja else "Unix Makefiles"]
    configure += [f"-D{name}={value}" for name, value in options.items()]
    run(configure, folder / "configure.log", deadline).require_success()

    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(min(os.cpu_count() or 1, 16))
    command = [cmake, "--build", tree, "--parallel", jobs]
    # Or Make would interleave the kernels' reports.
    compiled = run(command, folder / "build.log", deadline, GNUMAKEFLAGS="--output-sync")
    compiled.require_success()

    package = folder / "site" / "unghost"
    if package.exists():
        shutil.rmtree(package)
    stale = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(ROOT / "python" / "unghost", package, ignore=stale)
    for module in tree.glob("_native*.so"):
        shutil.copy(module, package)
    # A run records the version that wrote it.
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    (metadata := package.with_name(f"unghost-{version}.dist-info")).mkdir(exist_ok=True)
    (metadata / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: unghost\nVersion: {version}\n"
    )
    return compiled.output


def _pybind11(folder: Path) -> str:
    """Return the folder of a CMake package for pybind11."""
    if importlib.util.find_spec("pybind11"):
        return importlib.import_module("pybind11").get_cmake_dir()
    headers, package = Path(torch.__file__).parent / "include" / "pybind11", folder / "pybind11"
    if not headers.is_dir():
        raise StageError("pybind11 was not found, not even torch's copy; pip install pybind11")
    shutil.copytree(headers, package / "pybind11", dirs_exist_ok=True)
    (package / "pybind11Config.cmake").write_text(_PYBIND11_STAND_IN)
    return str(package)


def kernel_resources(output: str) -> list[list[str]]:
    """Return each kernel's name, architecture, registers, and bytes of stack and of spills."""
    return sorted(
        [_readable(name), architecture, registers, stack, str(int(stores) + int(loads))]
        for name, architecture, stack, stores, loads, registers in _PTXAS_ENTRY.findall(output)
    )


def _readable(symbol: str) -> str:
    if (demangler := find_tool("c++filt")) is None:
        return symbol
    name = subprocess.check_output([demangler, "--no-params", symbol], text=True)
    return re.sub(r"(\w+|\(anonymous namespace\))::", "", name).strip()
