"""A prompt's result is its own, costs little, and is finite whatever the prompt."""

import json
import sys
import warnings

import pytest
import torch

import unghost
from support.planted import LEFT, World
from support.tiny_models import photo, transformers_siglip
from unghost import OSP
from unghost.attribution import presence, presets
from unghost.attribution.plan import view_encoder
from unghost.attribution.presence import DEFINITION
from unghost.attribution.settings import Settings
from unghost.data import lexicon
from unghost.dictionary import relatives

VARIED = ["doctor", "black stork", "animal", "red car", "person arm", "zzyzx"]
ODD = ["?!", "...", "'s", "猫", "一只红色的猫", "object", "entity", "the", "of a", "red", "{}"]
ODD += ["dogs", "geese", "dog's", "the cat\u2019s paws", "red red", "a.b-c", "red \\1 car"]
ODD += ["x" * 100_000, "red car " * 12_500, "a-" * 50_000]


@pytest.fixture(scope="module")
def explainer(tiny):
    return tiny("transformers-clip").explainer


@pytest.fixture
def prompts(monkeypatch):
    """Little stands out to a random model. With a low cut, the rivals decide."""
    monkeypatch.setattr(presence, "CUT", -3)
    return [*VARIED, "cat", "bus", "sofa", "owl", "pizza"]


def results(maps, image, columns=slice(None)):
    rivals = [None if i < 0 else maps.plan.words[i] for i in maps.scores.rival[image, columns]]
    values = maps.raw, maps.standing, *maps.scores[:3]
    return [each[image, columns] for each in values], rivals


def assert_same(found, expected):
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=2e-4)
    assert found[1] == expected[1]


@pytest.mark.parametrize("osp", [True, OSP(["sofa", "dog", "white stork"])])
def test_a_result_depends_on_no_other_prompt_or_image(explainer, prompts, osp):
    def plan(asked):
        return explainer.embedding_plan(asked, explainer.settings({"osp": osp})).competing()

    images, together = [photo(1), photo(0), photo(2, 30, 50)], plan(prompts)
    encode = view_encoder(explainer.adapter, [together])
    batch, single = encode(images), encode(images[1:2])
    maps = together.apply(batch)
    assert any(results(maps, 1)[1])
    assert (maps.scores.evidence[1] > 0).any()
    for i, prompt in enumerate(prompts):
        assert_same(results(plan([prompt]).apply(single), 0), results(maps, 1, [i]))

    rows = [[3], [10, 0, 9, 3, 8], [1, 2]]
    for memory in (1, 2**17, 2**20, None):
        chunked, chosen = together.apply(batch, memory=memory), together.apply(batch, rows, memory)
        for image, own in enumerate(rows):
            assert_same(results(chunked, image), results(maps, image))
            assert_same(results(chosen, image, slice(len(own))), results(maps, image, own))


@pytest.mark.parametrize("prompt", ["doctor", "man", "sheep"])
def test_strong_evidence_is_not_capped_by_a_prompt_with_more_rivals(explainer, prompt):
    world = World(explainer.adapter)
    # In float32, some BLAS round a product of one row differently.
    image = world.image((LEFT, {prompt: 14}), dtype=torch.float64)
    alone, together = (
        world.plan([prompt, *others]).apply(image).scores.evidence[0, 0]
        for others in ([], ["beagle", "red car"])
    )
    assert alone > 2
    torch.testing.assert_close(together, alone)


def test_a_new_prompt_costs_twelve_more_embeddings_at_most_and_once(tmp_path, monkeypatch):
    monkeypatch.setenv("UNGHOST_CACHE_DIR", str(tmp_path))
    model, processor = transformers_siglip(tmp_path)
    first, second = (unghost.Explainer.from_model(model, processor) for _ in range(2))
    first.explain(photo(), "cat")
    embedded, embed = [], type(first.adapter).embed_tokens
    monkeypatch.setattr(
        type(first.adapter), "embed_tokens", lambda *a: embedded.extend(a[1]) or embed(*a)
    )
    new = ["tench", "lorikeet", "purple limousine", "small green heron on a log", "surgeon"]
    costs = []
    for prompt in new:
        embedded.clear()
        first.explain(photo(), prompt)
        costs.append(len(embedded))
    assert (min(costs), max(costs)) == (1, 1 + 12)
    embedded.clear()
    for again in (first, second):  # from memory, and from the disk
        again.explain(photo(), new)
    assert not embedded


def test_the_default_needs_no_wordnet(explainer, prompts, monkeypatch):
    expected = explainer.explain(photo(), prompts)
    loaded = [name for name in sys.modules if name.startswith("nltk.") or "wordnet" in name]
    for name in ("nltk", *loaded):
        monkeypatch.setitem(sys.modules, name, None)
    for cached in (lexicon.lexicon, relatives.relatives, relatives._parse, relatives._vocabulary):
        cached.cache_clear()
    found = explainer.explain(photo(), prompts)
    assert found.to_dict() == expected.to_dict()
    assert torch.equal(found.grids, expected.grids)


@pytest.mark.filterwarnings("ignore::unghost.UnghostWarning")
@pytest.mark.parametrize("options", [{}, {"template": "{}"}, {"osp": OSP(ODD[:-3])}])
def test_odd_prompts_have_finite_results(explainer, options):
    result = explainer.explain(photo(), ODD, **options)
    for values in (result.grids, result.scores.evidence, result.similarity):
        assert values.isfinite().all()
    assert explainer.segment(photo(), ODD[:-3], within="person", **options).leads.isfinite().all()


def test_the_definition_is_recorded_and_is_no_option(explainer):
    assert explainer.explain(photo(), "cat").to_dict()["settings"]["presence"] == DEFINITION
    with pytest.raises(unghost.UnghostError, match="Unknown option 'presence'"):
        explainer.explain(photo(), "cat", presence=DEFINITION)


@pytest.mark.parametrize("recorded", [DEFINITION, "standard-score-v1", None])
@pytest.mark.parametrize(
    ("method", "scale", "tuned", "changed"),
    [
        ("densecam", "minmax", "a model", True),
        ("legrad", "calibrated", "a model", True),
        ("legrad", "minmax", "a model", False),
        ("densecam", "calibrated", None, False),
    ],
)
def test_a_preset_tuned_on_other_maps_warns(tmp_path, recorded, method, scale, tuned, changed):
    preset = presets.Preset(Settings(method, scale=scale, threshold=0.3), tuned_model=tuned)
    preset.save(file := tmp_path / "preset.json")
    content = json.loads(file.read_text())
    assert content["settings"].pop("presence") == DEFINITION
    content["settings"] |= {"presence": recorded} if recorded else {}
    file.write_text(json.dumps(content))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert presets.open_preset(file) == preset
    said = ["tune again" in str(each.message) for each in caught]
    assert said == [True] * (changed and recorded != DEFINITION)


def test_a_run_resumes_only_with_its_own_definition(explainer, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    photo(0).save(photos / "a.png")
    unghost.run(explainer, photos, "cat", out=(out := tmp_path / "out"))
    manifest = out / "_manifest.json"
    manifest.write_text((original := manifest.read_text()).replace(DEFINITION, "other-v9"))
    assert unghost.load_run(out).manifest["settings"]["presence"] == "other-v9"
    photo(1).save(photos / "b.png")
    with pytest.raises(unghost.UnghostError, match=f"was 'other-v9', and is now '{DEFINITION}'"):
        unghost.run(explainer, photos, "cat", out=out)
    manifest.write_text(original)
    assert unghost.run(explainer, photos, "cat", out=out).summary["images"] == 2
