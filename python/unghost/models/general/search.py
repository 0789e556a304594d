"""Finds the last spatial features and the pooling in a forward pass, and checks what it found."""

from dataclasses import replace
from itertools import takewhile

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost.models.base import UnreadableError
from unghost.models.general.head import (
    Head,
    Reading,
    averages,
    is_attention,
    only_prepares,
    stretch,
    value_slot,
)
from unghost.models.general.places import Places, layouts, located
from unghost.models.general.tape import Tape, between, cuts
from unghost.models.runtime import require_finite
from unghost.models.vision import LibraryPass

_MOST_CUTS, _MOST_POOLINGS = 32, 12  # how far back from the embedding to look


def find_head(library: LibraryPass, trials: Tensor) -> Head:
    """`trials` are `trial_images`, standardised."""
    forward = library.embed
    tape = Tape(forward, trials[:1])
    if tape.end is None:
        raise UnreadableError("its forward pass is compiled, as with TorchScript or jit=True")
    if tape.embedding.ndim != 2:
        raise UnreadableError("it gives no single embedding of an image")
    require_finite(tape.embedding, f"The vision tower of {library.name}")
    steps = between(tape.steps, 0, tape.end)
    shaped = ((slot, list(layouts(tape, slot))) for slot in cuts(steps, tape.end) if slot)
    spatial = dict([(slot, found) for slot, found in shaped if found][:_MOST_CUTS])
    averaged = ((step, value_slot(steps, step)) for step in reversed(steps))
    poolings = [(step, slot) for step, slot in averaged if slot][:_MOST_POOLINGS]
    tried = Tape(forward, trials, {*spatial, *(slot for _, slot in poolings)})
    if tried.names != tape.names:
        raise UnreadableError("its forward pass takes other steps for other images")

    features: Places | None = None
    for slot in spatial:
        if features and not only_prepares(between(steps, slot, features.slot)):
            break
        places = _layout(tape, tried, spatial, slot)
        if places and _is_read(tape, places, places.views(tried.kept[slot], len(trials))[0]):
            features = places
    if features is None:
        raise UnreadableError("no features near its end lie on a grid over the image")

    reading = Reading(tape.names, features, features, None)
    for step, slot in poolings:
        each = [features] if slot == features.slot else layouts(tape, slot)
        fitting = [p for p in each if p.grid == features.grid and averages(tape, step, p)]
        if slot < features.slot or not fitting:
            continue
        # Tokens keep their places, unless a pooler with queries of its own came between.
        is_direct = not any(is_attention(steps, s) for s in between(steps, features.slot, slot))
        if values := located(fitting, tried.kept[slot]) or (fitting[0] if is_direct else None):
            reading = Reading(tape.names, features, values, step.outputs[0])
            break

    head = Head(tape, reading)
    views = features.views(widened(tried.kept[features.slot]), len(trials))
    ours = F.normalize(torch.cat([head.whole(view) for view in views]), dim=-1)
    errors = (ours - F.normalize(tried.embedding.to(ours), dim=-1)).norm(dim=-1)
    if not errors.max() <= library.tolerance:
        raise UnreadableError("its head, run again, gives another image embedding")
    pooled = reading.values.views(widened(tried.kept[reading.values.slot]), len(trials))
    head.embed(reading.values.cells(pooled)[0, 0])  # so that a failure shows now
    return head


def _layout(tape: Tape, tried: Tape, spatial: dict[int, list[Places]], slot: int) -> Places | None:
    """A late cell may answer to all of the image. It is still where the layers before had it."""
    shape = tape.shapes[slot]
    if any(step.name == "conv2d" and tape.shapes[step.outputs[0]] == shape for step in tape.steps):
        return next((places for places in spatial[slot] if places.axes == (2, 3)), None)
    for earlier in takewhile(lambda s: tape.shapes[s] == shape, (s for s in spatial if s <= slot)):
        if places := located(spatial[earlier], tried.kept[earlier]):
            return replace(places, slot=slot)
    return None


def _is_read(tape: Tape, places: Places, view: Tensor) -> bool:
    """After a ViT's last attention the cells are still there, but only the class token counts."""
    assert tape.end is not None
    with torch.enable_grad():
        view = widened(view).requires_grad_()
        embedding = stretch(tape.steps, places.slot, tape.end)(view)
        if not embedding.requires_grad:
            return False
        direction = torch.arange(embedding.shape[1]).to(embedding).cos()
        (gradient,) = torch.autograd.grad((embedding @ direction).sum(), view)
    return bool(places.cells(gradient[None]).any())


def widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
