"""Runs a model that belongs to the user, and leaves it as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from unghost.models.runtime import evaluating


@contextmanager
def running(model: nn.Module) -> Iterator[None]:
    # Not inference mode: callers differentiate the output head at the residuals.
    with torch.no_grad(), evaluating(model):
        yield


@contextmanager
def without_new_hooks(model: nn.Module) -> Iterator[None]:
    """transformers 5 collects hidden states through hooks, which it would leave in place."""
    mark = "_output_capturing_hooks_installed"
    before = [(part, set(part._forward_hooks), mark in vars(part)) for part in model.modules()]
    try:
        yield
    finally:
        for part, hooks, marked in before:
            for key in set(part._forward_hooks) - hooks:
                del part._forward_hooks[key]
            if not marked:
                vars(part).pop(mark, None)
