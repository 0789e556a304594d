import json
import shutil
import sys
from unittest import mock

import open_clip
import pytest
import torch
import transformers
from huggingface_hub import errors
from safetensors.torch import load_file, save_file

from support import tiny_models
from support.tiny_models import photo
from unghost import Explainer, UnghostError
from unghost.models import hub


def same_maps(first, second):
    a, b = (e.explain(photo(), "cat", osp=False, scale="minmax").grids for e in (first, second))
    assert a.max() == 1
    torch.testing.assert_close(a, b, rtol=0, atol=1e-4)


@pytest.fixture
def folder(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "mödel copy")


@pytest.mark.parametrize("kind", ["transformers-clip", "transformers-siglip"])
def test_a_transformers_folder(tiny, kind, tmp_path):
    tiny(kind).model.save_pretrained(tmp_path)
    tiny(kind).processor.save_pretrained(tmp_path)
    same_maps(Explainer.from_pretrained(tmp_path, device="cpu"), tiny(kind).explainer)


@pytest.mark.parametrize("config", [tiny_models.open_clip_config(), tiny_models.timm_config()])
def test_an_open_clip_folder(config, tmp_path):
    expected = Explainer.from_model(*tiny_models.save_open_clip(config, tmp_path))
    same_maps(Explainer.from_pretrained(tmp_path, device="cpu"), expected)
    half = Explainer.from_pretrained(f"local-dir:{tmp_path}", dtype="float16")
    assert half.explain(photo(), "cat", scale="minmax").grids.max() == 1


def test_open_clip_weights_by_tag(tmp_path, monkeypatch):
    config = tiny_models.open_clip_config()
    trained = tiny_models.save_open_clip(config | {"quick_gelu": True}, tmp_path)
    tag = {"hf_hub": "someone/tiny/", "quick_gelu": True}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", config)
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tiny", {"mine": tag})

    def download(repo_id, filename, **_):
        assert repo_id == "someone/tiny"
        return str(tmp_path / filename)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(open_clip.pretrained, "hf_hub_download", download)
    loaded = Explainer.from_pretrained("open_clip:Tiny/mine", device="cpu")
    same_maps(loaded, Explainer.from_model(*trained))
    with pytest.raises(UnghostError, match="try open_clip:Tiny/mine"):
        Explainer.from_pretrained("open_clip:Tiny/mien")


def test_the_architecture_of_llavas_vision_tower():
    """ViT-L/14 at 336 px, with its true width and grid, and two of its 24 layers."""
    large = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    model, processor = tiny_models.transformers_clip(
        **large, num_hidden_layers=2, image_size=336, patch_size=14
    )
    result = Explainer.from_model(model, processor).explain(photo(), "cat", method="legrad")
    assert result.grids.shape == (1, 24, 24)
    assert result.grids.max() > 0


def test_torchs_own_attention_in_older_open_clip_releases():
    model, tokenizer = tiny_models.open_clip_model(tiny_models.open_clip_config())
    older, _ = tiny_models.open_clip_model(tiny_models.open_clip_config())
    for block in older.visual.transformer.resblocks:
        attention = torch.nn.MultiheadAttention(32, 4, batch_first=True)
        attention.load_state_dict(block.attn.state_dict())
        block.attn = attention
        block.attention = lambda q_x, a=attention, **_: a(q_x, q_x, q_x)[0]
    same_maps(Explainer.from_model(older, tokenizer), Explainer.from_model(model, tokenizer))


def test_pickled_weights_need_consent(folder, tiny):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(UnghostError, match="allow_pickle"):
        Explainer.from_pretrained(folder)
    allowed = Explainer.from_pretrained(folder, allow_pickle=True, device="cpu")
    same_maps(allowed, tiny("transformers-siglip").explainer)


def test_pickled_open_clip_weights_need_consent(tmp_path):
    model, _ = tiny_models.save_open_clip(tiny_models.open_clip_config(), tmp_path)
    (tmp_path / "open_clip_model.safetensors").unlink()
    with pytest.raises(UnghostError, match="Could not load"):
        Explainer.from_pretrained(tmp_path)  # not a model with random weights
    torch.save(model.state_dict(), tmp_path / "open_clip_pytorch_model.bin")
    with pytest.raises(UnghostError, match="allow_pickle"):
        Explainer.from_pretrained(tmp_path)


def drop_text_weights(folder):
    weights = load_file(folder / "model.safetensors")
    kept = {key: value.clone() for key, value in weights.items() if "text_model" not in key}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def retype(folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "llava"}))


def drop_tokenizer(folder):
    for path in [*folder.glob("tokenizer*"), *folder.glob("spiece*")]:
        path.unlink()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_text_weights, "lacks .* weights"),
        (retype, "clip-vit-large-patch14-336"),
        (drop_tokenizer, "tokenizer"),
        (lambda folder: (folder / "config.json").unlink(), r"no config\.json"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "Could not load"),
    ],
)
def test_a_damaged_folder(folder, damage, message):
    damage(folder)
    with pytest.raises(UnghostError, match=message):
        Explainer.from_pretrained(folder)


def refusal(kind, status):
    response = mock.Mock(status_code=status, headers={})
    return kind("refused", response=response)


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (refusal(errors.RepositoryNotFoundError, 401), "no folder or public model .* spelling"),
        (refusal(errors.GatedRepoError, 403), "gated: accept its terms"),
        (errors.LocalEntryNotFoundError("no connection"), "cannot be reached"),
    ],
)
def test_hub_failures_take_one_line(monkeypatch, failure, message):
    def download(*_):
        raise failure

    monkeypatch.setattr(hub, "hf_hub_download", download)
    with pytest.raises(UnghostError, match=message) as caught:
        Explainer.from_pretrained("someone/siglpi")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "/no/such/folder"}, "neither a folder nor a hub name"),
        ({"device": "tpu"}, "not available"),
        ({"dtype": "int8"}, "Unknown dtype"),
    ],
)
def test_bad_loading_options(options, message):
    with pytest.raises(UnghostError, match=message):
        Explainer.from_pretrained(**options)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "open_clip", None)
    with pytest.raises(UnghostError, match=r"\[open-clip\]"):
        Explainer.from_pretrained("open_clip:ViT-B-16/laion2b_s34b_b88k")


def test_a_tower_that_differs_from_its_description_is_not_misread():
    model, tokenizer = tiny_models.open_clip_model(tiny_models.open_clip_config(qk_norm=True))
    explainer = Explainer.from_model(model, tokenizer)
    assert explainer.methods == ["densecam", "gradcam"]
    expected = model.encode_image(tiny_models.pixels(explainer, photo(), (32, 32))[None])
    torch.testing.assert_close(
        explainer.adapter.embed_images([photo()]), expected / expected.norm()
    )


def test_a_hook_that_acts_only_on_many_patches_is_seen():
    def keep_ten_tokens(module, arguments):
        return arguments[0][:, :10], *arguments[1:]

    model, processor = tiny_models.transformers_clip()
    hook = model.vision_model.encoder.layers[0].register_forward_pre_hook(keep_ten_tokens)
    explainer = Explainer.from_model(model, processor)
    expected = model.get_image_features(tiny_models.pixels(explainer, photo(), (32, 32))[None])
    unit = torch.nn.functional.normalize(expected.pooler_output)
    torch.testing.assert_close(explainer.adapter.embed_images([photo()]), unit)
    assert explainer.explain(photo(), "cat", tiles=1).grids.shape == (1, 4, 4)
    hook.remove()
    assert explainer.explain(photo(), "cat", method="legrad").grids.shape == (1, 4, 4)


def test_wrong_things_given_to_from_model(tiny):
    clip, other = tiny("transformers-clip"), tiny("open_clip-clip")
    vision_only = transformers.CLIPVisionModel(clip.model.config.vision_config)
    for model, processor, message in [
        (clip.model, clip.processor.tokenizer, "needs its processor"),
        (other.model, None, "needs its tokenizer"),
        (vision_only, clip.processor, "vision tower alone"),
        ("google/siglip-base-patch16-224", None, "use from_pretrained"),
    ]:
        with pytest.raises(UnghostError, match=message):
            Explainer.from_model(model, processor)


def test_nan_weights_are_an_error_not_a_map():
    model, processor = tiny_models.transformers_clip()
    explainer = Explainer.from_model(model, processor)
    with torch.no_grad():
        model.vision_model.encoder.layers[1].mlp.fc1.weight[0, 0] = torch.nan
    with pytest.raises(UnghostError, match="NaN"):
        explainer.explain(photo(), "cat")
