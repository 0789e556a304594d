"""Models that have no description, against their libraries' own forward passes."""

import copy
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from ray import cloudpickle
from safetensors.torch import load_file, save_file

import unghost
from support import other_models, tiny_models
from support.other_models import BUILDERS, library_image, library_text
from support.tiny_models import photo
from unghost import Explainer, UnghostError
from unghost.dictionary import embedder
from unghost.models.base import UnreadableError, portable
from unghost.models.runtime import evaluating
from unghost.models.state import State

PLAIN = {"osp": False, "template": "{}", "tiles": 1, "scale": "raw"}


@pytest.fixture(autouse=True)
def _large_batches(monkeypatch):
    monkeypatch.setattr(embedder, "_BATCH", 1000)  # each model embeds the vocabulary


@pytest.fixture(scope="module")
def built():
    @cache
    def build(kind):
        model, processor = BUILDERS[kind]()
        return model, processor, Explainer.from_model(model, processor)

    return build


def own_size(explainer):
    return explainer.adapter.input_size(explainer.adapter.grid_for(None))


def own_cosine(model, processor, size, text="cat"):
    image = library_image(model, processor, photo(), size)
    return torch.cosine_similarity(image, library_text(model, processor, text), 0)


@torch.no_grad()
def features(explainer, *images):
    adapter = explainer.adapter
    pixels = np.stack([adapter.preprocess(image, own_size(explainer)) for image in images])
    return adapter.encoder(adapter.grid_for(None), 1)(torch.from_numpy(pixels))


def raw(explainer, **options):
    return explainer.explain(photo(), ["cat", "a red bus"], **PLAIN | options).grids


@pytest.mark.parametrize("kind", BUILDERS)
def test_the_cosine_is_the_librarys_own(built, kind):
    model, processor, explainer = built(kind)
    assert explainer.methods == ["densecam", "gradcam"]
    result = explainer.explain(photo(), ["a red bus", "cat"], template="{}")
    for similarity, text in zip(result.similarity, result.prompts, strict=True):
        assert abs(similarity - own_cosine(model, processor, own_size(explainer), text)) < 2e-5
    assert result.maps.shape == (2, 36, 48)
    assert result.grids.std() > 0


@pytest.mark.parametrize("kind", BUILDERS)
def test_the_map_peaks_where_a_wide_image_was_changed(built, kind):
    """The query is what a red patch adds to the library's own embedding."""
    model, processor, explainer = built(kind)
    size, (rows, columns) = own_size(explainer), explainer.adapter.grid_for(None)
    grey = Image.new("RGB", (60 * columns, 20 * rows), "grey")
    for row, column in [(1, 2), (2, 0)]:
        marked = grey.copy()
        marked.paste("red", (60 * column, 20 * row, 60 * column + 60, 20 * row + 20))
        after, before = (library_image(model, processor, i, size).detach() for i in (marked, grey))
        found = features(explainer, marked, grey)
        scores = found.embed(found.cells(1)) @ (after - before)
        assert divmod(int((scores[0] - scores[1]).argmax()), columns) == (row, column)


@pytest.mark.parametrize(
    ("kind", "layer"),
    [("resnet", "layer4"), ("openai-resnet", "layer4"), ("convnext", "trunk.stages")],
)
def test_gradcam_is_plain_autograd(built, kind, layer):
    model, processor, explainer = built(kind)
    held = []
    with model.visual.get_submodule(layer).register_forward_hook(lambda *a: held.append(a[2])):
        cosines = [own_cosine(model, processor, (128, 128), text) for text in ("cat", "a red bus")]
    gradients = [torch.autograd.grad(*pair)[0] for pair in zip(cosines, held, strict=True)]
    expected = (torch.cat(gradients).mean((2, 3), keepdim=True) * held[0]).mean(1).relu()
    assert expected.max() > 0
    with torch.inference_mode():
        ours = raw(explainer, method="gradcam")
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4 * expected.max().item())


def test_a_resnets_cells_go_through_the_values_of_its_pooler(built):
    model, processor, explainer = built("resnet")
    held, pool = [], model.visual.attnpool
    with model.visual.layer4.register_forward_hook(lambda *a: held.append(a[2])):
        library_image(model, processor, photo(), (128, 128))
    expected = pool.c_proj(pool.v_proj(held[0].flatten(2).mT + pool.positional_embedding[1:]))
    found = features(explainer, photo())
    torch.testing.assert_close(found.embed(found.cells(1)), expected)


def undescribed(model, processor, monkeypatch):
    def tower(self):
        raise UnreadableError("hidden")

    kind = type(Explainer.from_model(model, processor).adapter)
    monkeypatch.setattr(kind, "tower", tower)
    return Explainer.from_model(model, processor)


@pytest.mark.parametrize("kind", [*tiny_models.BUILDERS, "openai-vit"])
def test_what_is_found_in_a_plain_vit_is_what_its_description_says(tiny, kind, monkeypatch):
    if kind == "openai-vit":  # whose batch is along the second axis
        pair = other_models.openai(32, 2, 64, 8)
    else:
        pair = tiny(kind).model, tiny(kind).processor
    described = Explainer.from_model(*pair)
    expected, gradcam = features(described, photo(), photo(1)), raw(described, method="gradcam")
    general = undescribed(*pair, monkeypatch)
    found = features(general, photo(), photo(1))
    with torch.no_grad():
        torch.testing.assert_close(found.embed(found.cells(1)), expected.embed(expected.cells(1)))
    if "siglip" not in kind:  # where both read the last block's input
        torch.testing.assert_close(raw(general, method="gradcam"), gradcam, rtol=1e-3, atol=1e-9)


def test_queries_of_a_pooler_are_not_taken_for_cells():
    """Its second pooler reads 16 tokens, as many as there are patches."""
    model, tokenizer = other_models.coca(attentional_pool="cascade")
    visual, held = model.visual, []
    found = features(Explainer.from_model(model, tokenizer), photo())
    with visual.ln_post.register_forward_hook(lambda *a: held.append(a[2])):
        library_image(model, tokenizer, photo(), (32, 32))
    alone = visual.attn_pool_contrastive(visual.attn_pool(held[0][0, 1:, None]))[:, 0]
    torch.testing.assert_close(found.embed(found.cells(1))[0], F.normalize(alone))


def test_naflex_at_a_photos_own_shape_is_the_padded_library_pass(built):
    model, processor, explainer = built("naflex")
    wide = photo(width=56, height=24)
    given = processor.image_processor(wide, return_tensors="pt", max_num_patches=23)
    assert given["spatial_shapes"].tolist() == [[3, 7]]
    assert not given["pixel_attention_mask"].all()
    image = model.get_image_features(**given).pooler_output[0]
    result = explainer.explain(wide, "cat", **PLAIN, size=(24, 56))
    assert result.grids.shape == (1, 3, 7)
    expected = torch.cosine_similarity(image, library_text(model, processor, "cat"), 0)
    assert abs(result.similarity - expected) < 2e-6


def test_sizes_and_methods_that_a_model_cannot_have(built):
    assert raw(built("convnext")[2], size=(96, 160)).shape == (2, 3, 5)
    explainer = built("resnet")[2]
    for options, message in [
        ({"size": 192}, "does not take 192 x 192 pixels.*its own 128 x 128"),
        ({"method": "legrad"}, "legrad does not fit this model: use densecam, gradcam"),
        ({"method": "gradcam", "preset": "paper"}, "use densecam, gradcam, without that preset"),
        ({"layers": 2}, "has only 1"),
    ]:
        with pytest.raises(UnghostError, match=message):
            raw(explainer, **options)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_compiled_tower_is_refused():
    model, tokenizer = BUILDERS["convnext"]()
    model.visual.head = torch.jit.script(model.visual.head)
    with pytest.raises(UnghostError, match=r"not supported.*TorchScript"):
        Explainer.from_model(model, tokenizer)


def test_a_model_in_training_is_left_as_it_was_by_many_threads(built):
    model, tokenizer, explainer = built("resnet")
    expected, model = raw(explainer, method="gradcam"), copy.deepcopy(model).train()
    before, settings = copy.deepcopy(model.state_dict()), State(list(model.modules())).settings
    training = Explainer.from_model(model, tokenizer)
    with ThreadPoolExecutor(3) as pool:
        for maps in pool.map(lambda _: raw(training, method="gradcam"), range(4)):
            torch.testing.assert_close(maps, expected)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert State(list(model.modules())).settings == settings
    assert all(m.training and not m._forward_hooks | m._forward_pre_hooks for m in model.modules())
    assert all(weight.grad is None for weight in model.parameters())


def test_train_mode_returns_only_when_the_last_pass_is_over():
    layer = torch.nn.BatchNorm2d(1)
    first, second = evaluating(layer), evaluating(layer)
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert not layer.training
    second.__exit__(None, None, None)
    assert layer.training


@pytest.mark.parametrize("kind", ["resnet", "eva02"])
def test_half_precision_and_weights_made_in_inference_mode(built, kind):
    model, tokenizer, explainer = built(kind)
    with torch.inference_mode():
        half = Explainer.from_model(copy.deepcopy(model).half(), tokenizer)
    for method in half.methods:
        expected = raw(explainer, method=method)
        assert (raw(half, method=method) - expected).norm() < 0.05 * expected.norm()


def test_new_weights_and_statistics_are_followed(built):
    model, tokenizer, _ = built("resnet")
    kept = Explainer.from_model(model := copy.deepcopy(model).half(), tokenizer)
    for tensor in (model.visual.attnpool.c_proj.weight, model.visual.bn1.running_mean):
        was, before = kept.adapter.identity(), raw(kept)
        tensor.data[:2] += 0.5
        assert not torch.equal(raw(kept), before)
        assert torch.equal(raw(kept), raw(Explainer.from_model(model, tokenizer)))
        assert was.difference(kept.adapter.identity()) == "other weights"


def test_a_worker_gets_the_same_model_and_a_control_another(built):
    explainer = built("pe-core")[2]
    expected = raw(explainer)
    sent = cloudpickle.loads(cloudpickle.dumps(portable(explainer.adapter))).load()
    assert torch.equal(raw(Explainer(sent)), expected)
    assert not torch.allclose(raw(Explainer(explainer.adapter.with_random_vision(0))), expected)
    assert torch.equal(raw(explainer), expected)


def test_segment_and_a_run(built, tmp_path):
    explainer = built("convnext")[2]
    assert explainer.segment(photo(), ["cat", "dog"]).labels.shape == (36, 48)
    for seed in range(3):
        photo(seed).save(tmp_path / f"{seed}.png")
    table = unghost.run(explainer, tmp_path, "cat", out=tmp_path / "out").table
    expected = [explainer.explain(photo(seed), "cat").presence.item() for seed in range(3)]
    np.testing.assert_allclose(np.array(table["presence"]), expected, atol=1e-4)


@pytest.mark.parametrize(("options", "methods"), [({}, 6), ({"use_dora": True}, 2)])
def test_an_unmerged_adapter_on_and_off(options, methods):
    model, processor = tiny_models.transformers_clip()
    config = peft.LoraConfig(target_modules=["v_proj", "fc2"], init_lora_weights=False, **options)
    tuned = peft.get_peft_model(copy.deepcopy(model), config)
    merged, explainer = (
        copy.deepcopy(tuned).merge_and_unload(),
        Explainer.from_model(tuned, processor),
    )
    assert len(explainer.methods) == methods

    def agrees(plain):
        ours, theirs = (
            raw(e, method="gradcam") for e in (explainer, Explainer.from_model(plain, processor))
        )
        return (ours - theirs).norm() < 1e-3 * theirs.norm()

    assert agrees(merged)
    assert not agrees(model)
    tuned.merge_adapter()
    assert agrees(merged)
    with tuned.disable_adapter():
        assert agrees(model)
    assert agrees(merged)


def test_a_folder_with_only_an_adapter(tmp_path):
    model, processor = tiny_models.transformers_clip()
    for part in (model, processor):
        part.save_pretrained(tmp_path / "base")
    model.name_or_path = str(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    (tuned := peft.get_peft_model(model, config)).save_pretrained(folder := tmp_path / "adapter")
    loaded = Explainer.from_pretrained(folder, device="cpu")
    torch.testing.assert_close(
        raw(loaded), raw(Explainer.from_model(tuned, processor)), rtol=0, atol=1e-4
    )

    weights = {k: v.clone() for k, v in load_file(folder / "adapter_model.safetensors").items()}
    save_file(dict(list(weights.items())[1:]), folder / "adapter_model.safetensors")
    with pytest.raises(UnghostError, match="lacks 1 weights"):
        Explainer.from_pretrained(folder)
    (folder / "adapter_model.safetensors").unlink()
    torch.save(weights, folder / "adapter_model.bin")
    with pytest.raises(UnghostError, match="allow_pickle"):
        Explainer.from_pretrained(folder)
    assert torch.equal(
        raw(Explainer.from_pretrained(folder, device="cpu", allow_pickle=True)), raw(loaded)
    )


@pytest.mark.parametrize("part", ["0_CLIPModel", ""])
def test_a_folder_of_sentence_transformers(model_folder, tiny, tmp_path, part):
    shutil.copytree(model_folder, tmp_path / part, dirs_exist_ok=True)
    modules = [{"path": part, "type": "sentence_transformers.models.CLIPModel"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    loaded = Explainer.from_pretrained(tmp_path, device="cpu")
    torch.testing.assert_close(raw(loaded), raw(tiny("transformers-siglip").explainer))
    modules.append({"path": "1_Dense", "type": "sentence_transformers.models.Dense"})
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(UnghostError, match="through Dense"):
        Explainer.from_pretrained(tmp_path)


@pytest.mark.parametrize("kind", ["naflex", "dinov2-bert"])
def test_other_folders_of_transformers(built, kind, tmp_path):
    *parts, explainer = built(kind)
    for part in parts:
        part.save_pretrained(tmp_path)
    torch.testing.assert_close(
        raw(Explainer.from_pretrained(tmp_path, device="cpu")), raw(explainer)
    )


def test_blip_for_retrieval_gives_its_own_contrastive_score(tmp_path):
    model, processor = parts = other_models.blip(transformers.BlipForImageTextRetrieval)
    given = processor(photo(), "a red bus", return_tensors="pt")
    expected = model(**given, use_itm_head=False).itm_score
    for part in parts:
        part.save_pretrained(tmp_path)
    for explainer in (Explainer.from_model(*parts), Explainer.from_pretrained(tmp_path)):
        result = explainer.explain(photo(), ["cat", "a red bus"], template="{}")
        assert abs(result.similarity[1] - expected) < 1e-3  # the processor resizes otherwise
        assert raw(explainer, size=(32, 48)).shape == (2, 4, 6)


def test_a_captioner_is_not_given_a_random_text_tower(tmp_path):
    parts = other_models.blip(transformers.BlipForConditionalGeneration)
    with pytest.raises(UnghostError, match=r"no text tower.*from_pretrained"):
        Explainer.from_model(*parts)
    for part in parts:
        part.save_pretrained(tmp_path)
    with pytest.raises(UnghostError, match=r"lacks \d+ weights"):
        Explainer.from_pretrained(tmp_path)
