"""Which pipelines load, and what the others are told."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.tiny_diffusion import BUILDERS
from unghost._utils.errors import UnghostError
from unghost.models.diffusion.loading import is_diffusion, load_diffusion, wrap_pipeline

UNET = "unet/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sd1")
    BUILDERS["sd1"](folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_pipeline_is_known_by_its_index(folder):
    assert is_diffusion(folder)
    assert not is_diffusion(folder / "unet")
    assert not is_diffusion("open_clip:ViT-B-16/openai")


@pytest.mark.parametrize(
    ("file", "changes", "reason"),
    [
        ("model_index.json", {"_class_name": "StableDiffusion3Pipeline"}, "StableDiffusion3"),
        ("model_index.json", {"_class_name": "FluxPipeline"}, "Flux"),
        ("model_index.json", {"_class_name": "StableDiffusionInpaintPipeline"}, "Inpaint"),
        ("model_index.json", {"unet": ["my_code", "MyUNet"]}, "MyUNet"),
        ("model_index.json", {"text_encoder": [None, None]}, "text_encoder is missing"),
        ("model_index.json", {"scheduler": ["my_code", "Mine"]}, "scheduler is Mine"),
        ("unet/config.json", {"in_channels": 9}, "9 channels"),
        ("unet/config.json", {"class_embed_type": "projection"}, "class_embed_type"),
    ],
)
def test_other_families_are_refused_before_any_weights_load(folder, file, changes, reason):
    for weights in list(folder.glob("*/*.safetensors")):
        weights.unlink()
    edit(folder / file, **changes)
    with pytest.raises(UnghostError, match=rf"{reason}.*1\.x.*SDXL"):
        load_diffusion(folder)


def test_what_is_no_pipeline_is_refused():
    with pytest.raises(UnghostError, match=r"it is a Linear.*SDXL"):
        wrap_pipeline(torch.nn.Linear(1, 1))


def test_pickles_need_permission(folder):
    weights = load_file(folder / UNET)
    torch.save(weights, (folder / UNET).with_suffix(".bin"))
    (folder / UNET).unlink()
    with pytest.raises(UnghostError, match="allow_pickle"):
        load_diffusion(folder)
    unet = load_diffusion(folder, device="cpu", allow_pickle=True).pipeline.unet
    assert torch.equal(unet.conv_in.weight, weights["conv_in.weight"])


def test_a_folder_with_only_the_fp16_variant_loads(folder):
    expected = load_file(folder / UNET)["conv_in.weight"]
    for weights in list(folder.glob("*/*.safetensors")):
        weights.rename(weights.with_suffix(".fp16.safetensors"))
    assert torch.equal(load_diffusion(folder, device="cpu").pipeline.unet.conv_in.weight, expected)


def test_missing_weights_are_not_made_up(folder):
    weights = load_file(folder / UNET)
    del weights["conv_in.bias"]
    save_file(weights, folder / "part", {"format": "pt"})
    (folder / "part").replace(folder / UNET)
    with pytest.raises(UnghostError, match=r"lacks 1 weights, such as conv_in\.bias"):
        load_diffusion(folder)


def test_a_missing_tokenizer_is_named(folder):
    shutil.rmtree(folder / "tokenizer")
    with pytest.raises(UnghostError, match="has no tokenizer/"):
        load_diffusion(folder)


def test_a_missing_diffusers_names_its_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(UnghostError, match=r"\[diffusion\]"):
        load_diffusion(folder)
