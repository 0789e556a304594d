"""Fine-tuned classifiers, against their own logits and plain autograd."""

import copy
import json
from functools import cache

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

import unghost
from support import tiny_datasets
from support.slow_methods import recorded_attention
from support.tiny_models import VISION, photo, scramble
from unghost import OSP, Explainer, Query, UnghostError

CLASSES = ["cat", "hot_dog", "tench, Tinca tinca", "bus"]
IMAGE, PLAIN = photo(3, 32, 32), {"osp": False, "scale": "raw", "tiles": 1}
both = pytest.mark.parametrize("family", ["Siglip", "CLIP"])


def build(family, classes=CLASSES, **options):
    config = getattr(transformers, f"{family}Config")(
        vision_config=VISION, id2label=dict(enumerate(classes)), **options
    )
    sizes = {"size": {"height": 32, "width": 32}, "do_center_crop": False}
    images = getattr(transformers, f"{family}ImageProcessor")(**sizes)
    return scramble(getattr(transformers, f"{family}ForImageClassification")(config)), images


@cache
def built(family):
    model, images = build(family)
    return model, images, Explainer.from_model(model, images)


def logits(model, images):
    pixels = images(images=IMAGE, return_tensors="pt").pixel_values
    return model(pixel_values=pixels.to(model.dtype)).logits[0]


@both
def test_scores_are_the_models_own(family):
    model, images, explainer = built(family)
    own, result = logits(model, images).detach(), explainer.explain(IMAGE, CLASSES)
    torch.testing.assert_close(result.similarity, own, rtol=0, atol=1e-4)
    torch.testing.assert_close(result.presence, own.softmax(0), rtol=0, atol=1e-5)
    best = CLASSES[own.argmax()]
    assert result.rivals == [None if name == best else best for name in CLASSES]
    compared = explainer.compare(IMAGE, "bus", "cat")
    assert compared.unit == "logits"
    assert compared.margin == pytest.approx(float(own[3] - own[0]), abs=1e-4)
    cam = explainer.explain(IMAGE, CLASSES, method="cam", **PLAIN).grids
    torch.testing.assert_close(cam.mean((1, 2)) + model.classifier.bias, own, rtol=0, atol=1e-4)


def test_labels_that_do_not_exclude_each_other_get_a_sigmoid():
    model, images = build("Siglip", problem_type="multi_label_classification")
    result = Explainer.from_model(model, images).explain(IMAGE, CLASSES)
    torch.testing.assert_close(result.presence, logits(model, images).sigmoid().detach())
    assert result.rivals == [None] * 4


@both
def test_gradients_are_those_of_autograd(family):
    model, images, explainer = built(family)
    wide, outputs = copy.deepcopy(model).double(), []
    wide.vision_model.encoder.layers[-2].register_forward_hook(lambda *a: outputs.append(a[2]))
    with recorded_attention() as matrices:
        own = logits(wide, images)
    for row in (0, 3):
        at_tokens, *at_attention = torch.autograd.grad(
            own[row], [outputs[0], *matrices[:4]], retain_graph=True
        )
        rollout = torch.eye(outputs[0].shape[1], dtype=torch.float64)
        for attention, gradient in zip(matrices, at_attention, strict=False):
            relevance = (attention * gradient).relu()[0].mean(0)
            rollout = rollout + relevance @ rollout
        expected = {
            "gradcam": (outputs[0][0] * at_tokens[0].mean(0)).mean(1).relu(),
            "attentioncam": relevance.mean(0),
            "chefercam": rollout[-16:].mean(0),
        }
        for method, values in expected.items():
            grid = explainer.explain(IMAGE, CLASSES[row], method=method, **PLAIN).grids[0]
            assert values.max() > 0
            torch.testing.assert_close(grid.flatten(), values[-16:].float(), rtol=1e-3, atol=1e-6)


@both
def test_a_head_that_was_fitted_to_colours_finds_their_cells(family):
    model, images = build(family, ["red", "blue", "grey"])
    vision, colours = model.vision_model, [(255, 0, 0), (0, 0, 255), (128, 128, 128)]
    with torch.no_grad():
        vision.embeddings.position_embedding.weight.zero_()
        for layer in vision.encoder.layers:  # so that a token says only what its patch shows
            layer.self_attn.out_proj.weight.zero_()
        flat = images(images=[Image.new("RGB", (32, 32), c) for c in colours], return_tensors="pt")
        tokens = vision(flat.pixel_values).last_hidden_state[:, -1]
        model.classifier.weight.copy_(40 * torch.linalg.pinv(tokens).T)
        model.classifier.bias.copy_(torch.tensor([0.0, 0, -38]))
    explainer, pixels = Explainer.from_model(model, images), np.full((64, 128, 3), 128, np.uint8)
    pixels[16:32, 96:] = colours[0]
    for method in ("cam", "densecam"):
        result = explainer.explain(pixels, ["red", "blue"], method=method, tiles=1)
        assert divmod(int(result.grids[0].argmax()), 4) == (1, 3)
        assert result.maps[0].max() > 0.3 > 0.1 > result.maps[1].max()
    pixels[:, 64:] = colours[0]
    labels = explainer.segment(pixels, ["blue", "red"]).labels
    assert (labels[:, 80:] == 1).all()
    assert (labels[:, :48] == -1).all()


def test_osp_takes_out_what_the_softmax_ignores_and_the_classes_that_are_named():
    model, images, explainer = built("Siglip")
    shifted = copy.deepcopy(model)
    shifted.classifier.weight.data += torch.arange(32.0) / 10
    first, second = (
        each.explain(IMAGE, CLASSES, scale="raw").grids
        for each in (explainer, Explainer.from_model(shifted, images))
    )
    torch.testing.assert_close(first, second, rtol=0, atol=1e-4)
    cat, _, _, bus = (weight := model.classifier.weight.detach()) - weight.mean(0)
    plan = explainer.plan(["cat"], explainer.settings({"osp": OSP(["bus"])}))
    unit = F.normalize(bus, dim=0)
    torch.testing.assert_close(plan.queries[0], cat - (cat @ unit) * unit)


def test_a_class_is_found_by_any_spelling_and_never_guessed():
    result = built("CLIP")[2].explain(IMAGE, ["Hot dog", "tench"])
    assert result.texts == CLASSES[1:3]
    explainer = Explainer.from_model(*build("CLIP", ["crane", "cat", "crane"]))
    for call, cause in [
        (lambda: explainer.explain(IMAGE, "dog"), "no class 'dog': use one of 'crane', 'cat'"),
        (lambda: explainer.explain(IMAGE, "crane"), "fits 2"),
        (lambda: explainer.explain(IMAGE, Query.from_image(IMAGE, name="cat")), "only its classes"),
        (lambda: explainer.explain(IMAGE, "cat", template="{}"), "reads no text"),
        (lambda: explainer.explain(IMAGE, "cat", preset="paper"), "reads no text"),
        (lambda: explainer.segment(IMAGE, "cat", within="crane"), "reads text"),
        (lambda: Explainer.from_model(build("CLIP")[0]), "image processor"),
        (lambda: Explainer.from_model(*build("CLIP", ["age"])), "regressor"),
    ]:
        with pytest.raises(UnghostError, match=cause):
            call()


def test_the_model_is_followed_as_it_changes():
    model, images = build("Siglip")
    explainer = Explainer.from_model(model.train(), images)
    model.classifier.weight.data *= -2
    with torch.inference_mode():
        similarity = explainer.explain(IMAGE, CLASSES).similarity
    assert model.training
    torch.testing.assert_close(similarity, logits(model, images).detach(), rtol=0, atol=1e-4)
    model.classifier.register_forward_hook(lambda *a: a[2].tanh())
    with pytest.raises(UnghostError, match="other logits"):
        explainer.explain(IMAGE, "cat")


@both
def test_a_folder_is_explained_and_run_over(family, tmp_path, run_cli):
    model, images, _ = built(family)
    model.save_pretrained("tuned")
    images.save_pretrained("tuned")
    IMAGE.save("a.png")
    own = logits(model, images).softmax(0).tolist()
    (summary,) = json.loads(
        run_cli("explain", "a.png", "-p", "bus", "--model", "tuned", "--json").out
    )
    assert summary["prompts"][0]["presence"] == pytest.approx(own[3], abs=1e-5)

    def run():
        return unghost.run(
            Explainer.from_pretrained("tuned"), "a.png", CLASSES, out="o", segment=True
        )

    assert run().table["presence"].to_pylist() == pytest.approx(own, abs=1e-5)
    config = json.loads((file := tmp_path / "tuned/config.json").read_text())
    file.write_text(json.dumps(config | {"id2label": dict(enumerate(CLASSES[::-1]))}))
    with pytest.raises(UnghostError, match="other settings"):
        run()


def test_it_is_evaluated_against_masks(tmp_path):
    explainer = Explainer.from_model(*build("CLIP", tiny_datasets.CLASSES))
    coco = tiny_datasets.write_coco(tmp_path, images=3)
    # Its rows are no unit embeddings, so their products would pass for cosines.
    with pytest.raises(UnghostError, match="Leakage needs a model that reads text"):
        unghost.evaluation.leakage_study(explainer, coco)
    rows = list(unghost.evaluation.evaluate(explainer, coco).rows())
    assert len({row["image"] for row in rows}) == 3
    assert {row["protocol"] for row in rows} == {"absent", "other-object"}
    with pytest.raises(UnghostError, match="nearest protocol needs a model that reads text"):
        unghost.evaluation.evaluate(explainer, coco, protocols="nearest")
    with pytest.raises(UnghostError, match="chili does not fit this model"):
        unghost.evaluation.tune(explainer, coco, method="chili")


def test_classifiers_that_are_not_read_are_refused_as_classifiers(tmp_path):
    naflex, images = build("Siglip2")
    naflex.save_pretrained(tmp_path / "naflex")
    with pytest.raises(UnghostError, match="is a classifier of type 'siglip2'"):
        Explainer.from_model(naflex, images)
    with pytest.raises(UnghostError, match="is a classifier of type 'siglip2'"):
        Explainer.from_pretrained(tmp_path / "naflex")

    model = build("Siglip")[0]
    model.save_pretrained(tmp_path / "base")
    model.name_or_path = str(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["classifier"])
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(UnghostError, match=r"adapter for a SiglipFor.*merge_and_unload"):
        Explainer.from_pretrained(tmp_path / "adapter")
