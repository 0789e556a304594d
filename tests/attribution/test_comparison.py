import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from support.slow_methods import library_text_embeddings
from support.tiny_models import METHODS, photo
from unghost import OSP, Comparison, UnghostError, ops
from unghost.attribution.plan import view_encoder

TEXTS = ["a photo of a cat.", "a photo of a hot dog."]


def made(grid, reference=1.0, margin=0.1, first="cat", second="dog"):
    image = Image.new("RGB", (60, 40), (120,) * 3)
    texts, grid = [first, second], torch.tensor(grid)
    presence = torch.ones(2)
    return Comparison(
        image, first, second, texts, grid, margin, reference, presence, "m", "cam", {}
    )


@pytest.mark.parametrize("kind", ["transformers-siglip", "transformers-clip"])
def test_the_margin_is_the_models_own(tiny, kind):
    case, image = tiny(kind), photo(width=32, height=32)
    with torch.no_grad():
        pixels = case.processor(images=image, return_tensors="pt")["pixel_values"]
        embedding = case.model.get_image_features(pixels).pooler_output[0].double()
    cat, hot_dog = library_text_embeddings(case.model, case.processor, TEXTS) @ F.normalize(
        embedding, dim=0
    )
    result = case.explainer.compare(image, "cat", "hot_dog")
    assert result.margin == pytest.approx(float(cat - hot_dog), abs=1e-5)
    assert result.preferred == ("cat" if cat > hot_dog else "hot_dog")
    similarity = case.explainer.explain(image, ["cat", "hot dog"]).similarity
    assert result.margin == pytest.approx(float(similarity[0] - similarity[1]), abs=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_the_map_is_that_of_the_difference_and_antisymmetric(tiny, explainer, method):
    options = {"method": method, "size": (24, 40)}
    result = explainer.compare(photo(), "cat", "hot dog", **options)
    swapped = explainer.compare(photo(), "hot dog", "cat", **options)
    assert result.map.shape == (36, 48)
    assert torch.equal(result.map, -swapped.map)
    assert (result.margin, result.preferred) == (-swapped.margin, swapped.preferred)

    case = tiny("transformers-siglip")
    cat, hot_dog = library_text_embeddings(case.model, case.processor, TEXTS).float()
    vectors = [cat, hot_dog] if METHODS[method].signed else [cat - hot_dog, hot_dog - cat]
    plan = explainer.embedding_plan(["bus"], explainer.settings(options))
    plan = plan.for_vectors(["a", "b"], torch.stack(vectors))
    raw = plan.apply(view_encoder(explainer.adapter, [plan])([photo()])).cpu().raw[0]
    peak = float((raw[0] - raw[1]).abs().max())
    assert peak > 0
    torch.testing.assert_close(result.grid, raw[0] - raw[1], rtol=0, atol=1e-3 * peak)


def test_pairs_on_one_photo_share_their_reference_and_nothing_is_projected(explainer, monkeypatch):
    monkeypatch.setattr(ops, "omp", lambda *_, **__: pytest.fail("OSP ran"))
    first, second = (explainer.compare(photo(), "cat", other) for other in ("bus", "cats"))
    assert first.reference == second.reference > 0


@pytest.mark.parametrize("method", ["densecam", "gradcam"])
def test_presence_is_that_of_explain(explainer, method):
    result = explainer.compare(photo(), "cat", "bus", method=method)
    expected = explainer.explain(photo(), ["cat", "bus"], method=method).presence
    torch.testing.assert_close(result.presence, expected, rtol=1e-3, atol=1e-6)
    assert result.to_dict()["seen"] == (expected >= 0.5).tolist()


def redness(result):
    pixels = np.asarray(result.overlay(label=False)).astype(int)
    return pixels[..., 0] - pixels[..., 2]


def test_the_overlay_is_upright_and_centred_on_zero():
    result = made([[0.0, 0.0, 2.0], [-1.0, 0.0, 0.0]])
    assert result.map[[0, 0, -1, -1], [0, -1, 0, -1]].tolist() == [0, 2, -1, 0]
    red = redness(result)
    assert (red.shape, red[0, 0], red[-1, -1]) == ((40, 60), 0, 0)
    assert red[0, -1] > 100
    assert red[-1, 0] == pytest.approx(-red[0, -1] / 2, abs=2)


def test_a_small_difference_looks_small():
    strong, faint = (redness(made([[size, -size]], reference=2)) for size in (2.0, 0.2))
    np.testing.assert_allclose(faint, strong / 10, atol=2)


def test_files_and_hostile_text(tmp_path):
    result = made([[1.0, -3.0]], margin=-0.25, first="../x<script>", second="$\\bad{$ 猫\x1b")
    (tmp_path / "comparison.png").write_text("mine")
    summary = result.save(tmp_path)
    names = {
        "comparison.png",
        *(f"comparison-2.{kind}" for kind in ("png", "overlay.png", "npz", "json")),
    }
    assert {path.name for path in tmp_path.iterdir()} == names
    assert (tmp_path / "comparison.png").read_text() == "mine"
    assert json.loads(Path(summary["files"]["json"]).read_text("utf-8")) == summary
    assert (summary["preferred"], summary["highest"], summary["lowest"]) == (result.second, 1, -3)
    with np.load(summary["files"]["arrays"], allow_pickle=False) as arrays:
        assert np.array_equal(arrays["map"], result.map)
    assert replace(result, margin=0.0).preferred is None
    assert "\x1b" not in repr(result)


def test_a_blank_thin_image_favours_neither_anywhere(explainer):
    result = explainer.compare(Image.new("RGB", (1100, 1), "white"), "cat", "bus")
    assert torch.equal(result.map, torch.zeros(1, 1100))
    assert not redness(result).any()
    assert Image.open(io.BytesIO(result._repr_png_())).format == "PNG"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"second": "cat"}, "same text"),
        ({"second": "CAT"}, "same text"),
        ({"second": ["dog", "bus"]}, "give text"),
        ({"osp": OSP(["dog"])}, "leave out osp"),
        ({"scale": "minmax"}, "leave out scale"),
        ({"threshold": 0.5}, "leave out threshold"),
        ({"method": "daam"}, "does not fit"),
    ],
)
def test_mistakes(explainer, arguments, message):
    with pytest.raises(UnghostError, match=message):
        explainer.compare(photo(), **{"first": "cat", "second": "dog"} | arguments)
