"""What ops.cross_attention computes, on every back end."""

import pytest
import torch
from torch.nn.functional import normalize

from ops.attention_oracle import (
    TOLERANCE,
    assert_attends,
    assert_close,
    expected_keys,
    on_cpu,
    problem,
    selected,
    usable,
)
from unghost import ops
from unghost.ops import attention_twin

MODES = ["omp", "sequential"]
CPU_KERNELS = [name for name in ops.backends() if name.startswith("cpu")]


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_stable_diffusions_head_sizes_match_float64(backend, dtype):
    for dim in (40, 64, 80, 160):
        q, k, v, targets, distractors = problem(1, 1, 21, 77, dim, 10, dtype)
        result = backend.attend(q, k, v, targets, distractors, max_atoms=3)
        assert_attends(result, q, expected_keys(k, targets, distractors, max_atoms=3), v, targets)


def test_any_number_of_queries_tokens_and_dimensions(backend):
    for queries, tokens, dim in [(1, 1, 1), (97, 2, 3), (48, 4, 17), (203, 9, 33)]:
        q, k, v, targets, _ = problem(1, 2, queries, tokens, dim)
        assert_attends(backend.attend(q, k, v, targets), q, k, v, targets)


def test_more_tokens_than_the_cuda_kernel_takes(backend):
    q, k, v, targets, _ = problem(1, 2, 5, 301)
    result = ops.cross_attention(*backend.move([q, k, v, targets]), backend=backend.name)
    assert result.backend == ("torch" if backend.name == "cuda" else backend.name)
    assert_attends(on_cpu(result), q, k, v, targets)


@pytest.mark.parametrize("mode", MODES)
def test_strength_filter_and_padding(backend, mode):
    q, k, v, targets, distractors = problem()
    distractors[:, :, 1] = k[:, :, 0] + 0.2 * distractors[:, :, 1]  # for the filter to drop
    distractors[0, :, 0] = distractors[1, 1, 2:] = 0
    for beta, max_cosine in [(0.4, None), (2.5, 0.9)]:
        options = {"beta": beta, "max_atoms": 3, "max_cosine": max_cosine, "mode": mode}
        result = backend.attend(q, k, v, targets, distractors, **options)
        assert_attends(result, q, expected_keys(k, targets, distractors, **options), v, targets)


def test_target_keys_become_orthogonal_and_no_other_changes(backend):
    q, k, v, targets, distractors = problem(2, 1, 3, size=300)
    distractors = distractors + 2 * k[:, :, :1]  # coherent, as real keys are
    before = k.clone()
    keys = backend.attend(q, k, v, targets, distractors).keys
    assert torch.equal(k, before)
    assert torch.equal(keys[:, 0][~targets], k[:, 0][~targets])
    for item, token in targets.nonzero().tolist():
        key, edited = k[item, 0, token], keys[item, 0, token].double()
        chosen, left = selected(key, usable(key, distractors[item, 0]), 8)
        assert (chosen @ edited).abs().max() <= 1e-5 * edited.norm()
        assert_close(edited, left, 1e-4)


def test_with_nothing_to_remove_it_is_plain_attention(backend):
    q, k, v, targets, distractors = problem(heads=1, queries=5)
    for given, options in [
        (distractors, {"beta": 0}),
        (distractors, {"max_atoms": 0}),
        (distractors, {"max_cosine": 1e-9}),
        (distractors[:, :, :0], {}),
        (distractors * 0, {}),
    ]:
        result = backend.attend(q, k, v, targets, given, **options)
        assert torch.equal(result.keys, k)
        assert_attends(result, q, k, v, targets)


@pytest.mark.parametrize("mode", MODES)
def test_ghost_heat_disappears(backend, mode):
    """The image holds a dog and grass. "cat" shares part of its key with "dog"."""
    dog, cat, grass = torch.eye(16)[:3]
    q = torch.stack([8 * dog + 4 * grass, 4 * grass, 8 * cat + 4 * grass])[None, None]
    k = torch.stack([8 * grass, 6 * dog + 6 * cat])[None, None]
    arguments = (q, k, k, torch.tensor([[False, True]]), dog.view(1, 1, 1, 16))
    # Each query's logits are 8 for grass, and 12 or 0 for "cat".
    ghost, dark = torch.tensor([4.0, -8.0]).sigmoid()
    plain = backend.attend(*arguments, beta=0, mode=mode).heat[0]
    torch.testing.assert_close(plain, torch.stack([ghost, dark, ghost]), rtol=1e-4, atol=0)
    cleaned = backend.attend(*arguments, mode=mode).heat[0]
    torch.testing.assert_close(cleaned, torch.stack([dark, dark, ghost]), rtol=1e-4, atol=0)


def test_a_spanned_key_shrinks_and_a_zero_key_stays(backend):
    q, k, v, targets, distractors = problem(1, 2, dim=4)
    k[0, 1, 0] = 0
    result = backend.attend(q, k, v, targets, distractors, beta=0.75)
    assert_attends(result, q, torch.where(targets[:, None, :, None], k / 4, k), v, targets)


def test_keys_and_distractors_of_extreme_size(backend):
    q, k, v, targets, distractors = problem(1, 1)
    for size in (1e-25, 1e25):
        result = backend.attend(q / size, k * size, v, targets, distractors / size)
        assert_attends(result, q / size, expected_keys(k * size, targets, distractors), v, targets)


def test_a_map_per_word(backend):
    q, k, v, targets, distractors = problem(queries=53)
    words = torch.rand(2, 5, 11, generator=torch.Generator().manual_seed(1)) < 0.3
    words[:, 0], words[1, 1] = True, False
    result = backend.attend(q, k, v, targets, distractors, max_atoms=2, heat_tokens=words)
    assert_attends(result, q, expected_keys(k, targets, distractors, max_atoms=2), v, words)
    assert not result.heat[1, 1].any()


def test_scale_from_uniform_to_one_hot(backend):
    q, k, v, targets, _ = problem()
    for scale in (0.0, 1.0, 1e6):
        assert_attends(backend.attend(q, k, v, targets, scale=scale), q, k, v, targets, scale)


def test_faint_heat_keeps_its_relative_precision(backend):
    logits = torch.linspace(-60, 5, 131)
    k = torch.tensor([0.0, 1.0]).view(1, 1, 2, 1)
    heat = backend.attend(logits.view(1, 1, -1, 1), k, k, torch.tensor([[False, True]])).heat
    torch.testing.assert_close(heat[0].double(), logits.double().sigmoid(), rtol=2e-5, atol=0)


def test_the_twin_in_float64_and_in_pieces(monkeypatch):
    monkeypatch.setattr(attention_twin, "_PIECE_FLOATS", 200)
    q, k, v, targets, distractors = problem(dtype=torch.float64)
    result = ops.cross_attention(q, k, v, targets, distractors)
    keys = expected_keys(k, targets, distractors)
    probabilities = (q @ keys.mT / 24**0.5).softmax(3)
    assert result.backend == "torch"
    assert_close(result.keys, keys, 1e-12)
    assert_close(result.output, probabilities @ v, 1e-12)
    assert_close(result.heat[1], probabilities[1, :, :, 1].mean(0), 1e-12)


@pytest.mark.parametrize("name", CPU_KERNELS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_value_is_read_and_rounded_as_torch_does(name, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(1, 1, 1, -1)
    values = torch.cat([values, values.roll(1)], 2)  # a neighbour's mean is a tie
    zeros, targets = torch.zeros_like(values), torch.zeros(1, 2, dtype=torch.bool)
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    keys = ops.cross_attention(zeros, values, zeros, targets, backend=name).keys
    torch.testing.assert_close(keys, values.float(), **exact)
    output = ops.cross_attention(zeros, zeros, values, targets, backend=name).output
    torch.testing.assert_close(output[:, :, 0], (values.float().sum(2) / 2).to(dtype), **exact)


@pytest.mark.parametrize("name", CPU_KERNELS)
def test_results_depend_on_neither_threads_nor_batch(name):
    arguments = problem(3, 4, 250, 77, 40)
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = ops.cross_attention(*(tensor[1:2] for tensor in arguments), backend=name)
        torch.set_num_threads(3)
        batched = ops.cross_attention(*arguments, backend=name)
    finally:
        torch.set_num_threads(before)
    for field in ("output", "heat", "keys"):
        assert torch.equal(getattr(batched, field)[1:2], getattr(alone, field))


def test_only_the_direction_of_a_distractor_counts(backend):
    q, k, v, targets, distractors = problem(1, 1)
    lengths = torch.logspace(-3, 3, 12)[:, None]
    result = backend.attend(q, k, v, targets, distractors * lengths, max_atoms=2)
    keys = expected_keys(k, targets, normalize(distractors, dim=3), max_atoms=2)
    assert_attends(result, q, keys, v, targets)
