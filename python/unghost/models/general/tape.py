"""A record of the torch calls that lead from pixels to an embedding, whose end can be run again.

It is taken by a torch function mode, which belongs to one thread and touches no module.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

# Of any tensor but the first, these read only the shape or the dtype.
_LIKE_ANOTHER = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_IN_PLACE = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__"}
_HALF = (torch.float16, torch.bfloat16)
_PORTABLE: dict[str, Callable[..., Tensor]] = {
    "half": Tensor.float,
    "bfloat16": Tensor.float,
    "view": Tensor.reshape,
}


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor that depends on the pixels, which are slot 0."""

    number: int


@dataclass(frozen=True)
class Step:
    """One call. Whatever does not depend on the pixels, such as a weight, is in it as it was."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "").strip("_")

    def __call__(self, values: dict[int, Tensor]) -> list[Tensor]:
        args, kwargs = tree_map(
            lambda x: values[x.number] if isinstance(x, Slot) else x, (self.args, self.kwargs)
        )
        name = getattr(self.function, "__name__", "")
        if name in _IN_PLACE or name == f"{self.name}_" or kwargs.get("inplace"):
            args = (args[0].clone(), *args[1:])
        return _results(self.function, args, self.function(*args, **kwargs))

    def portable(self) -> "Step":
        """In float32 at least, for any strides, and fit for autograd."""
        args, kwargs = tree_map(_widened, (self.args, self.kwargs))
        return replace(
            self, function=_PORTABLE.get(self.name, self.function), args=args, kwargs=kwargs
        )


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float32 if value in _HALF else value
    if not isinstance(value, Tensor):
        return value
    value = value.float() if value.dtype in _HALF else value
    return (value.clone() if value.is_inference() else value).detach()


def _results(function: Callable[..., Any], args: Sequence[Any], result: Any) -> list[Tensor]:
    if function is Tensor.__setitem__:
        return [args[0]]
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


class Tape(TorchFunctionMode):
    """One forward pass. Of the tensors that it made, only the slots to `keep` are held."""

    def __init__(
        self, forward: Callable[[Tensor], Tensor], pixels: Tensor, keep: Collection[int] = ()
    ) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.shapes, self.kept = [pixels.shape], dict[int, Tensor]()
        self._keep, self._slots = keep, WeakIdKeyDictionary({pixels: Slot(0)})
        with self:
            self.embedding = forward(pixels)
        end = self._slots.get(self.embedding)
        self.end: int | None = end and end.number  # `None` if torch did not show the calls

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if not (results := _results(func, args, result)):
            return result
        if getattr(func, "__name__", "") in _LIKE_ANOTHER:
            held = (self._slot(args[0]), *args[1:]), kwargs
        else:
            held = tree_map(self._slot, (args, kwargs))
        if inputs := tuple(leaf.number for leaf in tree_leaves(held) if isinstance(leaf, Slot)):
            outputs = tuple(range(len(self.shapes), len(self.shapes) + len(results)))
            self.steps.append(Step(func, *held, inputs, outputs))
            for number, tensor in zip(outputs, results, strict=True):
                self._slots[tensor] = Slot(number)
                self.shapes.append(tensor.shape)
                if number in self._keep:
                    self.kept[number] = tensor.clone()  # a later call may work in place
        return result

    def _slot(self, value: Any) -> Any:
        return self._slots.get(value, value) if isinstance(value, Tensor) else value

    @property
    def names(self) -> list[str]:
        return [step.name for step in self.steps]


def between(steps: Sequence[Step], start: int, end: int) -> list[Step]:
    """The steps after `start` that `end` depends on."""
    needed, found = {end}, []
    for step in reversed(steps):
        if step.outputs[0] > start and needed.intersection(step.outputs):
            needed.update(step.inputs)
            found.append(step)
    return found[::-1]


def cuts(steps: Sequence[Step], end: int) -> list[int]:
    """The slots that all of the image passes through on its way to `end`, the last first."""
    live, found = {end}, [end]
    for step in reversed(steps):
        if live.intersection(step.outputs):
            live = live.difference(step.outputs).union(step.inputs)
            found += live if len(live) == 1 else ()
    return found


def replay(steps: Sequence[Step], start: int, end: int, value: Tensor) -> Tensor:
    """What `end` would have been with `value` at the cut `start`."""
    values = {start: value}
    for step in steps:
        values.update(zip(step.outputs, step(values), strict=True))
    return values[end]
