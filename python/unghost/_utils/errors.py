"""What unghost raises and warns of when the cause is the user's input."""

import importlib
from typing import Any


class UnghostError(ValueError):
    """A mistake in the input. The message is one line: the cause, then the remedy."""


class UnghostWarning(UserWarning):
    """The call went through, but not quite as asked."""


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UnghostError(
            f"This needs {error.name}, which is not installed: "
            f'run pip install ".[{extra}]" in your clone of unghost.'
        ) from error
