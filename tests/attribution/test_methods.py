"""Every method on every adapter, against plain autograd through the library's own forward pass."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
from sklearn.linear_model import orthogonal_mp

import unghost
from support.slow_methods import Slow, library_text_embeddings
from support.tiny_models import BUILDERS, open_clip_model, photo, pixels, timm_config
from unghost.dictionary import default_vocabulary
from unghost.models.vit import trace

METHODS = ["cam", "gradcam", "legrad", "chefercam", "attentioncam"]
PROMPTS = ["cat", "hot dog", "giraffe"]
DISTRACTORS = ["dog", "sofa", "tree", "zebra", "pizza", "bus"]
FAMILIES = ["transformers-clip", "transformers-siglip"]


@pytest.fixture(scope="module")
def slow(tiny):
    @cache
    def build(kind, size=(32, 32)):
        given = pixels(tiny(kind).explainer, photo(), size)
        return Slow(tiny(kind).model, given, (size[0] // 8, size[1] // 8))

    return build


def embed(case, words):
    return library_text_embeddings(
        case.model, case.processor, [f"a photo of a {w}." for w in words]
    )


def assert_same_maps(actual, expected):
    expected = torch.stack(expected)
    assert expected.abs().amax() > 0
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=2e-4 * expected.abs().max())


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", BUILDERS)
def test_plain_maps_match_autograd(tiny, slow, kind, method, preset):
    case = tiny(kind)
    empty = library_text_embeddings(case.model, case.processor, ["a photo of a"])[0]
    reference = getattr(slow(kind), method)
    expected = [reference(query, preset == "paper", empty=empty) for query in embed(case, PROMPTS)]
    result = case.explainer.explain(
        photo(), PROMPTS, method=method, preset=preset, osp=False, scale="raw", size=32
    )
    assert_same_maps(result.grids, expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", FAMILIES)
def test_osp_maps_are_those_of_scikit_learns_residual(tiny, slow, kind, method):
    case = tiny(kind)
    targets, atoms = embed(case, PROMPTS), embed(case, DISTRACTORS)
    codes = torch.from_numpy(orthogonal_mp(atoms.T.numpy(), targets.T.numpy(), n_nonzero_coefs=3)).T
    residuals = torch.nn.functional.normalize(targets - codes @ atoms, dim=-1)
    osp = unghost.OSP(DISTRACTORS, max_atoms=3, max_cosine=None)
    result = case.explainer.explain(photo(), PROMPTS, method=method, osp=osp, scale="raw")
    assert_same_maps(result.grids, [getattr(slow(kind), method)(r, False) for r in residuals])
    for removed, code in zip(result.removed, codes.tolist(), strict=True):
        expected = {word: c for word, c in zip(DISTRACTORS, code, strict=True) if c}
        assert dict(removed) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("layers", [1, 3, 4])
@pytest.mark.parametrize("method", ["gradcam", "legrad", "chefercam"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_layers(tiny, slow, kind, method, layers):
    case = tiny(kind)
    expected = [getattr(slow(kind), method)(q, False, layers) for q in embed(case, PROMPTS)]
    result = case.explainer.explain(
        photo(), PROMPTS, method=method, layers=layers, osp=False, scale="raw"
    )
    assert_same_maps(result.grids, expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", FAMILIES)
def test_untrained_size_one_query_at_a_time(tiny, slow, kind, method, monkeypatch):
    monkeypatch.setitem(trace._CHUNK_ELEMENTS, "cpu", 1)
    case = tiny(kind)
    expected = [getattr(slow(kind, (24, 56)), method)(q, False) for q in embed(case, PROMPTS)]
    result = case.explainer.explain(
        photo(), PROMPTS, method=method, size=(24, 56), osp=False, scale="raw"
    )
    assert_same_maps(result.grids, expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["transformers-siglip", "open_clip-siglip-registers"])
def test_many_prompts_through_the_poolers_jacobian(tiny, slow, kind, method):
    case, crowd = tiny(kind), [*PROMPTS, *default_vocabulary()[:40]]
    expected = [getattr(slow(kind), method)(q, False) for q in embed(case, PROMPTS)]
    options = {"method": method, "osp": False, "scale": "raw"}
    _, result = case.explainer.explain_many([photo(1), photo()], crowd, **options)
    assert_same_maps(result.grids[: len(PROMPTS)], expected)


def test_the_jacobian_of_a_pooler_with_a_projection():
    model, processor = open_clip_model(timm_config(projection="linear"))
    case = SimpleNamespace(model=model, processor=processor)
    explainer = unghost.Explainer.from_model(model, processor)
    reference = Slow(model, pixels(explainer, photo(), (32, 32)), (4, 4))
    options = {"method": "legrad", "osp": False, "scale": "raw"}
    result = explainer.explain(photo(), [*PROMPTS, *default_vocabulary()[:40]], **options)
    assert_same_maps(result.grids[:3], [reference.legrad(q, False) for q in embed(case, PROMPTS)])
