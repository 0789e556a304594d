import json
from copy import deepcopy

import pytest
import torch
from timm.layers import resample_abs_pos_embed

from support import tiny_models
from support.tiny_models import photo
from unghost import OSP, Explainer, UnghostError, UnghostWarning
from unghost.attribution.presets import Preset, open_preset, resolve
from unghost.attribution.settings import Settings
from unghost.dictionary import Dictionary

# Users keep such files. Never edit this one: a new format gets a new sample beside it.
VERSION_1 = """{
  "format": "unghost-preset",
  "format_version": 1,
  "settings": {
    "method": "legrad",
    "osp": {
      "dictionary": {
        "format": "unghost-dictionary",
        "format_version": 1,
        "strategy": "custom",
        "provenance": {},
        "shared": ["sofa"],
        "entries": {"cat": ["dog", "café"]},
        "synonyms": {}
      },
      "max_atoms": 2,
      "max_cosine": 0.99
    },
    "scale": "minmax",
    "size": [24, 40],
    "tiles": 2,
    "layers": 3,
    "template": "a sketch of a {}",
    "threshold": 0.35,
    "paper": false
  },
  "tuned_model": "someone/model",
  "tuned_images": {"0123abcd": "img-7"}
}"""
VERSION_1_OPTIONS = {
    "method": "legrad",
    "osp": OSP(Dictionary({"cat": ["dog", "café"]}, shared=["sofa"]), max_atoms=2, max_cosine=0.99),
    "scale": "minmax",
    "size": (24, 40),
    "tiles": 2,
    "layers": 3,
    "template": "a sketch of a {}",
    "threshold": 0.35,
}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "my présets.json"
    path.write_text(VERSION_1, encoding="utf-8")
    return path


def edited(keys, value):
    content = inner = json.loads(VERSION_1)
    for key in keys[:-1]:
        inner = inner[key]
    inner[keys[-1]] = deepcopy(value)
    return json.dumps(content)


def test_a_version_1_file_still_opens(path):
    preset = open_preset(path)
    assert preset.settings == Settings(**VERSION_1_OPTIONS)
    assert (preset.tuned_model, preset.tuned_images) == ("someone/model", {"0123abcd": "img-7"})


def test_a_pasted_template_loses_what_cannot_be_seen(path):
    template = "\x1b[32ma\xa0sketch of\u202fa {}\x1b[0m\0"
    path.write_text(edited(["settings", "template"], template))
    assert open_preset(path).settings.template == "a sketch of a {}"


def test_a_file_gives_the_maps_of_its_options_and_warns_of_another_model(tiny, path):
    explainer = tiny("transformers-siglip").explainer
    with pytest.warns(UnghostWarning, match="tuned for someone/model"):
        result = explainer.explain(photo(), "cat", preset=str(path))
    expected = explainer.explain(photo(), "cat", **VERSION_1_OPTIONS)
    assert torch.equal(result.grids, expected.grids)
    assert result.to_dict() == expected.to_dict()


@pytest.mark.parametrize(
    "osp",
    [
        None,
        OSP(),
        OSP(["dog", "crème brûlée", "猫"], max_atoms=0, max_cosine=None),
        OSP({"cat": ["dog"], "Hot_Dog": {"food": ["pizza"], "parts": ["bun"]}}, max_cosine=0.5),
        VERSION_1_OPTIONS["osp"],
    ],
)
def test_what_is_saved_comes_back(path, osp):
    settings = Settings("gradcam", osp, "raw", (32, 48), 3, 2, "{} ", 0.0, paper=True)
    preset = Preset(settings, tuned_model="a/b", tuned_images={"ff": "one.png"})
    preset.save(path := path.with_stem("new"))
    assert open_preset(path) == preset


def test_a_preset_outlives_its_dictionary_file(path, tmp_path):
    words = tmp_path / "words.txt"
    words.write_text("dog\nsofa\n")
    Preset(Settings(osp=OSP(words))).save(path := path.with_stem("new"))
    words.unlink()
    assert open_preset(path).settings.osp.dictionary == ("dog", "sofa")


def test_options_override_only_what_they_name(path):
    settings = resolve({"preset": path, "osp": OSP(max_atoms=5), "tiles": 1, "scale": None}, "clip")
    osp = OSP(VERSION_1_OPTIONS["osp"].dictionary, max_atoms=5, max_cosine=0.99)
    assert settings == Settings(**VERSION_1_OPTIONS | {"osp": osp, "tiles": 1})
    assert resolve({"preset": path, "osp": False}, "clip").osp is None


def test_another_method_does_not_inherit_what_was_tuned_for_this_one(path):
    own = {"method": "cam", "tiles": None, "layers": None, "threshold": None}
    assert resolve({"preset": path, "method": "cam"}, "clip") == Settings(**VERSION_1_OPTIONS | own)


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["format"], "unghost-dictionary", '"format" is not'),
        (["format_version"], 2, "version 2 is unknown; upgrade"),
        (["format_version"], "1", '"format_version" must be'),
        (["format_version"], True, '"format_version" must be'),
        (["settings"], [], '"settings" must be an object'),
        (["setings"], {}, "Did you mean 'settings'"),
        (["settings", "treshold"], 0.5, "Did you mean 'threshold'"),
        (["settings", "threshold"], "0,5", "threshold must be"),
        (["settings", "threshold"], 10**400, "threshold must be"),
        (["settings", "osp"], True, '"osp" must be an object'),
        (["settings", "osp", "_distractors"], [], "Unknown key of osp"),
        (["settings", "osp", "dictionary"], "words.txt", "the words themselves"),
        (["settings", "osp", "dictionary"], [], "empty"),
        (["tuned_model"], ["a/b"], '"tuned_model" must be'),
        (["tuned_images"], ["ff"], '"tuned_images" must be'),
        (["tuned_image"], {"ff": "one"}, "Did you mean 'tuned_images'"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_is_named_with_its_file(path, keys, value, message):
    path.write_text(edited(keys, value))
    with pytest.raises(UnghostError, match=message) as caught:
        open_preset(path)
    assert path.name in str(caught.value)


def places(content, keys=()):
    for key, value in content.items():
        yield (*keys, key)
        if isinstance(value, dict):
            yield from places(value, (*keys, key))


@pytest.mark.filterwarnings("ignore::unghost.UnghostWarning")
def test_any_value_anywhere_works_or_is_an_unghost_error(tiny, path):
    explainer, refused = tiny("transformers-siglip").explainer, set()
    values = [None, True, -1, 2.5, float("nan"), 10**400, "", "x", [], [[]], [1, None], {"x": {}}]
    every = set(places(json.loads(VERSION_1)))
    for keys in sorted(every):
        for value in values:
            path.write_text(edited(keys, value))
            try:
                explainer.explain_many([], "cat", preset=path)
            except UnghostError:
                refused.add(keys)
    assert refused == every


@pytest.mark.parametrize("content", [b"", b"[]", b"null", b"\x89PNG\0", VERSION_1[:-9].encode()])
def test_a_file_that_is_no_preset(path, content):
    path.write_bytes(content)
    with pytest.raises(UnghostError, match=path.name):
        open_preset(path)


def test_a_missing_preset_lists_the_built_in_ones(tmp_path):
    for preset in ("papers", tmp_path / "gone.json", 3):
        with pytest.raises(UnghostError, match=r"no preset .* default, paper, imagenet-seg-"):
            open_preset(preset)
    with pytest.raises(UnghostError, match=r"folder|directory"):
        open_preset(tmp_path)


# From Tables A.18 and A.19 of arXiv 2606.14758.
@pytest.mark.parametrize(
    ("name", "method", "family", "side", "threshold", "atoms", "cosine"),
    [
        ("imagenet-seg-classes", "legrad", "clip", 224, 0.4, 3, 0.55),
        ("imagenet-seg-wordnet", "gradcam", "siglip", 224, 0.5, 16, 0.5),
        ("imagenet-seg-gemini", "chefercam", "siglip", 224, 0.1, 4, 0.85),
        ("imagenet-seg-gpt-oss", "attentioncam", "clip", 224, 0.1, 28, 1.0),
        ("coco-classes", "gradcam", "clip", 448, 0.125, 28, 0.75),
        ("coco-wordnet", "attentioncam", "siglip", 448, 0.275, 22, 0.5),
        ("coco-gemini", "legrad", "siglip", 448, 0.275, 31, 0.8),
        ("coco-gpt-oss", "chefercam", "clip", 448, 0.125, 17, 0.75),
    ],
)
def test_the_papers_tables(name, method, family, side, threshold, atoms, cosine):
    settings = resolve({"preset": name, "method": method, "osp": OSP(["dog"])}, family)
    osp = OSP(["dog"], max_atoms=atoms, max_cosine=cosine)
    assert settings == Settings(
        method, osp, "minmax", (side, side), threshold=threshold, paper=True
    )
    assert len(open_preset(name).rows) == 9  # four methods on two families, and DAAM


def test_a_papers_preset_refuses_what_it_was_not_tuned_for():
    with pytest.raises(UnghostError, match="tuned with a WordNet dictionary"):
        resolve({"preset": "coco-wordnet"}, "clip")
    with pytest.raises(UnghostError, match="no values for cam: use legrad"):
        resolve({"preset": "coco-wordnet", "method": "cam", "osp": False}, "clip")
    assert resolve({"preset": "coco-wordnet", "osp": False}, "clip").osp is None


@pytest.mark.parametrize("side", [24, 64])
@pytest.mark.parametrize("kind", ["transformers-clip", "transformers-siglip"])
def test_the_paper_resizes_positions_as_timm_does(tiny, tmp_path, kind, side):
    small, is_clip = tiny(kind), kind.endswith("-clip")
    make = tiny_models.transformers_clip if is_clip else tiny_models.transformers_siglip
    resized, processor = make(*([] if is_clip else [tmp_path]), image_size=side)
    weights, key = small.model.state_dict(), "vision_model.embeddings.position_embedding.weight"
    grid = [side // 8] * 2
    positions = resample_abs_pos_embed(weights[key][None], grid, num_prefix_tokens=int(is_clip))
    resized.load_state_dict(weights | {key: positions[0]})
    ours, timms = (
        each.explain(photo(), "cat", preset="paper", size=side, osp=False).grids
        for each in (small.explainer, Explainer.from_model(resized, processor))
    )
    assert ours.max() == 1
    torch.testing.assert_close(ours, timms, rtol=0, atol=1e-4)
