"""DenseCAM and presence, against float64 loops over the libraries' own modules."""

from functools import cache
from itertools import product

import pytest
import torch

from support.slow_methods import Slow, library_text_embeddings, mosaic
from support.tiny_models import BUILDERS, photo, pixels
from unghost.attribution.methods.densecam import DENSECAM, SIGMA
from unghost.attribution.presence import REGION_SIGMA
from unghost.dictionary import default_vocabulary

PROMPTS = ("cat", "hot dog", "giraffe")
FAMILIES = ["transformers-clip", "transformers-siglip"]
CELL = 8  # pixels, of a patch and of a cell of the merged map

# The patch grid, the tiles a side, the rows and columns that they start at, and the merged map.
WHOLE = ((4, 4), 1, (), (), (4, 4))
SQUARE = ((4, 4), 2, (0, 2), (0, 2), (6, 6))
ODD = ((3, 5), 3, (0, 2, 4), (0, 3, 6), (7, 11))
CASES = [*product(BUILDERS, [WHOLE, SQUARE]), *product(FAMILIES, [ODD])]


class Reference:
    def __init__(self, case, layout):
        self.grid, tiles, tops, lefts, self.shape = layout
        height, width = size = self.grid[0] * CELL, self.grid[1] * CELL
        self.image = photo(width=self.shape[1] * CELL, height=self.shape[0] * CELL)
        self.options = {"method": "densecam", "size": size, "tiles": tiles}

        def view(image):
            return Slow(case.model, pixels(case.explainer, image, size), self.grid)

        self.whole = view(self.image)
        self.tiles = {
            (y, x): view(self.image.crop((x * CELL, y * CELL, x * CELL + width, y * CELL + height)))
            for y, x in product(tops, lefts)
        }

    def merged(self, compute):
        if not self.tiles:
            return compute(self.whole)
        tiles = {corner: compute(view) for corner, view in self.tiles.items()}
        return mosaic(compute(self.whole), tiles, self.grid, self.shape)

    def maps(self, queries, layers=1):
        return torch.stack(
            [self.merged(lambda view, q=q: view.densecam(q, SIGMA, layers)) for q in queries]
        )

    def presence(self, targets, vocabulary):
        best = [
            self.merged(lambda view, t=t: view.standard_scores(t, vocabulary, REGION_SIGMA)).max()
            for t in targets
        ]
        return 1 / (1 + torch.exp(-4 * (torch.stack(best) - 2.7)))


@pytest.fixture(scope="module")
def reference(tiny):
    return cache(lambda kind, layout: Reference(tiny(kind), layout))


@pytest.fixture(scope="module")
def embed(tiny):
    @cache
    def embeddings(kind, words):
        texts = [f"a photo of a {word}." for word in words]
        return library_text_embeddings(tiny(kind).model, tiny(kind).processor, texts)

    return embeddings


@pytest.mark.parametrize(("kind", "layout"), CASES)
def test_raw_maps(tiny, reference, embed, kind, layout):
    slow = reference(kind, layout)
    result = tiny(kind).explainer.explain(
        slow.image, PROMPTS, osp=False, scale="raw", **slow.options
    )
    expected = slow.maps(embed(kind, PROMPTS))
    torch.testing.assert_close(result.grids.double(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("layers", [1, 2, 4])
@pytest.mark.parametrize("kind", BUILDERS)
def test_layers(tiny, reference, embed, kind, layers):
    slow = reference(kind, WHOLE)
    result = tiny(kind).explainer.explain(
        slow.image, PROMPTS, osp=False, scale="raw", layers=layers, **slow.options
    )
    expected = slow.maps(embed(kind, PROMPTS), layers)
    torch.testing.assert_close(result.grids.double(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("kind", "layout"), CASES)
def test_presence_is_that_of_the_unprojected_prompt(tiny, reference, embed, kind, layout):
    slow = reference(kind, layout)
    expected = slow.presence(embed(kind, PROMPTS), embed(kind, default_vocabulary()))
    result = tiny(kind).explainer.explain(slow.image, PROMPTS, osp=True, **slow.options)
    # Relative, since a random model's presences can all be near zero.
    torch.testing.assert_close(result.presence.double(), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_default_is_the_residuals_tiled_map_times_presence(tiny, reference, embed, kind):
    slow, targets = reference(kind, SQUARE), embed(kind, PROMPTS)
    result = tiny(kind).explainer.explain(slow.image, PROMPTS)
    presences = slow.presence(targets, embed(kind, default_vocabulary()))
    for i, (target, removed) in enumerate(zip(targets, result.removed, strict=True)):
        basis = torch.linalg.qr(embed(kind, tuple(word for word, _ in removed)).T).Q
        (raw,) = slow.maps([target - basis @ (basis.T @ target)])
        expected = ((raw - raw.min()) / (raw.max() - raw.min())) ** DENSECAM.contrast
        torch.testing.assert_close(
            result.grids[i] / presences[i], expected.float(), rtol=0, atol=1e-3
        )


def test_a_map_of_negative_cosines_keeps_its_peak():
    raw = torch.tensor([[[-0.3, -0.1], [-0.2, -0.3]]])
    expected = torch.tensor([[[0, 1], [0.5, 0]]])
    torch.testing.assert_close(DENSECAM.rescale(raw, "minmax", torch.ones(1)), expected)
