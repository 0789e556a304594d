"""What tests/cuda and bench/gpu.py share. It needs only torch.

Without a GPU, the CPU kernels stand in, so that this code and its users are rehearsed.
"""

import torch

from unghost import ops

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
BACKEND = "cuda" if ON_GPU else ops.backends()[0]
runtime = torch.get_device_module(DEVICE)


def tensors_of(result):
    """Return all the tensors in an op's result, in a list."""
    if isinstance(result, torch.Tensor):
        return [result]
    if isinstance(result, str):
        return []
    parts = result if isinstance(result, list | tuple) else vars(result).values()
    return [tensor for part in parts for tensor in tensors_of(part)]


def capture(call):
    """Return what `call` returns inside a CUDA graph, and a function that replays the graph."""
    if not ON_GPU:
        result = call()
        return result, lambda: torch._foreach_copy_(tensors_of(result), tensors_of(call()))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        result = call()
    return result, graph.replay


def bags_and_labels(count, size, dim, rank=2, *, device="cpu", seed=0):
    """Return noisy mixtures of `rank` atoms, and each row's main atom."""
    generator = torch.Generator(device).manual_seed(seed)
    draw = {"generator": generator, "device": device}
    labels = (torch.arange(size, device=device) % rank).repeat(count, 1)
    codes = 0.3 * torch.rand(count, size, rank, **draw) + torch.eye(rank, device=device)[labels]
    atoms = torch.randn(count, rank, dim, **draw) + torch.randn(count, 1, dim, **draw)
    return torch.randn(count, size, dim, **draw).mul_(0.1).baddbmm_(codes, atoms), labels
