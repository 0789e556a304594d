"""The split of the cosine, against the library's own cosine and its own modules."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from support import other_models
from support.slow_chili import assert_close, embed, random_preset, slow_chili
from support.tiny_models import BUILDERS, open_clip_model, photo, pixels, timm_config
from unghost import OSP, Explainer, UnghostError
from unghost.models.vit import trace

PROMPTS = ["cat", "hot dog"]
CLIP, SIGLIP = "transformers-clip", "transformers-siglip"


def assert_sums(result, cosines):
    by_head = result.heads.sum((1, 2)) + result.mlps.sum(1) + result.constant
    for total in (result.cosine, by_head, sum(result.totals.values())):
        torch.testing.assert_close(total.double(), cosines.double(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", BUILDERS)
def test_every_part_is_the_librarys_and_they_sum_to_its_cosine(tiny, kind, monkeypatch):
    monkeypatch.setitem(trace._CHUNK_ELEMENTS, "cpu", 1)
    case, slow = tiny(kind), slow_chili(tiny, kind)
    preset, queries = random_preset(case.explainer), embed(case, PROMPTS)
    _, result = case.explainer.decomposer(PROMPTS, {"preset": preset})([photo(1), photo()])
    assert_sums(result, queries @ F.normalize(slow.embedding.detach(), dim=0))

    shares = (slow.of_tokens @ queries.T).movedim(-1, 0)
    assert_close(result.heads, shares.sum(-1))
    assert_close(result.mlps, queries @ slow.of_mlps.T)
    own = shares[..., : -slow.patches].sum(-1)
    torch.testing.assert_close(result.class_token.double(), own, rtol=0, atol=1e-6)
    each, filtered = map(np.stack, zip(*map(slow.maps, queries), strict=True))
    weights = np.array(preset.settings.head_weights.values)[..., None, None]
    assert_close(result.object_grids, (weights * filtered).sum((1, 2)))
    assert_close(result.context_grids, ((1 - weights) * filtered).sum((1, 2)))
    assert_close(result.pseudo_register_grids, (each - filtered).sum((1, 2)))


@pytest.mark.parametrize("kind", ["openai", "projected pooler"])
def test_other_towers_sum_to_their_cosine_without_weights(kind):
    if kind == "openai":
        model, processor = other_models.openai(32, 2, 128, 8)
        tokens = other_models.clip_package().tokenize("a photo of a cat.", 24)
    else:
        model, processor = open_clip_model(timm_config(projection="linear"))
        tokens = processor("a photo of a cat.")
    explainer = Explainer.from_model(model, processor)
    with torch.no_grad():
        embedding = model.encode_image(pixels(explainer, photo(), (32, 32))[None])
        cosine = F.cosine_similarity(embedding, model.encode_text(tokens))
    result = explainer.decompose(photo(), "cat")
    assert_sums(result, cosine)
    assert list(result.grids) == ["filtered", "pseudo_register"]
    with pytest.raises(UnghostError, match="need head weights: run `unghost tune"):
        _ = result.context_grids


def test_with_osp_the_object_map_is_the_methods(tiny):
    explainer = tiny(CLIP).explainer
    osp = OSP(["dog", "sofa"], max_cosine=None)
    options = {"preset": random_preset(explainer), "osp": osp, "size": (24, 40)}
    result = explainer.decompose(photo(), PROMPTS, **options)
    expected = explainer.explain(photo(), PROMPTS, scale="raw", **options)
    assert_close(result.object_grids, expected.grids.double())
    assert result.removed == expected.removed
    assert torch.equal(result.presence, expected.presence)
    assert_sums(result, result.cosine)
    assert not torch.allclose(result.cosine, expected.similarity, atol=1e-3)


def test_the_command_writes_what_python_gives(tiny, run_cli, model_folder, tmp_path):
    explainer = tiny(SIGLIP).explainer
    (preset := random_preset(explainer)).save(tmp_path / "p.json")
    photo().save(tmp_path / "a.png")
    shown = run_cli(
        "decompose", "a.png", "-p", "$a$", "--preset", "p.json", "--model", model_folder
    )
    expected = explainer.decompose(photo(), "$a$", preset=preset)
    assert f"{expected.cosine.item():+.4f}" in shown.out
    summary = json.loads((tmp_path / "unghost-decompositions/a.json").read_text())
    (prompt,) = summary["prompts"]
    assert sum(prompt["totals"].values()) == pytest.approx(prompt["cosine"], abs=1e-5)
    assert summary["settings"]["head_weights"] == preset.settings.head_weights.checksum
    assert summary["settings"]["osp"] is None
    arrays = np.load(summary["files"]["arrays"])
    for name in ("heads", "class_token", "mlps", "object_grids", "context_grids"):
        np.testing.assert_allclose(arrays[name], getattr(expected, name), atol=1e-6)
    assert Image.open(summary["files"]["figure"]).width > 1000


def test_it_draws_itself_without_weights(tiny):
    assert tiny(CLIP).explainer.decompose(photo(), "cat")._repr_png_().startswith(b"\x89PNG")


def test_refusals(tiny):
    explainer, others = tiny(CLIP).explainer, random_preset(tiny(SIGLIP).explainer)
    mistakes = {"tiles": 2, "layers": 1, "scale": "minmax", "method": "legrad"}
    for name, value in mistakes.items():
        with pytest.raises(UnghostError, match=f"leave out (the )?{name}"):
            explainer.decompose(photo(), "cat", **{name: value})
    with pytest.raises(UnghostError, match="has other weights"):
        explainer.decompose(photo(), "cat", preset=others)
