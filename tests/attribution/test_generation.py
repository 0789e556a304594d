"""Tracing a generation, against an explicit softmax."""

import copy
from functools import cache, partial

import pytest
import torch

from support.slow_daam import SlowDaam, letters, project, text_states
from support.tiny_diffusion import BUILDERS
from unghost._utils.errors import UnghostError
from unghost.attribution.generation import trace_generation

PROMPT, GRID = "A cathedral, a Hot dog and a cat", (10, 13)
CAT = letters("A cathedral, a Hot dog and a", "cat")
HOT_DOG = letters("A cathedral, a", "hot dog")
close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-6)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return cache(lambda kind: BUILDERS[kind](tmp_path_factory.mktemp(kind)))


@pytest.fixture
def pipe(built):
    return built("sd2")


def generate(pipeline, prompt=PROMPT, seeds=(0,), **options):
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    settings = {"height": 24, "width": 32, "num_inference_steps": 2, "output_type": "pt"}
    noise = torch.stack([torch.randn(4, *GRID, generator=each) for each in generators])
    return pipeline(prompt=prompt, latents=noise, **settings | options).images


@pytest.mark.parametrize("kind", BUILDERS)
@pytest.mark.parametrize("guidance", [1.0, 5.0])
def test_maps_match_an_explicit_softmax_and_the_image_is_untouched(built, kind, guidance):
    pipe = built(kind)
    with trace_generation(pipe) as trace:
        image = generate(pipe, guidance_scale=guidance)
    assert torch.equal(image, generate(pipe, guidance_scale=guidance))
    slow = SlowDaam(pipe)
    generate(slow.pipeline, guidance_scale=guidance)
    close(trace.heat("cat"), slow.heat(CAT, GRID))
    close(trace.heat("hot  DOG"), slow.heat(HOT_DOG, GRID))
    close(trace.heat("a"), slow.heat([1, 12, 22], GRID))
    assert trace.words() == ["a", "cathedral", "hot", "dog", "and", "cat"]


@pytest.mark.parametrize("steer", [False, True])
def test_each_image_of_a_batch_gets_the_map_it_would_get_alone(pipe, steer):
    with trace_generation(pipe, distractors={"cat": ["dog"]}, steer=steer) as trace:
        generate(pipe, ["cat", PROMPT], seeds=range(4), num_images_per_prompt=2)
        generate(pipe, "cat", seeds=[1])
        generate(pipe, PROMPT, seeds=[2])
    assert trace.prompts == ["cat", "cat", PROMPT, PROMPT, "cat", PROMPT]
    close(trace.heat("cat", 1), trace.heat("cat", 4))
    close(trace.heat("cat", 2), trace.heat("cat", 5))
    assert not torch.allclose(trace.heat("cat", 0), trace.heat("cat", 1), rtol=0.01)


@pytest.mark.parametrize("kind", ["sd2", "sdxl"])
@pytest.mark.parametrize("steer", [False, True])
def test_distractors_change_the_image_only_when_steering(built, kind, steer):
    pipe, edits = built(kind), []
    distractors = {"cat": ["fox", "red sofa", "cats"], "Hot dog": ["bun"]}
    options = {"beta": 0.7, "max_atoms": 2, "max_cosine": 0.8}
    for (word, others), positions in zip(distractors.items(), (CAT, HOT_DOG), strict=True):
        before = PROMPT.rpartition(word)[0]
        own = [text_states(pipe, before + other)[0][letters(before, other)] for other in others]
        edits.append((positions, own, partial(project, **options)))
    slow = SlowDaam(pipe, edits, steer)
    with trace_generation(pipe, distractors=distractors, steer=steer, **options) as trace:
        image = generate(pipe)
    expected, plain = generate(slow.pipeline), generate(pipe)
    close(trace.heat("cat"), slow.heat(CAT, GRID))
    close(trace.heat("hot dog"), slow.heat(HOT_DOG, GRID))
    if steer:
        assert (image - expected).norm() < 0.1 * (plain - expected).norm()
    else:
        assert torch.equal(image, plain)


def test_maps_under_autocast_are_close(pipe):
    with trace_generation(pipe, distractors={"cat": ["dog"]}) as full:
        generate(pipe, guidance_scale=1)
    with trace_generation(pipe, distractors={"cat": ["dog"]}) as mixed, torch.autocast("cpu"):
        generate(pipe, guidance_scale=1)
    close(mixed.heat("cat"), full.heat("cat"), rtol=0.1)


def test_a_textual_inversion_of_several_vectors_keeps_later_words_aligned(pipe):
    pipe = copy.deepcopy(pipe)
    vectors = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
    pipe.load_textual_inversion({"<toy>": vectors})
    slow = SlowDaam(pipe)
    with trace_generation(pipe) as trace:
        generate(pipe, "a <toy> cat")
    generate(slow.pipeline, "a <toy> cat")
    close(trace.heat("<toy>"), slow.heat([2, 3, 4], GRID))
    close(trace.heat("cat"), slow.heat([5, 6, 7], GRID))


@pytest.mark.parametrize("steer", [False, True])
def test_nothing_stays_on_the_pipeline_after_an_exception(pipe, steer):
    def state():
        hooks = [(len(m._forward_hooks), len(m._forward_pre_hooks)) for m in pipe.unet.modules()]
        return hooks, pipe.unet.attn_processors, pipe.encode_prompt

    def interrupt(*_):
        raise KeyboardInterrupt

    before, tracing = state(), trace_generation(pipe, distractors={"cat": ["dog"]}, steer=steer)
    with pytest.raises(KeyboardInterrupt), tracing:
        generate(pipe, callback_on_step_end=interrupt)
    assert state() == before


def test_words_that_have_no_map(pipe):
    with trace_generation(pipe) as trace:
        with pytest.raises(UnghostError, match="Nothing was traced"):
            trace.heat("cat")
        generate(pipe, "cathedral " + "x" * 64 + " sofa")
    assert trace.words() == ["cathedral", "x" * 64]
    for arguments, message in [
        (["cat"], "'cat' is not in the prompt"),
        (["sofa"], "'sofa' ends at token 77 .* holds 75"),
        ([" "], "Expected a word"),
        (["cathedral", 1], "no image 1"),
    ]:
        with pytest.raises(UnghostError, match=message):
            trace.heat(*arguments)


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({"distractors": ["dog"]}, {}, "must map words to lists"),
        ({"distractors": {"cat": "dog"}}, {}, "must map words to lists"),
        ({"distractors": {"cat": ["Cat"]}}, {}, "its own distractor"),
        ({"distractors": {"sheep": ["dog"]}}, {}, "'sheep' is not in the prompt"),
        ({"steer": True}, {}, "pass distractors"),
        ({"beta": -1}, {}, "beta"),
        ({}, {"prompt_2": "a dog"}, "leave out prompt_2"),
    ],
)
def test_bad_input(built, options, call, message):
    with pytest.raises(UnghostError, match=message), trace_generation(built("sdxl"), **options):
        generate(built("sdxl"), **call)


def test_embeddings_in_place_of_a_prompt_are_refused(pipe):
    with pytest.raises(UnghostError, match="not prompt_embeds"), trace_generation(pipe):
        generate(pipe, None, prompt_embeds=torch.zeros(1, 77, 32))
