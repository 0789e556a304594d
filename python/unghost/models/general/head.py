"""The end of a recorded forward pass: from the last spatial features to the embedding.

A cell's own embedding is the one that the model would give if its pooling had read only that cell.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost.models.general.places import Places
from unghost.models.general.tape import Slot, Step, Tape, between, cuts, replay

_REDUCTIONS = {"mean", "sum", "amax", "max"} | {
    f"{adaptive}{kind}_pool{rank}d"
    for adaptive in ("", "adaptive_")
    for kind in ("avg", "max")
    for rank in (1, 2)
}
_FUSED, _WHOLE_LAYER = "scaled_dot_product_attention", "multi_head_attention_forward"
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "contiguous", "clone", "dropout"}
_REARRANGEMENTS = _CASTS | {"view", "reshape", "flatten", "permute", "transpose", "unsqueeze"}
_SUMS = {"add", "iadd", "radd"}
_CHUNK_ELEMENTS = 2**22


@dataclass(frozen=True)
class Reading:
    """What was found in a tape. It holds no tensor, and stays true when the weights change."""

    names: list[str]  # of the steps
    features: Places  # the last cut at which the embedding reads the cells
    values: Places  # what the pooling averages; the features, if it is of no known kind
    pooled: int | None  # the slot of its result


def value_slot(steps: Sequence[Step], step: Step) -> int | None:
    """If the step is a pooling or an attention, the slot that it averages."""
    if step.name in _REDUCTIONS:
        return step.inputs[0]
    if step.name in (_FUSED, _WHOLE_LAYER):
        value = step.args[2] if len(step.args) > 2 else step.kwargs["value"]
        return value.number if isinstance(value, Slot) else None
    if step.name in ("matmul", "bmm") and len(step.inputs) == 2:
        makers = {slot: each for each in steps for slot in each.outputs}
        weights = makers.get(step.inputs[0])
        while weights and weights.name in _REARRANGEMENTS:
            weights = makers.get(weights.inputs[0])
        return step.inputs[1] if weights and weights.name == "softmax" else None
    return None


def is_attention(steps: Sequence[Step], step: Step) -> bool:
    return step.name not in _REDUCTIONS and value_slot(steps, step) is not None


def averages(tape: Tape, step: Step, values: Places) -> bool:
    """Whether the step averages over these places, and the image goes on only from there."""
    assert tape.end is not None
    pooled, shape = step.outputs[0], tape.shapes[step.outputs[0]]
    if step.name in _REDUCTIONS:
        is_over_places = shape.numel() * values.count == math.prod(values.shape)
        return is_over_places and pooled in cuts(tape.steps, tape.end)
    axis = _token_axis(step, shape)
    alike = (*shape[:axis], values.count, *shape[axis + 1 :]) == values.shape
    if values.axes != (axis,) or not (alike or step.name == _WHOLE_LAYER):
        return False
    return pooled in cuts(_after_attention(tape.steps, pooled, tape.end), tape.end)


def only_prepares(steps: Sequence[Step]) -> bool:
    """Whether they do no more than make a pooler's tokens: with a mean, and with positions."""
    return all(
        step.name in _REARRANGEMENTS | {"cat", "mean"}
        or (step.name in _SUMS and len(step.inputs) == 1)
        for step in steps
    )


def _token_axis(attention: Step, shape: Sequence[int]) -> int:
    return 0 if attention.name == _WHOLE_LAYER else len(shape) - 2


def _after_attention(steps: Sequence[Step], pooled: int, end: int) -> list[Step]:
    """If the attention is a block's, without the block's residual and MLP, as in ClearCLIP."""
    reached, kept, in_a_block = {pooled}, list[Step](), False
    for step in between(steps, pooled, end):
        if not (own := reached.intersection(step.inputs)):
            continue
        if step.name in _SUMS and len(step.inputs) == 2:
            in_a_block |= len(own) == 1
            if in_a_block:
                stream = min(own)
                step = replace(
                    step, function=torch.clone, args=(Slot(stream),), kwargs={}, inputs=(stream,)
                )
        reached.update(step.outputs)
        kept.append(step)
    return between(kept, pooled, end)


def stretch(steps: Sequence[Step], start: int, end: int) -> Callable[[Tensor], Tensor]:
    """The steps from one cut to another, as a function."""
    return partial(replay, [step.portable() for step in between(steps, start, end)], start, end)


class Head:
    """It is for one view at a time, and holds constants made from the weights as they were."""

    def __init__(self, tape: Tape, reading: Reading) -> None:
        assert tape.end is not None
        self.reading, end, pooled = reading, tape.end, reading.pooled
        self.whole = stretch(tape.steps, reading.features.slot, end)
        self._project: Callable[[Tensor], Tensor] = torch.clone
        self._rows: Callable[[Tensor], Tensor] | None = None
        after = between(tape.steps, pooled or reading.features.slot, end)
        self._in_turn = any(step.name in (_FUSED, _WHOLE_LAYER) for step in after)  # no vmap rule
        if pooled is None:
            self._result, self._rest = reading.features, self.whole
            return
        step = next(step for step in tape.steps if pooled in step.outputs).portable()
        shape = tuple(tape.shapes[pooled])
        if step.name in _REDUCTIONS:
            self._result = Places(pooled, shape, (), (1, 1))
            self._rest = stretch(tape.steps, pooled, end)
            if step.name == "sum":
                self._project = partial(torch.mul, other=reading.values.count)
            return
        if step.name == _WHOLE_LAYER:
            self._project = _through_values(step)
        self._result = Places(pooled, shape, (_token_axis(step, shape),), (1, 1))
        steps = _after_attention(tape.steps, pooled, end)
        # Up to where one row of the attention is picked, the rows can carry a cell each.
        if pick := _pick(tape, steps, self._result.count, end):
            before, axis, picked = pick
            self._rows = partial(_by_row, self._result, stretch(steps, pooled, before), axis)
            self._result, pooled = Places(picked, tuple(tape.shapes[picked]), (), (1, 1)), picked
        self._rest = stretch(steps, pooled, end)

    def embed(self, cells: Tensor) -> Tensor:
        """[cells, channels] to [cells, text width]."""
        cells = self._project(cells)
        if self._rows:
            cells = self._rows(cells)
        if self._in_turn:
            return torch.cat([self._rest(self._result.filled(cell)) for cell in cells])
        at_once = max(1, _CHUNK_ELEMENTS // math.prod(self._result.shape))
        each = torch.vmap(lambda cell: self._rest(self._result.filled(cell)), chunk_size=at_once)
        return each(cells).flatten(1)


def _pick(tape: Tape, steps: Sequence[Step], rows: int, end: int) -> tuple[int, int, int] | None:
    """The slot that one of the rows is picked from, their axis in it, and the slot picked."""
    passed = cuts(steps, end)
    for step in steps:
        if is_attention(steps, step):
            break  # another attention mixes the rows
        before, after = step.inputs[0], step.outputs[0]
        shape = tape.shapes[before]
        is_one = rows > 1 and rows in shape and tape.shapes[after].numel() * rows == shape.numel()
        if step.name in ("getitem", "select") and is_one and {before, after} <= set(passed):
            return before, shape.index(rows), after
    return None


def _by_row(result: Places, steps: Callable[[Tensor], Tensor], axis: int, cells: Tensor) -> Tensor:
    (own,), rows = result.axes, result.count
    channels = [size for i, size in enumerate(result.shape) if i != own]
    groups = F.pad(cells, (0, 0, 0, -len(cells) % rows)).reshape(-1, rows, *channels)
    done = torch.vmap(steps)(groups.movedim(1, own + 1))
    return done.movedim(axis + 1, 1).flatten(0, 1)[: len(cells)].flatten(1)


def _through_values(attention: Step) -> Callable[[Tensor], Tensor]:
    """Torch's own attention layer is one call, with its projections inside."""
    given = signature(F.multi_head_attention_forward).bind(*attention.args, **attention.kwargs)
    held = given.arguments
    separate, biases = held.get("use_separate_proj_weight"), held["in_proj_bias"]
    weight = held["v_proj_weight"] if separate else held["in_proj_weight"].chunk(3)[2]
    bias = None if biases is None else biases.chunk(3)[2]
    return lambda cells: F.linear(
        F.linear(cells, weight, bias), held["out_proj_weight"], held["out_proj_bias"]
    )
