import copy
import gc
import io
import pickle
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image

from support.slow_methods import library_text_embeddings
from support.tiny_models import BUILDERS, METHODS, photo, transformers_clip
from unghost import OSP, Explainer, UnghostError, UnghostWarning, evaluation
from unghost.attribution.plan import view_encoder
from unghost.attribution.settings import Settings
from unghost.dictionary import default_vocabulary
from unghost.models.vit.encoder import DualEncoder
from unghost.models.vit.layers import Block

PROMPTS = ["cat", "hot dog"]
MAIN_KINDS = list(BUILDERS)[:4]
ACCELERATORS = [
    pytest.param(name, marks=pytest.mark.skipif(not present, reason=f"no {name} device"))
    for name, present in [("cuda", torch.cuda.is_available()), ("mps", torch.mps.is_available())]
]


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def test_result_shapes(explainer):
    result = explainer.explain(photo(width=50, height=30), PROMPTS, method="legrad", threshold=0.1)
    assert "maps" not in vars(result)
    assert result.grids.shape == (2, 4, 4)
    assert (result.maps.shape, result.maps.dtype) == ((2, 30, 50), torch.float32)
    assert torch.equal(result.masks, result.maps > 0.1)
    assert not result.maps.requires_grad
    assert [len(entry) for entry in result.removed] == [8, 8]
    assert torch.equal(pickle.loads(pickle.dumps(result)).grids, result.grids)


def test_minmax_spans_zero_to_one(explainer):
    raw = explainer.explain(photo(), PROMPTS, method="legrad", scale="raw")
    scaled = explainer.explain(photo(), PROMPTS, method="legrad", scale="minmax")
    for grid, expected in zip(scaled.grids, raw.grids, strict=True):
        close(grid, (expected - expected.min()) / (expected.max() - expected.min()))
    assert torch.equal(raw.masks, scaled.masks)


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_similarity_is_the_models_own_cosine(tiny, kind):
    case, image = tiny(kind), photo(width=32, height=32)
    with torch.no_grad():
        if kind.startswith("transformers"):
            pixels = case.processor(images=image, return_tensors="pt")["pixel_values"]
            embedding = case.model.get_image_features(pixels).pooler_output[0]
        else:
            import open_clip

            embedding = case.model.encode_image(open_clip.image_transform(32, False)(image)[None])[
                0
            ]
    texts = library_text_embeddings(case.model, case.processor, ["a photo of a cat."])
    expected = texts.float() @ embedding / embedding.norm()
    close(case.explainer.explain(image, "cat").similarity, expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", MAIN_KINDS[:2])
def test_a_result_does_not_depend_on_its_company(tiny, kind, method):
    explainer = tiny(kind).explainer
    alone = explainer.explain(photo(1), "cat", method=method)
    crowd = ["a very long name", *default_vocabulary()[:100], "cat"]
    among = list(explainer.explain_many([photo(0), photo(1), photo(2)], crowd, method=method))[1]
    close(among.grids[-1], alone.grids[0])
    close(among.presence[-1], alone.presence[0])
    assert [word for word, _ in among.removed[-1]] == [word for word, _ in alone.removed[0]]


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_a_default_result_does_not_depend_on_order_or_batching(tiny, kind):
    explainer = tiny(kind).explainer
    images = [photo(0), photo(1, 17, 90), Image.new("RGB", (9, 9)), photo(2, 64, 64)]
    prompts = ["dog", "cat", "kitten", "cat"]
    together = explainer.explain_many(images, prompts, batch_size=3)
    for image, among in zip(images, together, strict=True):
        for i in (1, 2, 3):
            alone = explainer.explain(image, prompts[i])
            close(among.grids[i], alone.grids[0])
            close(among.presence[i].log(), alone.presence[0].log(), 1e-3)
            close(among.similarity[i], alone.similarity[0])


@pytest.mark.parametrize("method", ["densecam", "legrad"])
def test_one_forward_pass_however_many_prompts(tiny, monkeypatch, method):
    explainer, blocks, forward = tiny("transformers-clip").explainer, [], Block.__call__
    monkeypatch.setattr(Block, "__call__", lambda *a: blocks.append(a[0]) or forward(*a))
    explainer.explain(photo(), default_vocabulary()[:50], method=method)
    assert len(blocks) == explainer.adapter.depth


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "autocast", "frozen", "inference"])
def test_grad_mode_changes_nothing(tiny, mode, method):
    case = tiny("transformers-clip")
    expected = case.explainer.explain(photo(), PROMPTS, method=method).grids
    with torch.inference_mode(mode == "inference"):  # weights that autograd cannot save
        model = copy.deepcopy(case.model).requires_grad_(mode not in ("frozen", "inference"))
    contexts = {
        "no_grad": torch.no_grad(),
        "inference_mode": torch.inference_mode(),
        "autocast": torch.autocast("cpu"),
    }
    with contexts.get(mode, nullcontext()):
        actual = Explainer.from_model(model, case.processor).explain(
            photo(), PROMPTS, method=method
        )
    close(actual.grids, expected)


def state_of(model):
    modules = [
        (m.training, len(m._forward_hooks), len(m._forward_pre_hooks), "forward" in vars(m))
        for m in model.modules()
    ]
    weights = [(w.requires_grad, w.grad, w.dtype, w.sum().item()) for w in model.parameters()]
    return modules, weights, model.config.to_json_string()


def test_the_users_model_is_left_as_it_was(monkeypatch):
    model, processor = transformers_clip(attention_dropout=0.5)
    expected = Explainer.from_model(model, processor).explain(photo(), PROMPTS).grids
    model.train()
    model.text_model.final_layer_norm.eval()
    before = state_of(model)
    explainer = Explainer.from_model(model, processor)
    for method in METHODS:
        explainer.explain(photo(), PROMPTS, method=method)
    close(explainer.explain(photo(), PROMPTS).grids, expected)

    def interrupt(**_):
        raise KeyboardInterrupt

    monkeypatch.setattr(model, "get_text_features", interrupt)
    with pytest.raises(KeyboardInterrupt):
        explainer.explain(photo(), "never encoded before")
    assert state_of(model) == before
    assert torch.is_grad_enabled()


def test_a_loop_keeps_no_tensors(explainer):
    def live_tensors():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    explainer.explain(photo(), PROMPTS)
    before = live_tensors()
    for seed in range(200):
        explainer.explain(photo(seed), PROMPTS)
    assert live_tensors() <= before


def test_activations_go_without_waiting_for_the_garbage_collector(explainer):
    image = photo()
    for method in METHODS:
        plan = explainer.plan(PROMPTS, Settings(method=method))
        activations = view_encoder(explainer.adapter, [plan])([image])
        maps, reference = plan.apply(activations), weakref.ref(activations.features)
        del activations
        assert reference() is None
        assert maps.raw.isfinite().all()


def test_prompts_beyond_the_memory_budget_go_in_chunks(explainer, monkeypatch):
    whole = explainer.explain(photo(), PROMPTS, method="legrad")
    monkeypatch.setattr("unghost.attribution.plan._HOST_WORKING_BYTES", 1)
    chunked = explainer.explain(photo(), PROMPTS, method="legrad")
    torch.testing.assert_close(chunked.grids, whole.grids, rtol=0, atol=1e-4)
    torch.testing.assert_close(chunked.presence, whole.presence, rtol=0, atol=1e-4)


def test_training_the_text_tower_is_noticed():
    model, processor = transformers_clip()
    explainer = Explainer.from_model(model, processor)
    before = explainer.explain(photo(), "cat").similarity
    with torch.no_grad():
        model.text_projection.weight.neg_()
    close(explainer.explain(photo(), "cat").similarity, -before)


def test_embeddings_come_from_disk_the_second_time(tiny, monkeypatch):
    case = tiny("transformers-clip")
    expected = case.explainer.explain(photo(), PROMPTS).grids
    monkeypatch.setattr(DualEncoder, "embed_tokens", None)
    close(
        Explainer.from_model(case.model, case.processor).explain(photo(), PROMPTS).grids, expected
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", MAIN_KINDS[:2])
def test_half_precision_is_close_to_full(tiny, kind, dtype):
    case = tiny(kind)
    half = Explainer.from_model(copy.deepcopy(case.model).to(dtype), case.processor)
    for method in METHODS:
        options = {"method": method, "osp": False, "scale": "minmax"}
        expected = case.explainer.explain(photo(), PROMPTS, **options).maps
        # GradCAM's terms nearly cancel here: rounding the weights alone moves it by 10 eps.
        tolerance = (30 if method == "gradcam" else 8) * torch.finfo(dtype).eps
        close(half.explain(photo(), PROMPTS, **options).maps, expected, tolerance)


@pytest.mark.parametrize("device", ACCELERATORS)
@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_an_accelerator_agrees_with_the_cpu(tiny, kind, device):
    case = tiny(kind)
    moved = Explainer.from_model(copy.deepcopy(case.model).to(device), case.processor)
    for method in METHODS:
        expected = case.explainer.explain(photo(), PROMPTS, method=method, size=48).grids
        close(moved.explain(photo(), PROMPTS, method=method, size=48).grids, expected, 0.02)


@pytest.mark.parametrize("scale", ["calibrated", "minmax", "raw"])
def test_a_flat_image_gives_zeros(explainer, scale):
    result = explainer.explain(Image.new("RGB", (40, 20), "grey"), PROMPTS, scale=scale)
    assert not result.maps.any()
    assert result.presence.isfinite().all()


@pytest.mark.parametrize(("width", "height"), [(160, 32), (32, 160)])
def test_the_map_lines_up_with_the_whole_image(width, height):
    """With attention switched off, a patch can only change its own cell."""
    model, processor = transformers_clip()
    with torch.no_grad():
        for layer in model.vision_model.encoder.layers:
            layer.self_attn.out_proj.weight.zero_()
    explainer = Explainer.from_model(model, processor)
    plain = np.array(photo(width=width, height=height))
    marked = plain.copy()
    marked[: height // 5, -width // 5 :] = 255  # a corner that a centre crop would lose
    maps = [explainer.explain(i, "cat", method="cam", scale="raw").maps[0] for i in (plain, marked)]
    change = (maps[1] - maps[0]).abs()
    row, column = divmod(int(change.argmax()), width)
    assert row < height / 4
    assert column >= width * 3 / 4
    assert change[height * 3 // 4 :].max() == 0


def test_a_size_is_rounded_to_whole_patches():
    explainer = Explainer.from_model(*transformers_clip(image_size=42, patch_size=14))
    assert explainer.explain(photo(), "cat", method="legrad").grids.shape == (1, 3, 3)
    assert explainer.explain(photo(), "cat", method="legrad", size=(30, 69)).grids.shape == (
        1,
        2,
        5,
    )


def test_explain_many_is_lazy_and_keeps_what_precedes_a_bad_image(explainer, tmp_path):
    read = []

    def images():
        for i in range(3):
            read.append(i)
            yield photo(i)
        yield tmp_path / "missing.png"

    results = explainer.explain_many(images(), PROMPTS, batch_size=2)
    assert read == []
    next(results)
    assert read == [0, 1]
    assert torch.is_grad_enabled()
    next(results)
    close(next(results).grids, explainer.explain(photo(2), PROMPTS).grids)
    with pytest.raises(UnghostError, match=r"missing\.png"):
        next(results)
    with pytest.raises(UnghostError, match="list of images"):
        explainer.explain_many("photo.png", PROMPTS)


@pytest.mark.parametrize("kind", MAIN_KINDS[:3])
def test_a_long_prompt_warns_of_the_cut_every_time(tiny, kind):
    for _ in range(2):
        with pytest.warns(UnghostWarning, match=r"after .*a photo of a.* was cut|after .*dog"):
            tiny(kind).explainer.explain(photo(), "dog " * 100)


def test_own_words_are_removed_however_close_but_never_the_prompt(explainer):
    result = explainer.explain(photo(), ["cat", "dog"], osp=OSP(["dog", "cat"]))
    assert [[word for word, _ in entry] for entry in result.removed] == [["dog"], ["cat"]]


def test_the_automatic_limit_is_the_vocabularys_70th_percentile(tiny):
    case = tiny("transformers-siglip")
    texts = [f"a photo of a {word}." for word in default_vocabulary()]
    words = library_text_embeddings(case.model, case.processor, texts).numpy()
    expected = np.percentile(np.abs(words @ words.T)[np.triu_indices(len(words), 1)], 70)
    used = case.explainer.explain(photo(), "cat").to_dict()["settings"]["osp"]
    assert used["max_cosine"] == pytest.approx(expected, abs=1e-4)


def test_a_dictionary_per_prompt(explainer):
    osp = OSP({"cat": ["dog"], "Hot_Dog": ["pizza", "bun"]}, max_cosine=None)
    with pytest.warns(UnghostWarning, match="'bus' unchanged: the dictionary has no entry"):
        result = explainer.explain(photo(), [*PROMPTS, "bus"], osp=osp)
    assert [{w for w, _ in entry} for entry in result.removed] == [{"dog"}, {"pizza", "bun"}, set()]
    shared = explainer.explain(photo(), "hot dog", osp=OSP(["pizza", "bun"], max_cosine=None))
    close(result.grids[1], shared.grids[0])


@pytest.mark.parametrize(
    ("osp", "message", "stop"),
    [
        (OSP(["dog"], max_cosine=0.001), "filtered out every distractor", "filtered"),
        (OSP(["dog", "cat"], max_cosine=None), "one of its own distractors", "vanished"),
    ],
)
def test_osp_that_does_nothing_says_so(explainer, osp, message, stop):
    with pytest.warns(UnghostWarning, match=message):
        result = explainer.explain(photo(), "cat", osp=osp, scale="raw")  # "dog" is still a rival
    assert result.removed == [[]]
    assert result.to_dict()["prompts"][0]["stop"] == stop
    close(result.grids, explainer.explain(photo(), "cat", osp=False, scale="raw").grids)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "no prompts"),
        (None, {}, "prompts is None"),
        (["cat", " "], {}, "Prompt 2"),
        ([3], {}, "Prompt 1"),
        ("cat", {"method": "GradCam"}, "Did you mean 'gradcam'"),
        ("cat", {"methd": "cam"}, "Did you mean 'method'"),
        ("cat", {"scale": "log"}, "Unknown scale"),
        ("cat", {"preset": "best"}, "preset"),
        ("cat", {"osp": ["dog"]}, r"unghost\.OSP"),
        ("cat", {"size": 0}, "size must be"),
        ("cat", {"size": (1, 2, 3)}, "height, width"),
        ("cat", {"size": 10_000}, "limit is 4,096"),
        ("cat", {"tiles": 0}, "tiles must be"),
        ("cat", {"tiles": 7}, "limit is 6"),
        ("cat", {"preset": "paper", "method": "densecam"}, "not in the paper"),
        ("cat", {"method": "legrad", "layers": 5}, "only 4"),
        ("cat", {"method": "cam", "layers": 2}, "leave out layers"),
        ("cat", {"template": "a photo"}, "template needs"),
        ("cat", {"threshold": float("nan")}, "threshold"),
    ],
)
def test_bad_arguments(explainer, prompts, options, message):
    with pytest.raises(UnghostError, match=message):
        explainer.explain(photo(), prompts, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dictionary": []}, "empty"),
        ({"dictionary": "dog"}, "no dictionary file 'dog'"),
        ({"dictionary": {"cat": "dog"}}, "list of words"),
        ({"max_atoms": -1}, "max_atoms"),
        ({"max_cosine": 90}, "max_cosine"),
    ],
)
def test_bad_osp(arguments, message):
    with pytest.raises(UnghostError, match=message):
        OSP(**arguments)


def test_a_notebook_shows_a_picture_and_markup_stays_text(explainer):
    result = explainer.explain(photo(), [r"$\bad{$", "<script>"])
    assert Image.open(io.BytesIO(result._repr_png_())).format == "PNG"
    assert "<script>" in repr(result)


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_mixed_precision_is_for_the_default_maps_alone(tiny, kind):
    """As `from_pretrained` leaves a model on CUDA."""
    full = tiny(kind).explainer
    mixed = Explainer.from_model(tiny(kind).model, tiny(kind).processor)
    mixed.adapter.allow_half()
    assert mixed.adapter.fingerprint() == full.adapter.fingerprint()  # so runs change device
    exact, rounded = (each.explain(photo(), default_vocabulary()[:80]) for each in (full, mixed))
    assert rounded.removed == exact.removed
    assert 0 < (rounded.grids - exact.grids).abs().max() <= 0.03
    close(rounded.presence, exact.presence, 0.03)
    for options in ({"scale": "minmax"}, {"method": "gradcam"}):
        grids = (each.explain(photo(), PROMPTS, **options).grids for each in (full, mixed))
        assert torch.equal(*grids)
    sources = (evaluation.ghost_sources(each, photo(), "cat").total for each in (full, mixed))
    assert torch.equal(*sources)  # raw maps, though the settings say calibrated


def test_a_model_that_overflows_float16_stays_in_float32():
    model, processor = transformers_clip()
    with torch.no_grad():
        model.vision_model.encoder.layers[0].mlp.fc1.weight.mul_(1e5)
    explainer = Explainer.from_model(model, processor)
    expected = explainer.explain(photo(), PROMPTS).grids
    explainer.adapter.allow_half()
    assert torch.equal(explainer.explain(photo(), PROMPTS).grids, expected)
