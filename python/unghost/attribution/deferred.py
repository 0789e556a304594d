"""Lets the commands report a mistake in their flags without waiting for the model."""

from collections.abc import Callable
from typing import Any

from unghost.attribution.explainer import Explainer


class DeferredExplainer(Explainer):
    """Loads on first use. The jobs that take one check their arguments before that."""

    def __init__(self, load: Callable[[], Explainer]) -> None:
        self._pending = load

    def __getattr__(self, name: str) -> Any:
        if load := vars(self).pop("_pending", None):
            vars(self).update(vars(load()))
        return object.__getattribute__(self, name)
