"""A spot on an oblong photo changes the patches and the tokens whose cells lie on it."""

from functools import cache

import pytest
import torch
from PIL import Image

from support.tiny_lvlms import BUILDERS, make_local
from unghost.models.lvlm import wrap_lvlm

SPLITTING = ["smolvlm", "smolvlm2", "gemma3", "onevision", "internvl"]
CASES = [(kind, False) for kind in BUILDERS] + [(kind, True) for kind in SPLITTING]


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    @cache
    def build(kind):
        model, processor = BUILDERS[kind](tmp_path_factory.mktemp("lvlm"))
        return wrap_lvlm(make_local(model), processor)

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


@pytest.mark.parametrize("kind", SPLITTING)
def test_slivers_and_specks_can_be_split(local, kind):
    for size in [(1, 1), (5000, 1), (3, 290)]:
        encoded = local(kind).encode(Image.new("RGB", size), split=True)
        assert all(tile.tokens.numel() for tile in encoded.tiles)
        assert len(local(kind).prefix(encoded).cache) == len(encoded.ids)
