"""Fits CHILI's head weights on probes: an image, a class in it, and its mask."""

from typing import NamedTuple, cast

import numpy as np
from torch import Tensor

from unghost.attribution.explainer import Explainer
from unghost.attribution.grids import median
from unghost.attribution.head_weights import HeadWeights
from unghost.attribution.methods.chili import head_maps
from unghost.attribution.plan import working_memory
from unghost.attribution.settings import Settings
from unghost.attribution.views import Activations, Layout, ViewEncoder
from unghost.data.datasets import Sample
from unghost.data.labels import prompt_text
from unghost.evaluation.protocols import Pair, Walk
from unghost.models.base import Grid
from unghost.models.runtime import not_finite, plain_computation
from unghost.models.vit.shares import layers_and_heads, shares
from unghost.models.vit.trace import Trace

ALPHA = 10  # as in the CHILI authors' code


class Probed(NamedTuple):
    """An image that the weights were fitted on."""

    id: str
    pairs: list[Pair]
    activations: Activations | None  # while memory lasts, so that it need not be encoded again


def fit_heads(
    explainer: Explainer, walk: Walk, settings: Settings
) -> tuple[HeadWeights, list[Probed]]:
    """From the plain prompts, on the whole view of each image that has a positive."""
    model, space = explainer.dual_encoder("CHILI"), explainer.text_space(settings.template)
    model.verify_again()
    layers, heads = layers_and_heads(model.tower())
    layout = Layout(model.grid_for(settings.size), settings.tiles or 1)
    encode = ViewEncoder(model, [layout], layers, paper=settings.paper)
    targets = space.embed([prompt_text(name) for name in walk.classes])
    row = {name: i for i, name in enumerate(walk.dataset.classes)}
    total, probes, probed = np.zeros((layers, heads)), 0, []
    room = working_memory(model.device)
    walk.positives_suffice = True
    for sample, pairs in walk:
        activations, names = encode([sample.image]), list(walk.positives(sample))
        whole = cast(Trace, activations.features)[:1]  # with a memo of its own, which is not kept
        with plain_computation(model.device):
            queries = targets[None, [row[name] for name in names]].to(whole.embedding())
            if not whole.embedding().isfinite().all():
                raise not_finite(model.name)
            ious = head_ious(whole, queries, *_pixels_per_cell(sample, names, layout.grid))
        total, probes = total - np.expm1(-ALPHA * ious).sum(-1), probes + len(names)
        room -= sum(state.nbytes for state in cast(Trace, activations.features).states)
        probed.append(Probed(sample.id, pairs, activations if room >= 0 else None))
    values = tuple(map(tuple, (total / probes).round(6).tolist()))
    return HeadWeights(values, probes, model.name, explainer.identity()), probed


def head_ious(trace: Trace, queries: Tensor, inside: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """[layers, heads, queries], for one view: of each filtered map, cut at its mean.

    `inside` is each cell's pixels in each query's mask, and `counted` all its pixels.
    """
    ious = np.zeros((*layers_and_heads(trace.tower), queries.shape[1]))
    for layer, some, of_tokens in shares(trace).of_tokens(queries):
        filtered = median(head_maps(trace, of_tokens))[0].flatten(1, 2).cpu().double().numpy()
        cut = filtered > filtered.mean(1, keepdims=True)
        both, predicted = (cut * inside[:, some]).sum(1), (cut * counted[:, None]).sum(1)
        ious[layer, :, some] = both / (predicted + inside[:, some].sum(0) - both)
    return ious


def _pixels_per_cell(sample: Sample, names: list[str], grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """[cells, names] and [cells]. Counted at the image's size, a thin part is not lost."""
    sides = zip((sample.image.height, sample.image.width), grid, strict=True)
    rows, columns = ((2 * np.arange(pixels) + 1) * cells // (2 * pixels) for pixels, cells in sides)
    cell = rows[:, None] * grid[1] + columns
    kept = np.ones(cell.shape, bool) if sample.ignore is None else ~sample.ignore
    masks = [kept, *(sample.masks[name] & kept for name in names)]
    counted, *inside = (np.bincount(cell[mask], minlength=grid[0] * grid[1]) for mask in masks)
    return np.stack(inside, 1), counted
