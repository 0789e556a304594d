"""The Stable Diffusion adapter, against an explicit softmax."""

import copy
from functools import cache, partial

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler
from PIL import Image

from support.slow_daam import SlowDaam, letters, project, subtract_in_turn, text_states
from support.tiny_diffusion import BUILDERS
from unghost import ops
from unghost._utils.errors import UnghostError, UnghostWarning
from unghost.models.diffusion import prompts as text
from unghost.models.diffusion.attention import cross_attention_layers, installed
from unghost.models.diffusion.loading import load_diffusion, wrap_pipeline
from unghost.models.diffusion.prompts import KeyProjection, WordQuery

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (26, 36, 3), dtype=np.uint8))
SIZE, GRID = (26, 36), (13, 18)
OMP = KeyProjection("omp", 0.8, 2, 0.7)
QUERY = WordQuery("hot dog", "a hot {}.", ("cat", "red sofa", "bun", "hot dogs"))
TARGET = letters("a hot", "hot dog")
close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-6)


def encode(model, size, **options):
    return model.encode(torch.tensor(model.preprocess(IMAGE, size)), **options)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @cache
    def build(kind):
        folder = tmp_path_factory.mktemp(kind)
        return BUILDERS[kind](folder), load_diffusion(folder, device="cpu")

    return build


@pytest.fixture
def model(built):
    return built("sd2")[1]


def run_unet(pipeline, latent, prompt):
    states, pooled = text_states(pipeline, prompt)
    extra = {"text_embeds": pooled, "time_ids": torch.tensor([[26.0, 36, 0, 0, 26, 36]])}
    with torch.no_grad():
        return pipeline.unet(latent.noisy, 21, states[None], added_cond_kwargs=extra).sample


@pytest.mark.parametrize("kind", BUILDERS)
@pytest.mark.parametrize("mode", [None, "omp", "sequential"])
def test_heat_matches_an_explicit_softmax(built, kind, mode):
    pipeline, model = built(kind)
    latent, prompt, edits, projection = encode(model, SIZE), "a hot hot dog.", [], None
    if mode == "omp":
        own = [
            text_states(pipeline, f"a hot {w}.")[0][letters("a hot", w)] for w in QUERY.distractors
        ]
        edits = [(TARGET, own, partial(project, beta=0.8, max_atoms=2, max_cosine=0.7))]
        projection = OMP
    if mode == "sequential":
        prompt, projection = "a hot hot dog., cat, red sofa", KeyProjection(mode, 0.8, 2, None)
        states = text_states(pipeline, prompt)[0]
        own = [states[letters(prompt.partition(w)[0], w)] for w in ("cat", "red sofa")]
        edits = [(TARGET, own, partial(subtract_in_turn, beta=0.8))]
    slow = SlowDaam(pipeline, edits)
    run_unet(slow.pipeline, latent, prompt)
    close(model.heat(latent, [QUERY], projection), slow.heat(TARGET, GRID)[None])


@pytest.mark.parametrize("kind", BUILDERS)
def test_the_latent_is_the_noised_mean(built, kind):
    pipeline, model = built(kind)
    with torch.no_grad():
        mean = pipeline.vae.encode(pipeline.image_processor.preprocess(IMAGE)).latent_dist.mean
    noise = torch.randn(mean.shape, generator=torch.Generator().manual_seed(3))
    scheduler = DDPMScheduler.from_config(pipeline.scheduler.config)
    expected, state = (
        scheduler.add_noise(0.18215 * mean, noise, torch.tensor(21)),
        torch.get_rng_state(),
    )
    close(encode(model, SIZE, seed=3).noisy, expected)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("kind", BUILDERS)
def test_beta_zero_gives_the_stock_output(built, kind):
    pipeline, model = built(kind)
    latent, outputs = encode(model, SIZE), []
    for beta in (0, 1):

        def attend(layer, q, k, v, beta=beta):
            return ops.cross_attention(
                q, k, v, torch.arange(77)[None] < 4, k[:, :, 5:8], beta
            ).output

        with installed(cross_attention_layers(pipeline.unet), attend):
            outputs.append(run_unet(pipeline, latent, "a cat on a sofa"))
    stock = run_unet(pipeline, latent, "a cat on a sofa")
    close(outputs[0], stock, atol=1e-5)
    assert (outputs[1] - stock).abs().max() > 1e-3


def test_a_query_ignores_the_others_even_across_passes(model):
    latent = encode(model, (16, 16))
    queries = [WordQuery(f"cat {i}", "{}", QUERY.distractors[: i % 5]) for i in range(18)]
    together = model.heat(latent, queries, OMP)
    for i in (0, 1, 4, 17):
        close(together[i], model.heat(latent, [queries[i]], OMP)[0])
    assert model.heat(latent, [], OMP).shape == (0, 8, 8)


def test_the_pass_stops_after_the_last_cross_attention(model):
    unet, ran = model.pipeline.unet, []
    last = unet.up_blocks[-1].attentions[-1].transformer_blocks[-1]
    with (
        last.attn2.to_q.register_forward_pre_hook(lambda *_: ran.append("attention")),
        last.ff.register_forward_pre_hook(lambda *_: ran.append("beyond")),
    ):
        model.heat(encode(model, SIZE), [QUERY, QUERY], None)
    assert ran == ["attention"]


def test_distractors_are_cached_within_a_bound_until_the_weights_change(built, monkeypatch):
    pipeline, rows = copy.deepcopy(built("sd1")[0]), []
    model = wrap_pipeline(pipeline)
    latent = encode(model, (8, 8))
    states = text.Text.encode
    monkeypatch.setattr(text.Text, "encode", lambda t, p: rows.append(len(p)) or states(t, p))

    def encoded():
        rows.clear()
        model.heat(latent, [QUERY], OMP)
        return sum(rows) - 1

    assert [encoded(), encoded()] == [4, 0]
    with torch.no_grad():
        next(pipeline.text_encoder.parameters()).mul_(2)
    monkeypatch.setattr(text, "MOST_CACHED", 3)
    assert [encoded(), encoded()] == [4, 1]


def test_a_large_dictionary_shows_progress(model, capsys):
    query = WordQuery("cat", "{}", tuple(map(str, range(100))))
    model.heat(encode(model, (8, 8)), [query], OMP)
    assert "100/100" in capsys.readouterr().err


@pytest.mark.parametrize("failing", ["set-up", "pass"])
def test_the_users_processors_come_back_after_a_failure(built, monkeypatch, failing):
    pipeline = copy.deepcopy(built("sd1")[0])
    model, layers = wrap_pipeline(pipeline), cross_attention_layers(pipeline.unet)
    layers[0].module.set_processor(torch.nn.Linear(1, 1))  # a processor with weights of its own
    pipeline.unet.train()
    before, weights = pipeline.unet.attn_processors, set(pipeline.unet.state_dict())

    def fail(*_, **__):
        raise KeyboardInterrupt

    broken = layers[3].module
    monkeypatch.setattr(broken, "set_processor" if failing == "set-up" else "forward", fail)
    with pytest.raises(KeyboardInterrupt):
        model.heat(encode(model, SIZE), [QUERY], None)
    assert pipeline.unet.attn_processors == before
    assert set(pipeline.unet.state_dict()) == weights
    assert pipeline.unet.training


@pytest.mark.parametrize("context", [torch.inference_mode, partial(torch.autocast, "cpu")])
def test_the_callers_mode_changes_nothing(model, context):
    expected = model.heat(encode(model, SIZE), [QUERY], OMP)
    with context():
        assert torch.equal(model.heat(encode(model, SIZE), [QUERY], OMP), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_close(built, dtype):
    full = built("sdxl")[1]
    half = load_diffusion(full.name, device="cpu", dtype=dtype)
    assert half.pipeline.unet.dtype == half.pipeline.text_encoder_2.dtype == getattr(torch, dtype)
    maps = [m.heat(encode(m, SIZE), [QUERY], None) for m in (half, full)]
    close(*maps, rtol=0.05)


def test_a_vae_that_overflows_float16_is_upcast_on_a_copy(built):
    model = load_diffusion(built("sdxl")[1].name, device="cpu", dtype="float16")
    vae = model.pipeline.vae
    vae.encoder.conv_in.weight.data *= 2e5
    assert encode(model, SIZE).noisy.isfinite().all()
    assert {weight.dtype for weight in vae.parameters()} == {torch.float16}
    vae.register_to_config(force_upcast=False)
    with pytest.raises(UnghostError, match=r"VAE .* NaN or infinity"):
        encode(model, SIZE)


def test_sizes(model):
    sizes = [model.input_size(model.grid_for(size)) for size in (None, (27, 40), (1, 1))]
    assert sizes == [(32, 32), (28, 40), (8, 8)]
    with pytest.raises(UnghostError, match="limit of 262,144 pixels"):
        model.grid_for((600, 10**400))


@pytest.mark.filterwarnings("error")
def test_the_text_window(model):
    model.check([WordQuery("cat", "x" * 72 + " {}")], None)
    with pytest.raises(UnghostError, match="'cat' ends at token 76"):
        model.check([WordQuery("cat", "x" * 73 + " {}")], None)
    with pytest.warns(UnghostWarning, match="last 2 tokens"):
        model.check([WordQuery("cat", "{} " + "x" * 74)], None)
    crowded = [WordQuery("cat", "{}", ("y" * 30,) * 3)]
    model.check(crowded, KeyProjection("sequential", 1, 2, None))
    with pytest.raises(UnghostError, match="Only 2 of the 3 distractors"):
        model.check(crowded, KeyProjection("sequential", 1, 8, None))


@pytest.mark.parametrize(
    ("query", "message"),
    [(WordQuery(" ", "a {}"), "no tokens"), (WordQuery("cat", "a"), "exactly once")],
)
def test_bad_queries(model, query, message):
    with pytest.raises(UnghostError, match=message):
        model.check([query], None)
