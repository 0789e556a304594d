"""Whatever changes what a model computes, nothing that it made before is taken for its result."""

import copy
import json
import shutil
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import peft
import pytest
import torch
import transformers

import unghost
from support import tiny_diffusion, tiny_lvlms, tiny_models
from support.scripted_lvlm import scene
from support.tiny_models import photo
from unghost import OSP, Explainer, UnghostError, concepts
from unghost.concepts import prompts
from unghost.dictionary import embedder
from unghost.models import identity, probing, state
from unghost.models.base import portable
from unghost.models.lvlm.loading import wrap_lvlm

FEW = OSP(["sofa", "tree"], max_cosine=None)
pytestmark = pytest.mark.filterwarnings("ignore:Already found a `peft_config`")


def with_loras(model, targets):
    """Two adapters, of which the first is active."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for name in ("first", "second"):
            config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
            peft.inject_adapter_in_model(config, model, name)
    for layer in loras(model):
        layer.set_adapter("first")
    return model


def loras(model):
    return [each for each in model.modules() if isinstance(each, peft.tuners.lora.LoraLayer)]


def each_lora(method, *arguments):
    return lambda part: [getattr(layer, method)(*arguments) for layer in loras(part)]


def last(part, kind):
    return [each for each in part.modules() if kind in type(each).__name__][-1]


def steer(part):
    last(part, "MLP").register_forward_hook(lambda _, __, output: output * 0.95)


def patch(part):
    (mlp := last(part, "MLP")).forward = lambda x: 0.95 * type(mlp).forward(mlp, x)


def other_activation(part):
    mlp = last(part, "MLP")
    setattr(mlp, "act_fn" if hasattr(mlp, "act_fn") else "activation_fn", torch.nn.ReLU())


def other_eps(part):
    norm = last(part, "Norm")
    setattr(norm, "eps" if hasattr(norm, "eps") else "variance_epsilon", 0.1)


def flip_buffers(part):
    for buffer in part.buffers():
        buffer.data = buffer.flip(-1)


def edit_one_value(part):
    next(last(part, "MLP").parameters()).data[3, 5] *= 3


SWITCHES = {
    "off": each_lora("enable_adapters", False),
    "rescaled": each_lora("set_scale", "first", 0.95),
    "another": each_lora("set_adapter", "second"),
    "hook": steer,
    "patch": patch,
    "activation": other_activation,
    "eps": other_eps,
    "buffer": flip_buffers,
    "data": edit_one_value,
}


@pytest.fixture(scope="module")
def _clip():
    model, processor = tiny_models.transformers_clip()
    return with_loras(model, r"text_model.*[qv]_proj"), processor


@pytest.fixture
def clip(_clip):
    return copy.deepcopy(_clip[0]), _clip[1]


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    photo().save(folder / "0.png")
    return folder


@pytest.fixture(autouse=True)
def _large_batches(monkeypatch):
    monkeypatch.setattr(embedder, "_BATCH", 512)


def similarity(explainer):
    return explainer.explain(photo(), "cat", osp=False, tiles=1).similarity[0]


def own_similarity(model, processor):
    pixels = tiny_models.pixels(Explainer.from_model(model, processor), photo(), (32, 32))
    text = processor.tokenizer(["a photo of a cat."], return_tensors="pt")
    with torch.no_grad():
        output = model(**text, pixel_values=pixels[None])
    return output.image_embeds[0] @ output.text_embeds[0]


@pytest.mark.parametrize("switch", SWITCHES.values(), ids=SWITCHES)
def test_a_text_tower_is_explained_as_it_is_now(clip, switch, photos, tmp_path):
    kept = Explainer.from_model(*clip)
    before = similarity(kept)
    unghost.run(kept, photos, "cat", out=tmp_path / "out", osp=False)
    lazy = kept.explain_many([photo(0), photo(1)], "cat", batch_size=1, osp=False)
    next(lazy)

    switch(clip[0].text_model)

    expected = own_similarity(*clip)
    assert abs(expected - before) > 2e-5
    for explainer in (kept, Explainer.from_model(*clip)):
        assert abs(similarity(explainer) - expected) < 2e-6
    with pytest.raises(UnghostError, match="changed in the middle of a job"):
        next(lazy)
    with pytest.raises(UnghostError, match="the model has other"):
        unghost.run(kept, photos, "cat", out=tmp_path / "out", osp=False)


def test_merging_and_unmerging_through_pefts_wrapper():
    model, processor = tiny_models.transformers_clip()
    base = own_similarity(model, processor)
    config = peft.LoraConfig(target_modules=r"text_model.*v_proj", init_lora_weights=False)
    tuned = peft.get_peft_model(model, config)
    kept, on = Explainer.from_model(tuned, processor), own_similarity(model, processor)
    assert abs(on - base) > 1e-3
    for step in (tuned.merge_adapter, tuned.unmerge_adapter, tuned.merge_adapter):
        step()
        assert abs(similarity(kept) - on) < 1e-5
    with tuned.disable_adapter():
        assert abs(similarity(kept) - base) < 1e-5
    assert abs(similarity(kept) - on) < 1e-5


@pytest.mark.parametrize("kind", ["open_clip-clip", "open_clip-siglip"])
def test_a_hook_whose_strength_only_it_knows(kind, tmp_path):
    (model, tokenizer), strength = tiny_models.BUILDERS[kind](tmp_path), [1.0]
    norm = getattr(model, "text", model).ln_final
    norm.register_forward_hook(lambda _, __, output: output + strength[0])
    kept = Explainer.from_model(model, tokenizer)
    before, was = similarity(kept), kept.adapter.identity()
    strength[0] = 0.95
    with torch.no_grad():
        text = model.encode_text(tokenizer(["a photo of a cat."]), normalize=True)[0]
    expected = kept.adapter.embed_images([photo()])[0] @ text
    assert abs(similarity(kept) - expected) < 2e-6 < abs(before - expected) / 10
    assert "other outputs" in was.difference(kept.adapter.identity())


def test_a_hook_that_only_takes_notes_stops_nothing(clip, photos, tmp_path):
    explainer = Explainer.from_model(*clip)
    unghost.run(explainer, photos, "cat", out=tmp_path / "out", osp=False)
    mlp = last(clip[0].text_model, "MLP")
    mlp.register_forward_hook(lambda module, _, output: setattr(module, "seen", output))
    photo(1).save(photos / "1.png")
    assert len(unghost.run(explainer, photos, "cat", out=tmp_path / "out", osp=False).table) == 2
    assert len(list(explainer.explain_many([photo()] * 2, "dog", batch_size=1, osp=False))) == 2


@pytest.mark.parametrize(
    ("change", "methods"),
    [
        (lambda vision: with_loras(vision, ["q_proj"]), 6),
        (lambda vision: last(vision, "MLP").register_forward_hook(lambda *a: -a[2]), 2),
        (flip_buffers, 2),
    ],
)
def test_a_vision_tower_is_checked_again_after_a_change(clip, change, methods):
    kept = Explainer.from_model(*clip)
    before = similarity(kept)
    change(clip[0].vision_model)
    assert abs(similarity(kept) - own_similarity(*clip)) < 2e-6 < abs(similarity(kept) - before)
    assert len(kept.methods) == methods


@pytest.mark.parametrize("switch", [other_activation, other_eps, edit_one_value])
def test_a_vision_tower_that_is_still_plain_is_followed(clip, switch):
    kept = Explainer.from_model(*clip)
    was = kept.adapter.identity()
    switch(clip[0].vision_model.encoder)
    assert abs(similarity(kept) - own_similarity(*clip)) < 2e-6
    assert was.difference(kept.adapter.identity())


def test_a_switch_during_a_run_stores_no_mixed_shard(clip, photos, tmp_path, monkeypatch):
    photo(1).save(photos / "1.png")
    explainer, commit = Explainer.from_model(*clip), unghost.runs.shards.commit
    monkeypatch.setattr(
        unghost.runs.shards, "commit", lambda *a: (commit(*a), edit_one_value(clip[0]))[0]
    )
    with pytest.raises(UnghostError, match="in the middle of a job"):
        unghost.run(explainer, photos, "cat", out=tmp_path / "out", shard_size=1, osp=False)
    assert len(unghost.load_run(tmp_path / "out").table) == 1


@contextmanager
def elsewhere(monkeypatch, error=1e-3):
    """Another machine, whose outputs are off by this share."""
    sketch = probing.sketch
    with monkeypatch.context() as patch:
        patch.setattr(probing.platform, "node", lambda: "another")
        patch.setattr(probing, "sketch", lambda p: sketch(lambda: [o * (1 + error) for o in p()]))
        yield


def test_another_machine_resumes_and_works_unless_an_adapter_differs(
    clip, photos, tmp_path, monkeypatch
):
    explainer = Explainer.from_model(*clip)
    run = partial(unghost.run, explainer, photos, "cat", out=tmp_path / "out", osp=False)
    run()
    sent = portable(explainer.adapter)
    photo(1).save(photos / "1.png")
    with elsewhere(monkeypatch, 0.1), pytest.raises(UnghostError, match="other outputs"):
        sent.load()
    with elsewhere(monkeypatch):
        assert sent.load() is explainer.adapter
        assert len(run().table) == 2
        each_lora("set_scale", "first", 0.999)(clip[0])
        for start in (run, sent.load):
            with pytest.raises(UnghostError, match="at another scale"):
                start()


def test_a_model_is_the_same_however_it_was_loaded(tiny, model_folder, tmp_path):
    moved = shutil.copytree(model_folder, tmp_path / "moved")
    named, again = (Explainer.from_pretrained(f, device="cpu") for f in (model_folder, moved))
    assert named.adapter.text_fingerprint() == again.adapter.text_fingerprint() is not None
    built = tiny("transformers-siglip").explainer.adapter.identity()
    assert built.difference(named.adapter.identity()) is None
    assert (
        identity.Identity.read(built.fingerprint, json.loads(json.dumps(built.record()))) == built
    )
    with pytest.raises(UnghostError, match="damaged"):
        identity.Identity.read(built.fingerprint, built.record() | {"probe": [[1]]})


def test_an_accelerators_checksum_sees_one_value_and_a_swap():
    for dtype in (torch.float32, torch.bfloat16):
        weight = torch.randn(5, 7, generator=torch.Generator().manual_seed(0)).to(dtype)
        edited = weight.clone()
        edited[3, 4] *= 1.01
        variants = (weight, edited, weight.flip(0), weight.flip(1))
        assert len({str(torch.cat([*state._margins(each)])) for each in variants}) == 4


# Diffusion


@pytest.fixture(scope="module")
def stock_pipeline(tmp_path_factory):
    pipeline = tiny_diffusion.BUILDERS["sd1"](tmp_path_factory.mktemp("sd"))
    with_loras(pipeline.text_encoder, ["q_proj", "v_proj"])
    with_loras(pipeline.unet, ["to_k"])
    return pipeline


@pytest.mark.parametrize(
    ("part", "switch"),
    [
        *(("text_encoder", name) for name in ("off", "hook", "data")),
        *(("unet", name) for name in ("rescaled", "eps")),
    ],
)
def test_a_pipeline_is_explained_as_it_is_now(stock_pipeline, part, switch, photos, tmp_path):
    pipeline = copy.deepcopy(stock_pipeline)
    kept, options = Explainer.from_model(pipeline), {"osp": FEW, "size": 8, "scale": "raw"}
    before = kept.explain(photo(), "cat", **options).grids
    unghost.run(kept, photos, "cat", out=tmp_path / "out", **options)

    # DAAM does not read the UNet after its last attention.
    SWITCHES[switch](pipeline.unet.down_blocks if part == "unet" else pipeline.text_encoder)

    fresh = Explainer.from_model(pipeline).explain(photo(), "cat", **options).grids
    assert not torch.equal(fresh, before)
    assert torch.equal(kept.explain(photo(), "cat", **options).grids, fresh)
    with pytest.raises(UnghostError, match="the model has other"):
        unghost.run(kept, photos, "cat", out=tmp_path / "out", **options)


def test_a_run_without_a_behaviour_gets_one_when_it_resumes(stock_pipeline, photos, tmp_path):
    pipeline, file = copy.deepcopy(stock_pipeline), tmp_path / "out" / "_manifest.json"
    explainer = Explainer.from_model(pipeline)
    run = partial(unghost.run, explainer, photos, "cat", out=file.parent, osp=False, size=8)
    manifest = run().manifest
    del manifest["model"]["behaviour"]
    file.write_text(json.dumps(manifest))
    with pytest.warns(unghost.UnghostWarning, match="which adapters were on"):
        run()
    SWITCHES["off"](pipeline.unet)
    with pytest.raises(UnghostError, match="other adapters"):
        run()


# Chat models


@pytest.fixture(scope="module")
def _chat(tmp_path_factory):
    tiny_lvlms.BUILDERS["llava"](folder := tmp_path_factory.mktemp("llava"))
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    with_loras(model, r".*language_model.*[qv]_proj")
    return model, transformers.AutoProcessor.from_pretrained(folder)


@pytest.fixture
def chat(_chat):
    return copy.deepcopy(_chat[0]), _chat[1]


@pytest.fixture
def discover(monkeypatch):
    # Random weights say nothing readable, so every crop is taken for a positive.
    monkeypatch.setattr(prompts, "verdict", lambda answer, concept: True)
    return partial(concepts.discover, [scene(0, "cat")], concepts=["cat"], crops_per_image=1)


@pytest.mark.parametrize("switch", ["off", "rescaled", "hook", "buffer", "data"])
def test_concepts_belong_to_the_chat_model_as_it_was(chat, switch, discover, tmp_path):
    found = discover(chat, work=tmp_path)
    found.save(tmp_path / "found")
    photo().save(tmp_path / "0.png")
    photo(1).save(tmp_path / "1.png")
    lazy = found.explain_many(str(tmp_path / "*.png"), answer="a cat")
    next(lazy)

    SWITCHES[switch](chat[0].model.language_model)

    fresh = discover(chat).vectors
    assert not torch.equal(fresh, found.vectors)
    assert torch.equal(discover(chat, work=tmp_path).vectors, fresh)
    for use in (lazy.__next__, partial(concepts.load, tmp_path / "found", model=chat)):
        with pytest.raises(UnghostError, match="has other"):
            use()


def test_work_and_concepts_serve_again_after_a_switch_back_and_in_another_dtype(
    chat, discover, tmp_path, monkeypatch
):
    found = discover(chat, work=tmp_path)
    found.save(tmp_path / "found")
    SWITCHES["off"](chat[0])
    discover(chat, work=tmp_path)
    each_lora("enable_adapters", True)(chat[0])
    found.explain(text="What?", answer="a cat")
    monkeypatch.setattr(prompts, "judge", None)
    with elsewhere(monkeypatch):
        assert torch.equal(discover(chat, work=tmp_path).vectors, found.vectors)
    bases = discover(chat, work=tmp_path, contrast=False).vectors
    for dtype in (torch.float16, torch.bfloat16):
        half = copy.deepcopy(chat[0]).to(dtype), chat[1]
        assert torch.equal(discover(half, work=tmp_path, contrast=False).vectors, bases)
        # A contrast starts from the unembedding, which is now rounded.
        assert torch.allclose(discover(half, work=tmp_path).vectors, found.vectors, atol=2e-3)
        concepts.load(tmp_path / "found", model=half)
        SWITCHES["rescaled"](half[0])
        with pytest.raises(UnghostError, match="at another scale"):
            concepts.load(tmp_path / "found", model=half)


def test_a_switch_during_discovery_stores_no_answer(chat, discover, tmp_path, monkeypatch):
    expected, judge = discover(chat).vectors, prompts.judge
    with monkeypatch.context() as patch:
        patch.setattr(prompts, "judge", lambda *a: SWITCHES["off"](chat[0]) and judge(*a))
        with pytest.raises(UnghostError, match="in the middle of a job"):
            discover(chat, work=tmp_path)
    each_lora("enable_adapters", True)(chat[0])
    assert torch.equal(discover(chat, work=tmp_path).vectors, expected)


def test_a_weight_that_no_probe_reads_still_counts(chat):
    assert not wrap_lvlm(*chat).stamp().runs_own_code  # or every check would cost a probe
    was = wrap_lvlm(*chat).identity()
    chat[0].get_input_embeddings().weight.data[chat[1].tokenizer.pad_token_id] += 1e-3
    now = replace(wrap_lvlm(*chat).identity(), fingerprint=was.fingerprint)
    assert (now.behaviour.probe, was.difference(now)) == (was.behaviour.probe, "other weights")
