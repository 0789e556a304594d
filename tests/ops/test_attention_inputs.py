"""What ops.cross_attention accepts, and how it refuses the rest."""

import pytest
import torch
from torch.profiler import profile

from ops.attention_oracle import assert_attends, expected_keys, problem
from unghost import ops
from unghost._utils.errors import UnghostError


def test_the_output_is_laid_out_like_q(backend):
    q, k, v, targets, _ = problem()
    assert backend.attend(q, k, v, targets).output.transpose(1, 2).is_contiguous()
    assert backend.attend(q.contiguous(), k, v, targets).output.is_contiguous()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_any_strides(backend, dtype):
    views = [
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],  # rows at odd addresses
        lambda x: x[:1].expand_as(x),
    ]
    for view in views:
        q, k, v, targets, distractors = (view(backend.move(x)) for x in problem(dtype=dtype))
        result = backend.attend(q, k, v, targets, distractors, max_atoms=1)
        q, k, v, targets, distractors = (x.cpu() for x in (q, k, v, targets, distractors))
        assert_attends(result, q, expected_keys(k, targets, distractors, max_atoms=1), v, targets)


def test_a_negated_view(backend):
    q, k, v, targets, _ = problem(1, 1)
    assert_attends(backend.attend(torch._neg_view(q), k, v, targets), -q, k, v, targets)


def test_empty_axes(backend):
    q, k, v, targets, distractors = problem(heads=1)
    result = backend.attend(q[:0], k[:0], v[:0], targets[:0], distractors[:0])
    assert (result.output.shape, result.heat.shape) == ((0, 1, 19, 24), (0, 19))
    result = backend.attend(q[:, :, :0], k, v, targets, distractors, max_atoms=1)
    assert (result.output.shape, result.heat.shape) == ((2, 1, 0, 24), (2, 0))
    expected = expected_keys(k, targets, distractors, max_atoms=1)
    torch.testing.assert_close(result.keys, expected.float())
    result = backend.attend(q, k, v, targets, heat_tokens=targets[:, None][:, :0])
    assert result.heat.shape == (2, 0, 19)
    assert not backend.attend(q, k, v, targets & False, distractors).heat.any()


def test_nan_reaches_only_what_depends_on_it(backend):
    q, k, v, targets, distractors = problem(heads=1)
    q[0, 0, 7, 3] = k[1, 0, 1, 0] = torch.nan  # the second in a target's key
    result = backend.attend(q, k, v, targets, distractors, max_atoms=1)
    spoilt = torch.stack([torch.arange(19) == 7, torch.ones(19, dtype=torch.bool)])
    assert torch.equal(result.heat.isnan(), spoilt)
    assert torch.equal(result.output[:, 0].isnan(), spoilt[..., None].expand(-1, -1, 24))


def test_autocast_and_gradients_change_nothing(backend):
    q, k, v, targets, distractors = problem(1, 1)
    with torch.autocast(backend.device, torch.bfloat16):
        result = backend.attend(q.clone().requires_grad_(), k, v, targets, distractors)
    assert not result.output.requires_grad
    assert_attends(result, q, expected_keys(k, targets, distractors), v, targets)


def test_the_cpu_kernel_copies_neither_q_nor_the_probabilities():
    def bytes_beyond_results(queries):
        arguments = problem(1, 2, queries, 77, 64)
        with profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
            result = ops.cross_attention(*arguments)
        taken = sum(max(event.self_cpu_memory_usage, 0) for event in run.events())
        return taken - result.output.nbytes - result.heat.nbytes

    # One float of heat per head and query.
    assert bytes_beyond_results(1100) - bytes_beyond_results(100) == 1000 * 2 * 4


Q, K, V, TARGETS, DISTRACTORS = problem()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": Q[0]}, r"q has shape \[2, 19, 24\]"),
        ({"q": Q.numpy()}, "q is a ndarray"),
        ({"q": Q.half()}, "use one dtype"),
        ({"q": Q[:1]}, "q, k and v have shapes"),
        ({"q": Q[..., :5]}, "q, k and v have shapes"),
        ({"k": K.long()}, "k has dtype torch.int64"),
        ({"v": V[:, :, :5]}, "q, k and v have shapes"),
        ({"k": K[:, :, :0], "v": V[:, :, :0]}, "at least one head and one token"),
        ({"target_tokens": [1, 2]}, "target_tokens is not a dense tensor"),
        ({"target_tokens": TARGETS.long()}, r"pass a bool tensor of shape \[2, 11\]"),
        ({"target_tokens": TARGETS[:, :5]}, r"pass a bool tensor of shape \[2, 11\]"),
        ({"target_tokens": TARGETS.to("meta")}, "use one device"),
        ({"heat_tokens": TARGETS}, r"heat_tokens .* \[2, W, 11\]"),
        ({"distractor_keys": DISTRACTORS[:, :1]}, r"pass \[2, 2, K, 24\]"),
        ({"distractor_keys": DISTRACTORS[..., :5]}, r"pass \[2, 2, K, 24\]"),
        ({"distractor_keys": DISTRACTORS / 0}, "distractor_keys holds NaN or infinity"),
        ({"beta": -1}, "beta is -1"),
        ({"beta": float("nan")}, "beta is nan"),
        ({"max_atoms": 1.5}, "max_atoms is 1.5"),
        ({"max_cosine": 0}, "max_cosine is 0"),
        ({"scale": float("inf")}, "scale is inf"),
        ({"mode": "greedy"}, "pass 'omp' or 'sequential'"),
        ({"backend": "cuda"}, "cannot read tensors on cpu"),
    ],
)
def test_bad_input_is_refused_in_one_line(change, message):
    good = {"q": Q, "k": K, "v": V, "target_tokens": TARGETS, "distractor_keys": DISTRACTORS}
    with pytest.raises(UnghostError, match=message) as caught:
        ops.cross_attention(**good | change)
    assert "\n" not in str(caught.value)


def test_a_freed_tensor_is_refused():
    freed = V.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(UnghostError, match="v has no memory"):
        ops.cross_attention(Q, K, freed, TARGETS)
