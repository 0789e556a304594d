"""DenseCAM and presence, against float64 loops over the libraries' own modules."""

import math
from functools import cache, partial
from itertools import product

import numpy as np
import pytest
import torch
from scipy.special import expit

from support.slow_methods import library_text_embeddings
from support.slow_presence import Prompt, Scene
from support.tiny_models import BUILDERS, VISION
from unghost.attribution import presence
from unghost.attribution.methods.densecam import DENSECAM
from unghost.attribution.plan import view_encoder
from unghost.dictionary import default_vocabulary
from unghost.dictionary.relatives import Role

PROMPTS = ("cat", "hot dog", "giraffe")
# With many kinds, with a body, with no rivals, with a colour, and unknown to the lexicon.
VARIED = (*PROMPTS, "animal", "person arm", "doctor", "red car", "zzyzx")
FAMILIES = ["transformers-clip", "transformers-siglip"]
LAYERS = DENSECAM.default_layers(VISION["num_hidden_layers"])

# The patch grid, the tiles a side, the rows and columns that they start at, and the merged map.
WHOLE = ((4, 4), 1, (), (), (4, 4))
SQUARE = ((4, 4), 2, (0, 2), (0, 2), (6, 6))
WIDE = ((3, 5), 1, (), (), (3, 5))
TALL = ((5, 2), 2, (0, 3), (0, 1), (8, 3))
ODD = ((3, 5), 3, (0, 2, 4), (0, 3, 6), (7, 11))
CASES = [*product(BUILDERS, [WHOLE, SQUARE]), *product(FAMILIES, [WIDE, TALL, ODD])]


@pytest.fixture(scope="module")
def embed(tiny):
    @cache
    def embeddings(kind, words):
        texts = [f"a photo of a {word}." for word in words]
        return library_text_embeddings(tiny(kind).model, tiny(kind).processor, texts).numpy()

    return embeddings


@pytest.fixture(scope="module")
def scene(tiny, embed):
    return cache(lambda kind, layout: Scene(tiny(kind), layout, embed(kind, default_vocabulary())))


@pytest.mark.parametrize(
    ("kind", "layout", "layers"),
    [*((*case, None) for case in CASES), *product(BUILDERS, [WHOLE], [1, 2, 4])],
)
def test_raw_maps(tiny, scene, embed, kind, layout, layers):
    slow = scene(kind, layout)
    result = tiny(kind).explainer.explain(
        slow.image, PROMPTS, osp=False, scale="raw", layers=layers, **slow.options
    )
    expected = embed(kind, PROMPTS) @ slow.cells(layers or LAYERS).T
    np.testing.assert_allclose(result.grids, expected.reshape(-1, *slow.shape), rtol=0, atol=2e-4)


@pytest.mark.parametrize(("kind", "layout"), CASES)
def test_presence_is_that_of_the_unprojected_prompt(tiny, scene, embed, kind, layout, monkeypatch):
    if layout == WHOLE:  # little stands out to a random model, which would leave rivals no say
        monkeypatch.setattr(presence, "CUT", -3)
    slow = scene(kind, layout)
    regions, views = slow.regions(), slow.views()
    # The words that score best are the ones that a rival can put out.
    scores = (slow.vocabulary - slow.vocabulary.mean(0)) @ np.concatenate([regions, views]).T
    prompts = [*VARIED, *(default_vocabulary()[i] for i in scores.max(1).argsort()[-40::10])]
    judged = [Prompt(each, partial(embed, kind)).judged(regions, views) for each in prompts]
    evidence, rivals = zip(*judged, strict=True)

    result = tiny(kind).explainer.explain(slow.image, prompts, osp=True, **slow.options)

    np.testing.assert_allclose(result.scores.evidence, evidence, rtol=0, atol=2e-4)
    # Relative, since a random model's presences can all be near zero.
    expected = expit(presence._SLOPE * np.array(evidence))
    np.testing.assert_allclose(result.presence, expected, rtol=1e-3)
    assert result.rivals == list(rivals)
    assert any(rivals) or layout != WHOLE


@pytest.mark.parametrize(("kind", "layout"), list(product(FAMILIES, [WIDE, SQUARE])))
def test_a_cells_standing_is_nearly_that_of_hard_maxima(tiny, scene, embed, kind, layout):
    slow, explainer = scene(kind, layout), tiny(kind).explainer
    plan = explainer.embedding_plan(list(VARIED), explainer.settings(slow.options)).competing()
    standing = plan.apply(view_encoder(explainer.adapter, [plan])([slow.image])).standing[0]
    cells = slow.cells(LAYERS)
    for text, found in zip(VARIED, standing.flatten(1).numpy(), strict=True):
        prompt = Prompt(text, partial(embed, kind))
        excess = found - [prompt.score_and_standing(cell, max)[1] for cell in cells]
        counts = (max(1, np.sum(prompt.roles == role)) for role in (Role.KIND, Role.BODY))
        most = math.log(math.prod(counts)) / presence._NEARLY_MAX
        assert -2e-4 < excess.min() <= excess.max() < most + 2e-4, text


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_default_is_the_residuals_tiled_map_times_presence(tiny, scene, embed, kind):
    slow = scene(kind, SQUARE)
    result = tiny(kind).explainer.explain(slow.image, PROMPTS)
    cells, regions, views = slow.cells(LAYERS), slow.regions(), slow.views()
    for text, grid, removed in zip(PROMPTS, result.grids, result.removed, strict=True):
        prompt = Prompt(text, partial(embed, kind))
        basis = np.linalg.qr(embed(kind, tuple(word for word, _ in removed)).T)[0]
        raw = cells @ (prompt.target - basis @ (basis.T @ prompt.target))
        expected = ((raw - raw.min()) / np.ptp(raw)) ** DENSECAM.contrast
        seen = expit(presence._SLOPE * prompt.judged(regions, views)[0])
        np.testing.assert_allclose(grid.flatten() / seen, expected, rtol=0, atol=1e-3)


def test_a_map_of_negative_scores_keeps_its_peak():
    raw = torch.tensor([[[-0.3, -0.1], [-0.2, -0.3]]])
    expected = torch.tensor([[[0, 1], [0.5, 0]]])
    torch.testing.assert_close(DENSECAM.rescale(raw, "minmax", torch.ones(1)), expected)
