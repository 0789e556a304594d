"""What cannot be explained is refused with its true cause, and the remedy works."""

import copy

import accelerate
import pytest
import torch
import transformers

import unghost
from support import tiny_diffusion, tiny_lvlms
from support.tiny_models import photo
from unghost import Explainer, UnghostError, concepts
from unghost.models.lvlm import loading


def test_a_clip_of_another_package():
    class CLIP(torch.nn.Module):
        visual, encode_text = torch.nn.Identity(), None

    with pytest.raises(UnghostError, match="neither open_clip nor OpenAI's clip"):
        Explainer.from_model(CLIP(), print)


def test_other_layouts_of_files(model_folder, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    causes = {
        model_folder / "model.safetensors": "is a single file: give a folder",
        tmp_path: "does not name its base model",
    }
    for path, cause in causes.items():
        with pytest.raises(UnghostError, match=cause):
            Explainer.from_pretrained(path)


@pytest.mark.parametrize("part", ["vision_model", "text_model"])
def test_an_offloaded_tower(model_folder, tiny, tmp_path, part):
    case = tiny("transformers-siglip")
    places = dict.fromkeys(("vision_model", "text_model", "logit_scale", "logit_bias"), "cpu")
    model = transformers.AutoModel.from_pretrained(
        model_folder, device_map=places | {part: "disk"}, offload_folder=tmp_path
    )
    with pytest.raises(UnghostError, match=r"offloaded.*without device_map"):
        Explainer.from_model(model, case.processor)

    kept = Explainer.from_model(model := copy.deepcopy(case.model), case.processor)
    accelerate.cpu_offload(getattr(model, part), torch.device("cpu"))
    with pytest.raises(UnghostError, match="offloaded"):
        kept.explain(photo(), "cat")


def test_an_offloaded_chat_model(tmp_path):
    tiny_lvlms.BUILDERS["llava"](tmp_path)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path, device_map={"model": "cpu", "lm_head": "disk"}, offload_folder=tmp_path / "spill"
    )
    pair = model, transformers.AutoProcessor.from_pretrained(tmp_path)
    with pytest.raises(UnghostError, match=r"offloaded.*without device_map"):
        concepts.discover([photo()], pair, concepts=["cat"])


def test_an_offloaded_pipeline_is_explained_but_starts_no_run(tmp_path):
    explainer = Explainer.from_model(pipeline := tiny_diffusion.BUILDERS["sd1"](tmp_path / "sd"))
    options = {"osp": unghost.OSP(["dog"]), "size": 8}
    expected = explainer.explain(photo(), "cat", **options).grids
    for part in (pipeline.unet, pipeline.vae, pipeline.text_encoder):
        accelerate.cpu_offload(part, torch.device("cpu"))
    for result in explainer.explain_many([photo()] * 2, "cat", batch_size=1, **options):
        torch.testing.assert_close(result.grids, expected)
    photo().save(tmp_path / "photo.png")
    with pytest.raises(UnghostError, match="offloaded"):
        unghost.run(explainer, [tmp_path / "photo.png"], "cat", out=tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [((7, 0), torch.float16), ((7, 5), torch.float16), ((8, 0), torch.bfloat16)],
)
def test_a_chat_model_takes_the_half_precision_that_its_gpu_has(
    tmp_path, monkeypatch, capability, dtype
):
    tiny_lvlms.BUILDERS["llava"](tmp_path)
    load = loading.load_checkpoint
    monkeypatch.setattr(loading, "choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(loading, "load_checkpoint", lambda *a, device: load(*a))
    assert loading.load_lvlm(tmp_path).identity().behaviour.dtypes == [str(dtype)[6:]]
