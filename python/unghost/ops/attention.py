"""Cross-attention with key-space OSP and heat."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from unghost import _native
from unghost._utils.errors import UnghostError
from unghost.ops import attention_twin, capture, checks, dispatch
from unghost.ops.attention_twin import AttentionResult, AttentionTask, empty_output

_DTYPES = {
    torch.float32: _native.Dtype.FLOAT32,
    torch.float16: _native.Dtype.FLOAT16,
    torch.bfloat16: _native.Dtype.BFLOAT16,
}


@capture.eager
def cross_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    target_tokens: Tensor,
    distractor_keys: Tensor | None = None,
    beta: float = 1.0,
    max_atoms: int = 8,
    max_cosine: float | None = None,
    *,
    mode: Literal["omp", "sequential"] = "omp",
    scale: float | None = None,
    heat_tokens: Tensor | None = None,
    backend: str | None = None,
) -> AttentionResult:
    """Take distractors out of the target tokens' keys, attend, and say where those tokens won.

    Args:
        q: [B, H, N, d].
        k: [B, H, T, d], in the dtype of `q`.
        v: Like `k`.
        target_tokens: [B, T] bool: the keys to orthogonalise.
        distractor_keys: [B, H, K, d], or [1, H, K, d] for all items. Zero rows are ignored.
        beta: How much of the projection to subtract. 0 gives plain attention.
        max_atoms: The most distractors to take out of one key.
        max_cosine: For each key, drop the distractors whose |cosine| with it is at least this.
        mode: "omp" subtracts the projection onto the distractors that `omp` selects.
            "sequential" subtracts that onto each of the first `max_atoms` distractors in turn.
        scale: The factor on the logits. By default 1 / sqrt(d).
        heat_tokens: [B, W, T] bool, for a map per word in place of the target tokens' one.
        backend: One of `backends()`. By default, the fastest for the device and dtype.

    Returns:
        Tensors on the inputs' device, with no gradient. Heat and keys are float32, or float64
        if the inputs are. NaN in `q`, `k` or `v` spreads to the results, as in any attention.

    Raises:
        UnghostError: For a wrong shape, dtype, device or option, or NaN among the distractors.
    """
    q, k, v = _checked_heads(q, k, v)
    targets = _checked_mask(target_tokens, "target_tokens", k, 2)
    words = targets[:, None]
    if heat_tokens is not None:
        words = _checked_mask(heat_tokens, "heat_tokens", k, 3)
    distractors = None if distractor_keys is None else _checked_distractors(distractor_keys, k)
    beta = checks.non_negative(beta, "beta")
    max_atoms = checks.count(max_atoms, "max_atoms", checks.MOST_ATOMS)
    limit = checks.cosine_limit(max_cosine)
    scale = q.shape[3] ** -0.5 if scale is None else checks.non_negative(scale, "scale")
    if not isinstance(mode, str) or mode not in ("omp", "sequential"):
        raise UnghostError(f"mode is {mode!r}; pass 'omp' or 'sequential'.")

    dtype = checks.compute_dtype(q)
    backend = dispatch.choose(backend, q.device, dtype)
    atoms = None
    if distractors is not None and distractors.numel() and beta and max_atoms:
        rows = distractors.flatten(0, 2)
        atoms = checks.unit_rows(rows, "distractor_keys", dtype, backend, allow_zero=True)
        atoms = atoms.view(distractors.shape)
    max_atoms = 0 if atoms is None else min(max_atoms, atoms.shape[2])
    task = AttentionTask(
        q, k, v, targets, words, atoms, beta, max_atoms, limit, mode == "sequential", scale
    )
    result = attention_twin.attend(task) if backend == "torch" else _attend_natively(task, backend)
    return replace(result, heat=result.heat[:, 0]) if heat_tokens is None else result


def _checked_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q = checks.float_tensor(q, "q", "[B, H, N, d]", (4,))
    k = checks.float_tensor(k, "k", "[B, H, T, d]", (4,))
    v = checks.float_tensor(v, "v", "[B, H, T, d]", (4,))
    if k.shape != v.shape or k.shape[:2] != q.shape[:2] or k.shape[3] != q.shape[3]:
        raise UnghostError(
            f"q, k and v have shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}; "
            "pass [B, H, N, d], [B, H, T, d] and [B, H, T, d]."
        )
    if not k.shape[1] or not k.shape[2]:
        raise UnghostError(f"k has shape {list(k.shape)}; pass at least one head and one token.")
    if not q.dtype == k.dtype == v.dtype:
        raise UnghostError(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; use one dtype.")
    for tensor, name in ((q, "q"), (k, "k"), (v, "v")):
        _check_readable(tensor, name, q.device)
    return q, k, v


def _checked_mask(mask: object, name: str, k: Tensor, rank: int) -> Tensor:
    batch, tokens = k.shape[0], k.shape[2]
    wanted = f"a bool tensor of shape [{batch}, {'W, ' if rank == 3 else ''}{tokens}]"
    if not isinstance(mask, Tensor) or mask.layout is not torch.strided or mask.is_nested:
        raise UnghostError(f"{name} is not a dense tensor; pass {wanted}.")
    fits = mask.ndim == rank and (mask.shape[0], mask.shape[-1]) == (batch, tokens)
    if mask.dtype is not torch.bool or not fits or max(mask.shape) > 1 << 30:
        raise UnghostError(f"{name} is {mask.dtype} {list(mask.shape)}; pass {wanted}.")
    _check_readable(mask, name, k.device)
    return mask


def _checked_distractors(value: object, k: Tensor) -> Tensor:
    keys = checks.float_tensor(value, "distractor_keys", "[B, H, K, d]", (4,))
    batch, heads, _, dim = k.shape
    if keys.shape[0] not in (1, batch) or (keys.shape[1], keys.shape[3]) != (heads, dim):
        raise UnghostError(
            f"distractor_keys has shape {list(keys.shape)}; pass [{batch}, {heads}, K, {dim}]."
        )
    _check_readable(keys, "distractor_keys", k.device)
    return keys[:1] if keys.stride(0) == 0 else keys  # an expanded dictionary is normalised once


def _check_readable(tensor: Tensor, name: str, device: torch.device) -> None:
    if tensor.device != device:
        raise UnghostError(f"q is on {device} but {name} on {tensor.device}; use one device.")
    checks.has_memory(tensor, name)


def _attend_natively(task: AttentionTask, backend: str) -> AttentionResult:
    """Run `task`, whose tensors are not float64, on a native back end."""
    q, k, v = (_with_dense_rows(tensor) for tensor in (task.q, task.k, task.v))
    targets, heat_tokens = task.targets.contiguous(), task.heat_tokens.contiguous()
    batch, heads, queries, dim = q.shape
    tokens, words, atoms = k.shape[2], heat_tokens.shape[1], task.atoms
    result = AttentionResult(
        output=empty_output(task.q),
        heat=q.new_empty((batch, words, queries), dtype=torch.float32),
        keys=q.new_empty(k.shape, dtype=torch.float32),
        backend=backend,
    )
    if not batch:
        return result

    head_heat = result.heat.new_empty((batch, heads, words, queries))
    problem = _native.AttentionProblem(
        tuple((tensor.data_ptr(), *tensor.stride()[:3]) for tensor in (q, k, v, result.output)),
        targets.data_ptr(),
        heat_tokens.data_ptr(),
        dispatch.address(atoms),
        0 if atoms is None or len(atoms) == 1 else atoms.stride(0),
        result.keys.data_ptr(),
        head_heat.data_ptr(),
        result.heat.data_ptr(),
        (batch, heads, queries, tokens, dim, words),
        0 if atoms is None else atoms.shape[2],
        task.max_atoms,
        task.limit,
        task.beta,
        task.scale,
        task.sequential,
        _DTYPES[q.dtype],
    )
    if backend != "cuda":
        isa, threads = dispatch.cpu_workers(backend)
        scratch = head_heat.new_empty(_native.cpu_attention_scratch_floats(problem, isa, threads))
        _native.cpu_cross_attention(problem, scratch.data_ptr(), isa, threads)
        return result
    with dispatch.cuda_queue(q.device) as (device, stream):
        if (floats := _native.cuda_attention_scratch_floats(problem, device)) >= 0:
            scratch = head_heat.new_empty(floats)
            _native.cuda_cross_attention(problem, scratch.data_ptr(), device, stream)
            return result

    del result, head_heat  # the keys do not fit in a block, so the twin runs
    if atoms is not None:  # without them, it reads nothing
        what = f"OSP on {tokens} keys of d={dim}, which is beyond the CUDA kernel,"
        capture.refuse(q.device, what, "call cross_attention outside the graph")
    return attention_twin.attend(task)


def _with_dense_rows(tensor: Tensor) -> Tensor:
    tensor = tensor.resolve_neg()  # a negated view's memory holds the other sign
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()
