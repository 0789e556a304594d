"""On wide and tall photos, each patch and token lies where its tile says."""

from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image

from support.tiny_lvlms import BUILDERS, make_local, make_transparent
from unghost.models.lvlm import wrap_lvlm

SPLITTING = ["smolvlm", "smolvlm2", "gemma3", "onevision", "internvl"]
CASES = [(kind, False) for kind in BUILDERS] + [(kind, True) for kind in SPLITTING]


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    @cache
    def build(kind, change=make_local):
        model, processor = BUILDERS[kind](tmp_path_factory.mktemp("lvlm"))
        return wrap_lvlm(change(model), processor)

    return build


def middle(box, grid, row, column, size):
    """Of one cell, in the photo's pixels."""
    left, top, right, bottom = box
    x = left + (right - left) * (column + 0.5) / grid.shape[1]
    y = top + (bottom - top) * (row + 0.5) / grid.shape[0]
    return x * size[0], y * size[1]


def distances(box, grid, point, size):
    """From the middle of each cell to a pixel, in cells: at most 0.5 for the cell that holds it."""
    left, top, right, bottom = box
    x = (point[0] / size[0] - left) / (right - left) * grid.shape[1]
    y = (point[1] / size[1] - top) / (bottom - top) * grid.shape[0]
    rows, columns = (torch.arange(count) + 0.5 for count in grid.shape)
    return torch.maximum((rows[:, None] - y).abs(), (columns - x).abs())


@pytest.mark.parametrize(("kind", "split"), CASES)
def test_a_spot_changes_the_cells_that_lie_on_it(local, kind, split):
    lvlm = local(kind)
    # OneVision pads all three, and shrinks the grid of the last.
    sizes = [(640, 270), (270, 800), (700, 530)] if split else [(280, 168), (168, 280)]
    for size in sizes:
        grey = Image.new("RGB", size, "grey")
        plain = lvlm.encode(grey, split=split)
        assert (len(plain.tiles) > 1) == split
        checked = set()
        for index, tile in enumerate(plain.tiles):
            # Off the diagonals, so that neither a mirror nor a transposition would pass.
            rows, columns = tile.patches.shape
            spot = middle(tile.box, tile.patches, rows // 2, (columns - 1) // 2, size)
            if rows * columns > 16:
                spot = middle(tile.box, tile.patches, rows - 2, 1 + columns // 2, size)
            reach = [
                (tile.box[i + 2] - tile.box[i]) * size[i] / tile.patches.shape[1 - i] / 4
                for i in (0, 1)
            ]
            corners = [round(spot[i] + sign * reach[i]) for sign in (-1, 1) for i in (0, 1)]
            marked = grey.copy()
            marked.paste("red", corners)
            spotted = lvlm.encode(marked, split=split)
            for grid, field in ((tile.patches, "patches"), (tile.tokens, "features")):
                change = (getattr(spotted, field) - getattr(plain, field)).norm(dim=1)[grid]
                away = distances(tile.box, grid, spot, size)
                assert change.max() > 1e-3
                assert away.flatten()[change.argmax()] <= 0.5, (size, index, field)
                # Resampling smears a spot into the next cell, and no further.
                assert change[away > 1.5].sum() < 1e-4
                checked |= {(field, row) for row in grid.flatten().tolist()}
        cells = sum(tile.tokens.numel() + tile.patches.numel() for tile in plain.tiles)
        assert len(checked) == cells
        if kind != "onevision":  # which has newline tokens, and drops the patches of its padding
            assert cells == len(plain.patches) + len(plain.features)


def ramps(size):
    """A photo whose red says how far right a pixel is, and whose green how far down."""
    x, y = np.meshgrid(*((np.arange(side) + 0.5) / side for side in size))
    return Image.fromarray((255 * np.dstack([x, y, np.ones_like(x)])).round().astype(np.uint8))


def misplacement(encoded, tile, settings):
    """How far from its cell's middle each patch of `ramps` was taken, in cells. Not of padding."""
    mean, deviation = torch.tensor(settings.image_mean), torch.tensor(settings.image_std)
    patches = encoded.patches[tile.patches]
    colours = patches[..., :3] - patches[..., 3:4]
    # Blue is 1 everywhere, which gives away the scale.
    taken = (colours / colours[..., 2:] * (1 - mean[2]) / deviation[2] * deviation + mean)[..., :2]
    corner, far = torch.tensor(tile.box).view(2, 2)
    cell = (far - corner) / torch.tensor(tile.patches.shape[::-1])
    places = torch.meshgrid(*map(torch.arange, tile.patches.shape[::-1]), indexing="xy")
    middles = corner + (torch.stack(places, -1) + 0.5) * cell
    # The photo's edge may be rounded to a pixel, so cells that touch padding are left out too.
    margin = cell * torch.where(corner < 0, 0.65, 0.49)
    inside = ((middles >= margin) & (middles <= 1 - margin)).all(-1)
    return ((taken - middles) / cell)[inside].abs()


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("kind", [kind for kind in BUILDERS if kind != "gemma3n"])  # no ViT
def test_every_patch_is_taken_from_its_cell(local, kind, split):
    lvlm = local(kind, make_transparent)
    for size in [(801, 530), (530, 790), (400, 290), (700, 660)]:
        encoded = lvlm.encode(ramps(size), split=split)
        for index, tile in enumerate(encoded.tiles):
            errors = misplacement(encoded, tile, lvlm._family.processor.image_processor)
            assert len(errors) >= tile.patches.numel() / 2
            # OneVision's joined parts have gaps of a quarter of a cell, which no even grid has.
            assert errors.max() < (0.25 if kind == "onevision" and index else 0.1), (size, index)


@pytest.mark.parametrize(("kind", "split"), CASES)
def test_every_token_is_made_of_the_patches_under_it(local, kind, split):
    """A row or column of patches that are not numbers spoils the tokens on it, and no others."""
    lvlm = local(kind)
    for size in [(700, 530), (270, 800)] if split else [(168, 112), (112, 168)]:
        encoded = lvlm.encode(Image.new("RGB", size), split=split)
        grids = [(tile.patches, tile.tokens) for tile in encoded.tiles]
        for patches, tokens in grids + [(patches.T, tokens.T) for patches, tokens in grids]:
            for index, line in enumerate(patches):
                spoilt = encoded.patches.index_fill(0, line, torch.nan)
                found = lvlm._family.connect(encoded, spoilt).isnan().any(1).nonzero()[:, 0]
                under = int((index + 0.5) / len(patches) * len(tokens))
                reach = bool(len(patches) % len(tokens))  # OneVision has interpolated the grid
                near = tokens[max(under - reach, 0) : under + reach + 1]
                assert torch.isin(tokens[under], found).all()
                assert torch.isin(found, near).all()


@pytest.mark.parametrize("kind", SPLITTING)
def test_slivers_and_specks_can_be_split(local, kind):
    for size in [(1, 1), (5000, 1), (3, 290)]:
        encoded = local(kind).encode(Image.new("RGB", size), split=True)
        assert all(tile.tokens.numel() for tile in encoded.tiles)
        assert len(local(kind).prefix(encoded).cache) == len(encoded.ids)
