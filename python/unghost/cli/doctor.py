"""`unghost doctor`: what is installed, whether it works, and what to do if not.

Anything may be broken, so the libraries are imported inside the checks.
"""

import os
import platform
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib import import_module, metadata
from typing import Literal

from typer import Exit

from unghost.cli.options import JsonFlag
from unghost.cli.printing import print_json, print_line

_FORMAT_VERSION = 1
_NAME_WIDTH = 33


def doctor(json: JsonFlag = False) -> None:
    """Check the installation and the kernels. The exit status is 1 if something is wrong."""
    findings = []
    for finding in examine():
        findings.append(finding)
        if not json:
            status = "PROBLEM" if finding.status == "problem" else finding.status
            print_line(f"{status:<9}{finding.name:<{_NAME_WIDTH}} {finding.value}")
            if finding.advice:
                print_line(f"{'':<{9 + _NAME_WIDTH}} {finding.advice}")
            sys.stdout.flush()  # the next check may crash the process
    problems = [finding.name for finding in findings if finding.status == "problem"]
    if json:
        listed = [asdict(finding) for finding in findings]
        print_json({"format_version": _FORMAT_VERSION, "ok": not problems, "findings": listed})
    else:
        print_line(f"Problems with: {', '.join(problems)}." if problems else "No problems found.")
    if problems:
        raise Exit(1)


_DEVELOPERS_EXTRAS = ("test", "lint", "bench")
_REINSTALL = "Run pip install . in your clone of unghost."


@dataclass(frozen=True)
class Finding:
    name: str
    value: str
    status: Literal["ok", "note", "problem"] = "ok"
    advice: str | None = None


def examine() -> Iterator[Finding]:
    """Give each finding as it is made, so that a crash comes right after the last good one."""
    yield Finding("Python", f"{platform.python_version()} on {platform.platform()}")
    for check in (_packages, _extras):
        yield from _guarded(check(), check.__name__.lstrip("_"), _REINSTALL)
    torch = _imported("torch", "Run pip install --force-reinstall torch.")
    native = _imported("unghost._native", _REINSTALL)
    transformers = _imported("transformers", "Run pip install --upgrade transformers.")
    yield from (torch, transformers, native)
    needs = [
        ("build", _build, [native]),
        ("devices", _devices, [torch]),
        ("kernels", _kernels, [torch, native]),
        ("cache", _cache, [torch, native]),
    ]
    for name, check, modules in needs:
        if broken := [module.name for module in modules if module.status == "problem"]:
            yield Finding(name, f"not checked without {' and '.join(broken)}", "note")
        else:
            yield from _guarded(check(), name, _REINSTALL)


def _guarded(findings: Iterator[Finding], name: str, advice: str) -> Iterator[Finding]:
    try:
        yield from findings
    except Exception as error:  # noqa: BLE001 - whatever it is, it is the finding
        cause = " ".join(str(error).split())
        yield Finding(name, f"{type(error).__name__}: {cause}", "problem", advice)


def _imported(name: str, advice: str) -> Finding:
    def check() -> Iterator[Finding]:
        module = import_module(name)
        yield Finding(name, str(getattr(module, "__version__", module.__file__)))

    return next(_guarded(check(), name, advice))


def _packages() -> Iterator[Finding]:
    yield Finding("unghost", metadata.version("unghost"))
    _, missing, unfit = _requirements("")
    if missing or unfit:
        faults = [*(f"{name} is missing" for name in missing), *unfit]
        yield Finding("dependencies", "; ".join(faults), "problem", _REINSTALL)


def _extras() -> Iterator[Finding]:
    for extra in metadata.metadata("unghost").get_all("Provides-Extra") or []:
        if extra in _DEVELOPERS_EXTRAS:
            continue
        present, missing, unfit = _requirements(extra)
        name, command = f"extra {extra}", f'pip install ".[{extra}]" in your clone of unghost.'
        if missing:
            yield Finding(name, f"lacks {', '.join(missing)}", "note", f"To add it, run {command}")
        elif unfit:  # a note too: the package may be here for another program's sake
            yield Finding(name, "; ".join(unfit), "note", f"Before you use it, run {command}")
        else:
            yield Finding(name, ", ".join(present))


def _requirements(extra: str) -> tuple[list[str], list[str], list[str]]:
    """Return the packages of `extra`, or of "" for the base: present, missing, and unfit."""
    from packaging.requirements import Requirement

    present, missing, unfit = [], [], []
    for needed in map(Requirement, metadata.requires("unghost") or []):
        in_base = needed.marker is None or needed.marker.evaluate({"extra": ""})
        in_extra = not in_base and needed.marker and needed.marker.evaluate({"extra": extra})
        if not (in_extra if extra else in_base):
            continue
        try:
            version = metadata.version(needed.name)
        except metadata.PackageNotFoundError:
            missing.append(needed.name)
            continue
        present.append(f"{needed.name} {version}")
        if not needed.specifier.contains(version, prereleases=True):
            unfit.append(f"{needed.name} is {version}, not {needed.specifier}")
    return present, missing, unfit


def _build() -> Iterator[Finding]:
    native = import_module("unghost._native")
    levels = [name for name, isa in native.Isa.__members__.items() if native.cpu_supports(isa)]
    yield Finding("SIMD", levels[-1].lower())
    if native.CUDA_VERSION is None:
        yield Finding("CUDA build", "none: built for the CPU only")
        return
    architectures = getattr(native, "CUDA_ARCHITECTURES", None)
    target = f", for {architectures}" if architectures else ""
    yield Finding("CUDA build", f"nvcc {native.CUDA_VERSION}{target}")


def _devices() -> Iterator[Finding]:
    import torch

    yield Finding("cpu", f"{platform.machine()}, threads: {torch.get_num_threads()}")
    if torch.backends.mps.is_available():
        yield Finding("mps", "available; ops run there in plain torch")
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        size = f"{gpu.total_memory / 2**30:.0f} GiB"
        yield Finding(f"cuda:{index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {size}")
    if torch.cuda.is_available():
        return
    if not os.path.exists("/dev/nvidiactl") or "CUDA_VISIBLE_DEVICES" in os.environ:
        yield Finding("cuda", "torch sees no GPU")
    else:
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
        value = f"there is an NVIDIA driver, but torch, built for {build}, sees no GPU"
        advice = "To use one, install a torch for the CUDA version that nvidia-smi shows."
        yield Finding("cuda", value, "note", advice)


def _kernels() -> Iterator[Finding]:
    import torch

    from unghost.ops import dispatch

    for level in dispatch.CPU_LEVELS:
        yield from _kernels_on(level, "cpu")
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        name = f"kernels on cuda:{index}"
        if dispatch.has_no_kernels(index):
            yield Finding(name, "they need NVIDIA's sm_80 or newer, so ops use plain torch", "note")
        elif reason := dispatch.why_no_cuda(index):
            cause, _, remedy = reason.rpartition("; ")
            advice = f"Ops use plain torch, which is slower, until you {remedy}."
            yield Finding(name, cause, "problem", advice)
        else:
            yield from _kernels_on("cuda", f"cuda:{index}")


def _kernels_on(backend: str, device: str) -> Iterator[Finding]:
    from unghost.ops import self_check

    advice = f"Do not trust its results. {_REINSTALL} If that does not help, report this output."

    def check(kernel: str, name: str) -> Iterator[Finding]:
        error = self_check.error(kernel, backend, device)
        if error <= self_check.TOLERANCES[kernel]:
            yield Finding(name, f"matches the float64 twin, within {error:.1e}")
        else:
            yield Finding(name, f"differs from the float64 twin by {error:.1e}", "problem", advice)

    for kernel in self_check.TOLERANCES:
        name = f"{kernel} on {device if backend == 'cuda' else backend}"
        yield from _guarded(check(kernel, name), name, advice)


def _cache() -> Iterator[Finding]:
    from unghost._utils.cache import default_folder

    folder = default_folder().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        yield Finding("cache", str(folder))
    else:
        advice = "Set UNGHOST_CACHE_DIR to a writable folder on a local disk."
        yield Finding("cache", f"{folder} cannot be written", "problem", advice)
