"""A working folder with all that the manual's examples name."""

import json
import shutil

import pytest

from support import tiny_diffusion, tiny_lvlms
from support.scripted_lvlm import NAMES, ScriptedLVLM, scene, write_classes, write_scenes
from support.tiny_datasets import CLASSES, write_coco
from support.tiny_scorers import save_tiny_bert
from support.tiny_wordnet import write_wordnet
from unghost import concepts
from unghost.chat import explainer as chat
from unghost.models import hub
from unghost.models.lvlm import loading

CHAT_MODELS = ("HuggingFaceTB/SmolVLM-256M-Instruct", "Qwen/Qwen2-VL-2B-Instruct")


@pytest.fixture(scope="session")
def _stock(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    # A folder wins over the hub, so a small model stands in for a name by lying at that path.
    shutil.copytree(model_folder, folder / "google/siglip-base-patch16-224")
    save_tiny_bert(folder / "FacebookAI/roberta-base")
    tiny_lvlms.smolvlm(folder / "smolvlm")
    tiny_diffusion.BUILDERS["sd2"](folder / "sd2-base")
    tiny_diffusion.BUILDERS["sdxl"](folder / "stabilityai/stable-diffusion-xl-base-1.0")

    for seed, name in enumerate(("photo.jpg", "other.jpg", "new.jpg"), 50):
        scene(seed, "cat").save(folder / name)
    write_scenes(folder / "photos")
    (folder / "captions.csv").write_text("image,caption\nphoto.jpg,A cat on a sofa.\n")
    write_classes(folder / "classes")
    write_coco(folder, images=4)  # instances.json and images/
    shutil.copytree(folder / "images", folder / "coco/val2017")
    shutil.copy(folder / "instances.json", folder / "coco/instances_val2017.json")
    shutil.copytree(folder / "coco", folder / "data/coco-dev")
    for name in ("labels.txt", "classes.txt"):
        (folder / name).write_text("\n".join(CLASSES))
    (folder / "words.json").write_text(json.dumps(["tree", "car"]))
    nouns = [("animal", 5, None), ("cat", 5, "animal"), ("sheep", 5, "animal")]
    write_wordnet(folder / "wordnet", nouns)
    found = concepts.discover(folder / "photos", ScriptedLVLM(CHAT_MODELS[1]), concepts=NAMES)
    found.save(folder / "found")
    return folder


@pytest.fixture
def workplace(_stock, tiny, tmp_path, monkeypatch):
    """Fills the test's folder, but for the names that are left out, and cuts off the hub."""

    def load_chat_model(name, **_):
        assert name in CHAT_MODELS
        return ScriptedLVLM(name)  # random weights would find no concept

    def download(name, *_, **__):
        pytest.fail(f"An example needs {name}: give it a stand-in in {__file__}.")

    def fill(leave_out):
        ignore = shutil.ignore_patterns(*leave_out)
        shutil.copytree(_stock, tmp_path, ignore=ignore, dirs_exist_ok=True)
        own = tiny("transformers-siglip")  # what a reader has loaded already
        return {"model": own.model, "processor": own.processor}

    load = loading.load_lvlm  # grounding needs a model's real layers
    monkeypatch.setattr(chat, "load_lvlm", lambda _, **options: load(_stock / "smolvlm", **options))
    monkeypatch.setattr(loading, "load_lvlm", load_chat_model)
    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setenv("WNSEARCHDIR", str(_stock / "wordnet"))
    monkeypatch.chdir(tmp_path)
    return fill
