"""Tiles must land where they were cut from."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from support.tiny_models import photo, transformers_clip
from unghost import Explainer
from unghost.attribution.views import Layout, ViewEncoder


def model_of(forward):
    """It preprocesses a crop to the mean brightness of each cell."""
    return SimpleNamespace(
        device=torch.device("cpu"),
        input_size=lambda grid: grid,
        preprocess=lambda crop, size: np.array(crop.resize(size[::-1], Image.Resampling.BOX)),
        encoder=lambda *_: forward,
    )


def views_of(image, layout):
    return list(ViewEncoder(model_of(lambda cells: cells[:, None]), [layout], 1)([image]).features)


@pytest.mark.parametrize("cell", [(1, 1), (3, 7)])
@pytest.mark.parametrize(
    ("grid", "tiles", "shape"),
    [
        ((4, 4), 2, (6, 6)),
        ((1, 1), 2, (2, 2)),
        ((1, 6), 3, (3, 12)),
        ((7, 3), 2, (11, 5)),
        ((7, 5), 4, (19, 14)),
        ((14, 14), 6, (49, 49)),
        ((15, 9), 5, (47, 29)),
        ((7, 11), 6, (27, 41)),
    ],
)
def test_tiles_of_a_mosaic_merge_back_into_it(grid, tiles, shape, cell):
    cells = np.random.default_rng(0).random(shape, dtype=np.float32)
    image, layout = Image.fromarray(np.kron(cells, np.ones(cell, np.float32))), Layout(grid, tiles)
    _, *tile_views = views_of(image, layout)
    assert len(tile_views) == tiles**2
    # With zeros for the whole image's view, a cell held by n tiles keeps n / (n + 1) of itself.
    nothing = torch.zeros(1, *grid)
    kept = layout.merge(torch.stack([nothing, *map(torch.ones_like, tile_views)]))
    assert kept.min() == 0.5
    torch.testing.assert_close(
        (layout.merge(torch.stack([nothing, *tile_views])) / kept)[0, 0], torch.tensor(cells)
    )


@pytest.mark.parametrize(("width", "height"), [(1, 1), (1, 40), (2, 1), (3, 2)])
def test_no_tile_of_a_tiny_image_is_empty_or_off_the_edge(tiny, width, height):
    white = Image.new("F", (width, height), 1)  # Pillow pads a crop with zeros
    for view in views_of(white, Layout((4, 4), 6)):
        torch.testing.assert_close(view, torch.ones(1, 4, 4))
    result = tiny("transformers-siglip").explainer.explain(photo(0, width, height), "cat")
    assert result.maps.shape == (1, height, width)
    assert result.maps.isfinite().all()


@pytest.fixture(scope="module")
def local_model():
    """Without attention or positions, a patch's value depends on its own pixels alone."""
    model, processor = transformers_clip()
    with torch.no_grad():
        model.vision_model.embeddings.position_embedding.weight.zero_()
        for layer in model.vision_model.encoder.layers[:-1]:
            layer.self_attn.out_proj.weight.zero_()
    return Explainer.from_model(model, processor)


@pytest.mark.parametrize(("size", "tiles"), [(64, 2), ((56, 72), 2), ((40, 56), 3)])
@pytest.mark.parametrize(("width", "height"), [(301, 97), (83, 250)])
def test_a_mark_shows_where_it_is_in_the_image(local_model, width, height, size, tiles):
    for y, x in product((0.1, 0.7), (0.3, 0.9)):
        image = Image.new("RGB", (width, height), "grey")
        corners = (x - 0.08) * width, (y - 0.08) * height, (x + 0.08) * width, (y + 0.08) * height
        image.paste("red", tuple(map(round, corners)))
        options = {"osp": False, "scale": "raw", "size": size, "tiles": tiles}
        (raw,) = local_model.explain(image, "cat", **options).maps
        # Its middle, since the cells that it only partly fills may stand out the most.
        change = (raw - raw.median()).abs()
        row, column = (change > change.max() / 2).nonzero().float().mean(0).tolist()
        assert (row / height, column / width) == pytest.approx((y, x), abs=0.105)


def test_a_view_that_layouts_share_is_encoded_once():
    tiled, whole = Layout((4, 4), 2), Layout((4, 4))
    images = [photo(0).convert("F"), photo(1).convert("F")]
    shared = ViewEncoder(model_of(lambda cells: cells), [whole, tiled, Layout((4, 4), 3), tiled], 1)
    activations = shared(images)
    assert len(activations.features) == 2 * (1 + 4 + 9)
    for layout in (whole, tiled):
        alone = ViewEncoder(model_of(lambda cells: cells), [layout], 1)(images)
        assert torch.equal(activations.of(layout.boxes).features, alone.features)
