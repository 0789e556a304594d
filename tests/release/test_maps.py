"""The maps of the paper's methods, and similarity, are the release's, on every small model."""

import json
import math

import numpy as np
import pytest

from release import maps
from support import tiny_diffusion
from unghost.models.vit.tower import Stem

TOLERANCE = 2e-3

with np.load(maps.FILE) as _file:
    INDEX = json.loads(_file["index"].item())
    VALUES = {model: _file[model] for model in INDEX}


def uncalibrated(arrays):
    """Presence has changed, so each version's calibrated maps are divided by its own."""
    if "presence" in arrays:
        arrays["grids"] = arrays["grids"] / arrays.pop("presence")[..., None, None]
    return arrays


def pinned(model):
    """Each case's options, with the arrays that the release gave."""
    start = 0
    for case in INDEX[model]["cases"]:
        arrays = {}
        for name, shape in case["shapes"].items():
            arrays[name] = VALUES[model][start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        yield case["options"], uncalibrated(arrays)


def error(options, name, found, expected):
    if found.shape != expected.shape:
        return math.inf
    unit = 1
    if name == "grids" and options.get("scale") == "raw":
        # Each map by its own largest value. One that is all zeros takes that of its case.
        peaks = np.abs(expected).max((2, 3), keepdims=True)
        unit = np.where(peaks > 0, peaks, peaks.max())
    return float((np.abs(found - expected) / unit).max())


@pytest.mark.parametrize("model", INDEX)
def test_maps_equal_the_releases(model, tiny, tmp_path, monkeypatch):
    # The one correction: at another size, the paper's preset now antialiases the positions.
    resize = Stem.positions_on

    def as_released(stem, grid, antialias):
        assert antialias == (options.get("preset") == "paper")
        return resize(stem, grid)

    diffusion = model in tiny_diffusion.BUILDERS
    explainer = maps.pipeline_explainer(model, tmp_path) if diffusion else tiny(model).explainer
    monkeypatch.setattr(Stem, "positions_on", as_released)
    wrong = []
    for options, expected in pinned(model):
        found = uncalibrated(maps.explain(explainer, INDEX[model]["prompts"], options))
        errors = {name: error(options, name, found[name], expected[name]) for name in expected}
        wrong += [f"{options}: {n} by {e:.2g}" for n, e in errors.items() if not e <= TOLERANCE]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("model", INDEX)
def test_no_pinned_case_would_pass_with_flat_maps(model):
    for options, expected in pinned(model):
        grids = expected["grids"]
        flat = np.broadcast_to(grids.mean((2, 3), keepdims=True), grids.shape)
        assert error(options, "grids", flat, grids) > 25 * TOLERANCE, options
