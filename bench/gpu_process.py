"""Commands that end by a deadline, with their output in a log."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

Command = Sequence[str | Path]


class StageError(Exception):
    """A stage cannot go on. The message is the cause, then the remedy."""


@dataclass(frozen=True)
class Finished:
    status: int | None  # None if the deadline stopped it
    output: str

    def require_success(self) -> None:
        if self.status != 0:
            print("\n".join(self.output.splitlines()[-80:]))
            raise StageError("out of time" if self.status is None else f"exit status {self.status}")


def find_tool(name: str) -> str | None:
    """Look on the PATH, beside this Python, and where CUDA toolkits install themselves."""
    folders = [*os.get_exec_path(), Path(sys.executable).parent]
    if nvcc := os.environ.get("CUDACXX"):
        folders.append(Path(nvcc).parent)
    folders.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"))
    return shutil.which(name, path=os.pathsep.join(map(str, folders)))


def run(command: Command, log: Path, deadline: float, **variables: str) -> Finished:
    return run_together({log: command}, deadline, **variables)[0]


def run_together(
    commands: Mapping[Path, Command], deadline: float, **variables: str
) -> list[Finished]:
    """Run each command into its log, until `time.monotonic()` reaches `deadline`."""
    with ExitStack() as stack:
        processes = []
        for log, command in commands.items():
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
                cwd=log.parent,
                env=os.environ | variables,
                start_new_session=True,  # so that its children can be stopped with it
            )
            stack.callback(_stop, process)
            processes.append(process)
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
        statuses = [process.returncode for process in processes]
    outputs = [log.read_text(errors="replace") for log in commands]
    return [Finished(*pair) for pair in zip(statuses, outputs, strict=True)]


def _stop(process: subprocess.Popen[bytes]) -> None:
    # Politely first: Ninja's compilers are in groups of their own, which it then stops.
    for request in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, request)
                process.wait(2)
