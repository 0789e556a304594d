"""What only the emulator can show of the CUDA attention kernel. tests/ops runs its properties."""

import pytest
import torch

from simt.emulator import emulated_cuda
from unghost import ops

HALVES = [torch.float16, torch.bfloat16]
DTYPES = [torch.float32, *HALVES]
MODES = ["omp", "sequential"]


def inputs(dtype, dim, *, batch=1, heads=1, queries=21, tokens=77, words=2):
    generator = torch.Generator().manual_seed(dim)

    def normal(rows):
        return torch.randn(batch, heads, rows, dim, generator=generator)

    targets = torch.zeros(batch, tokens, dtype=torch.bool)
    targets[:, -1] = True
    targets[range(batch), range(batch)] = True
    k, distractors = normal(tokens), normal(6)
    distractors += 0.7 * k[:, :, -1:]
    distractors[:, :, 0] = k[:, :, -1] + 0.05 * distractors[:, :, 0]  # for the filter to drop
    distractors[:, :, 1] = 0
    return {
        "q": normal(queries).to(dtype),
        "k": k.to(dtype),
        "v": normal(tokens).to(dtype),
        "target_tokens": targets,
        "distractor_keys": distractors,
        "heat_tokens": torch.rand(batch, words, tokens, generator=generator) < 0.3,
        "beta": 0.8,
        "max_atoms": 2,
        "max_cosine": 0.95,
    }


def check(arguments, backend="cuda", **emulation):
    wide = {name: arguments[name].double() for name in ("q", "k", "v")}
    expected = ops.cross_attention(**arguments | wide, backend="torch")
    with emulated_cuda(**emulation):
        result = ops.cross_attention(**arguments)
    assert result.backend == backend
    tolerance = 1e-2 if arguments["q"].dtype in HALVES else 1e-4
    for name, bound in (("output", tolerance), ("heat", tolerance), ("keys", 1e-5)):
        truth = getattr(expected, name)
        largest = truth.nan_to_num().abs().max().item() if truth.numel() else 0
        torch.testing.assert_close(
            getattr(result, name).double(), truth, rtol=0, atol=bound * largest, equal_nan=True
        )
    return result


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dim", [40, 64, 80, 160])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matches_the_twin_at_stable_diffusions_head_sizes(dtype, dim, mode):
    check(inputs(dtype, dim) | {"mode": mode})


@pytest.mark.parametrize(("dim", "tokens"), [(3, 1), (13, 9), (33, 80), (260, 33)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_other_shapes_are_padded(dtype, dim, tokens):
    check(inputs(dtype, dim, tokens=tokens, queries=9))


# The emulator's device runs two blocks at once: one head gets both, and several get one each.
@pytest.mark.parametrize(("heads", "queries"), [(1, 0), (1, 1), (1, 256), (1, 281), (3, 137)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_blocks_and_warps_share_out_any_number_of_queries(dtype, heads, queries):
    check(inputs(dtype, 8, heads=heads, queries=queries))


@pytest.mark.parametrize(("start", "padding"), [(0, 0), (1, 7), (0, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_strided_and_unaligned_input(dtype, start, padding):
    arguments = inputs(dtype, 40, batch=2, heads=2, queries=9) | {"mode": "sequential"}
    for name in "qkv":
        heads_inside = arguments[name].transpose(1, 2)
        wider = torch.nn.functional.pad(heads_inside, (start, padding), value=torch.nan)
        arguments[name] = wider.contiguous()[..., start : start + 40].transpose(1, 2)
    check(arguments)


@pytest.mark.parametrize("words", [0, 77])
def test_any_number_of_words(words):
    arguments = inputs(torch.float16, 16, batch=2, heads=2, queries=5, words=words)
    arguments["heat_tokens"][:, :1] = False
    check(arguments | {"distractor_keys": None})


@pytest.mark.parametrize("mode", MODES)
def test_keys_that_are_zero_huge_not_finite_or_a_distractor(mode):
    arguments = inputs(torch.float32, 16, heads=4, queries=3) | {"mode": mode, "max_cosine": None}
    k = arguments["k"]
    k[0, 0, 0], k[0, 1, 0, 3], k[0, 2, 0] = 0, torch.nan, arguments["distractor_keys"][0, 2, 2]
    plain = check(arguments).keys[0, 3, 0]
    k[0, 3, 0] *= 2.0**100
    with emulated_cuda():
        assert torch.equal(ops.cross_attention(**arguments).keys[0, 3, 0], plain * 2.0**100)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_query_or_value_that_is_not_finite_spoils_only_what_depends_on_it(dtype, bad):
    arguments = inputs(dtype, 12, queries=9, tokens=9)
    clean = check(arguments)
    arguments["q"][0, 0, 8], arguments["v"][0, 0, 8, 11] = bad, bad  # both next to padding
    with emulated_cuda():
        result = ops.cross_attention(**arguments)
    assert torch.equal(result.output[0, 0, :8, :11], clean.output[0, 0, :8, :11])
    assert torch.equal(result.heat[..., :8], clean.heat[..., :8])
    assert not result.output[0, 0, 8].isfinite().any()
    assert not result.output[0, 0, :, 11].isfinite().any()


# The tiles take 10,240 bytes and the two words' masks 32.
@pytest.mark.parametrize("mode", MODES)
def test_result_is_the_same_with_the_keys_edited_in_global_scratch(mode):
    arguments = inputs(torch.float16, 32, heads=2) | {"mode": mode}
    roomy, tight = check(arguments), check(arguments, seed=2, shared_bytes=10_272)
    for name in ("output", "heat", "keys"):
        assert torch.equal(getattr(roomy, name), getattr(tight, name))


@pytest.mark.parametrize(("tokens", "shared_bytes"), [(81, 227 * 1024), (77, 10_271)])
def test_what_does_not_fit_goes_to_the_twin(tokens, shared_bytes):
    check(inputs(torch.float16, 32, tokens=tokens), "torch", shared_bytes=shared_bytes)
