"""The default model, with its trained weights, on photos that scikit-image ships."""

import json
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
import transformers
from huggingface_hub import hf_hub_download

import unghost
from support import SHARED_DATA
from support.slow_methods import Slow, library_text_embeddings
from unghost.attribution.explainer import DEFAULT_MODEL
from unghost.data.datasets import open_dataset
from unghost.data.images import load_image

pytestmark = pytest.mark.weights


def test_the_demo_lights_what_is_there_and_nothing_else(run_cli):
    done = run_cli("demo", "--json")
    (summary,) = json.loads(done.out)
    assert summary["settings"]["osp"]["backend"] != "torch"
    arrays = np.load(summary["files"]["arrays"])
    maps = dict(zip(arrays["prompts"], arrays["maps"], strict=True))
    boxes = {"helmet": np.s_[340:, 275:], "space shuttle": np.s_[:290, 350:470]}
    for prompt, box in boxes.items():
        assert maps[prompt][box].max() == maps[prompt].max() > 0.8
    assert max(maps["dog"].max(), maps["hard hat"].max()) < 0.1
    assert [each["rival"] for each in summary["prompts"]] == [None, None, "space helmet", None]


def test_legrad_matches_autograd_on_trained_weights(siglip):
    image, prompts = load_image(skimage.data.coffee()), ["spoon", "a much longer kind of prompt"]
    model, processor = (
        siglip.adapter.model,
        transformers.AutoProcessor.from_pretrained(DEFAULT_MODEL),
    )
    if model.device.type != "cpu":
        model = transformers.AutoModel.from_pretrained(DEFAULT_MODEL)
    slow = Slow(model, processor(images=image, return_tensors="pt").pixel_values[0], (14, 14))
    result = siglip.explain(image, prompts, method="legrad", osp=False, scale="raw")
    for grid, prompt in zip(result.grids, prompts, strict=True):
        (query,) = library_text_embeddings(model, processor, [f"a photo of a {prompt}."])
        expected = slow.legrad(query, paper=False).float()
        # transformers may resize with torchvision, which rounds a few pixels the other way.
        torch.testing.assert_close(grid, expected, rtol=0, atol=0.02 * expected.max().item())


def test_a_runs_manifest_names_the_commit_of_a_hub_model(siglip, tmp_path):
    load_image(skimage.data.chelsea()).save(photo := tmp_path / "cat.png")
    model = unghost.run(siglip, photo, "cat", out=tmp_path / "out", tiles=1).manifest["model"]
    assert model["revision"] == Path(hf_hub_download(model["name"], "config.json")).parent.name


def test_a_crop_finds_its_like_and_stays_dark_elsewhere(siglip):
    left, right, _ = skimage.data.stereo_motorcycle()
    wheel = unghost.Query.from_image(left[220:460, 480:700])
    there, cat = siglip.explain_many([right[:, ::-1], skimage.data.chelsea()], wheel, tiles=1)
    assert there.maps[0, 100:460, 60:660].max() == there.maps.max() > 0.9
    assert cat.maps.max() < 0.1


@pytest.mark.skipif(not (SHARED_DATA / "coco-more").is_dir(), reason="needs the labelled photos")
def test_a_crop_of_a_dog_lights_another_dog_and_no_cat(siglip):
    crop = load_image(SHARED_DATA / "coco-dev/images/000000173350.jpg").crop((267, 0, 468, 270))
    dataset = open_dataset(SHARED_DATA / "coco-more")
    other = dataset.load(next(each for each in dataset.ids if "491525" in each))
    dog, cat = siglip.explain_many(
        [other.image, skimage.data.chelsea()], unghost.Query.from_image(crop)
    )
    assert other.masks["dog"].flat[dog.maps[0].argmax()]
    assert dog.maps.max() > 0.9
    assert (cat.maps.max() < 0.1, cat.rivals) == (True, ["cat"])
