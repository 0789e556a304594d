"""What runs in each of Ray's worker processes."""

import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from unghost._utils.errors import UnghostError, UnghostWarning


@dataclass
class Reply:
    """Errors travel as text, because Ray would wrap an exception in its traceback."""

    value: Any = None
    error: str | None = None
    warned: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, call: Callable[[], Any]) -> "Reply":
        reply = cls()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UnghostWarning)
            try:
                reply.value = call()
            except UnghostError as error:
                reply.error = str(error)
        for warning in caught:
            if issubclass(warning.category, UnghostWarning):
                reply.warned.append(str(warning.message))
            else:
                warnings.showwarning(
                    warning.message, warning.category, warning.filename, warning.lineno
                )
        return reply

    def unwrap(self) -> Any:
        for message in self.warned:
            warnings.warn(message, UnghostWarning, stacklevel=2)
        if self.error is not None:
            raise UnghostError(self.error)
        return self.value


class Worker:
    def __init__(self, start: Callable[[], Callable[[Any], Any]], cpus: int, folder: str) -> None:
        threads = max(cpus, 1)
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
        if torch := sys.modules.get("torch"):  # unpickling `start` may have imported it already
            torch.set_num_threads(threads)
        if os.path.isdir(folder):  # so that relative paths mean what they do to the driver
            os.chdir(folder)
        self._start = start
        self._work: Any = None

    def load(self) -> Reply:
        """Asked again, it only shows that the actor is alive."""
        if self._work is not None:
            return Reply()
        reply = Reply.of(self._start)
        self._work, reply.value = reply.value, None
        return reply

    def apply(self, index: int, task: Any) -> tuple[int, Reply]:
        return index, Reply.of(lambda: self._work(task))
