"""Allocate for the native cross-attention kernels, and launch them."""

import torch
from torch import Tensor

from unghost import _native
from unghost.ops import _attention_twin, _capture
from unghost.ops._attention_result import AttentionResult, AttentionTask, empty_output
from unghost.ops._backends import CPU_LEVELS, cuda_queue

_DTYPES = {
    torch.float32: _native.Dtype.FLOAT32,
    torch.float16: _native.Dtype.FLOAT16,
    torch.bfloat16: _native.Dtype.BFLOAT16,
}


def attend(task: AttentionTask, backend: str) -> AttentionResult:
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
        0 if atoms is None else atoms.data_ptr(),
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
        _launch_on_cpu(problem, head_heat, backend)
    elif not _launch_on_gpu(problem, head_heat):
        del result, head_heat
        if atoms is not None:  # without them, the twin reads nothing
            what = f"OSP on {tokens} keys of d={dim}, which is beyond the CUDA kernel,"
            _capture.refuse(q.device, what, "call cross_attention outside the graph")
        return _attention_twin.attend(task)
    return result


def _with_dense_rows(tensor: Tensor) -> Tensor:
    tensor = tensor.resolve_neg()  # a negated view's memory holds the other sign
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _launch_on_gpu(problem: _native.AttentionProblem, like: Tensor) -> bool:
    """Return False, having launched nothing, if the keys do not fit in a block."""
    with cuda_queue(like.device) as (device, stream):
        floats = _native.cuda_attention_scratch_floats(problem, device)
        if floats < 0:
            return False
        scratch = like.new_empty(floats)
        _native.cuda_cross_attention(problem, scratch.data_ptr(), device, stream)
    return True


def _launch_on_cpu(problem: _native.AttentionProblem, like: Tensor, backend: str) -> None:
    isa, threads = CPU_LEVELS[backend], torch.get_num_threads()
    scratch = like.new_empty(_native.cpu_attention_scratch_floats(problem, isa, threads))
    _native.cpu_cross_attention(problem, scratch.data_ptr(), isa, threads)
