"""CUDA graph capture, during which the host can neither read from the device nor upload to it."""

from collections.abc import Sequence
from itertools import accumulate, groupby

import torch
from torch import Tensor

from unghost._utils.errors import UnghostError


def is_capturing(device: torch.device) -> bool:
    """Whether work for `device` is being recorded, and not run."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def refuse(device: torch.device, what: str, remedy: str) -> None:
    """Raise during capture, before CUDA does: its error names no cause, and spoils the graph."""
    if is_capturing(device):
        raise UnghostError(f"{what} cannot be captured in a CUDA graph; {remedy}.")


def refuse_twin(device: torch.device) -> None:
    """The twins branch on values."""
    refuse(device, "The torch back end", "pass backend='cuda' and no float64 tensor")


def refuse_read(value: object, name: str) -> None:
    """For an option that the host needs as a number."""
    if isinstance(value, Tensor):
        refuse(value.device, f"Reading {name} from the GPU", "pass it as a Python value")


def constants(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return `values` on `device`. In a graph, each run of equal values is a fill."""
    if not values or not is_capturing(device):
        return torch.tensor(values, dtype=dtype, device=device)
    runs = [(value, len(list(run))) for value, run in groupby(values)]
    return torch.cat([torch.full((n,), value, dtype=dtype, device=device) for value, n in runs])


def starts(sizes: Sequence[int], device: torch.device) -> Tensor:
    """Return where each of the parts of `sizes` starts, and where the last one ends."""
    if is_capturing(device):  # equal sizes are one run, and their sums would be many
        return constants([0, *sizes], torch.int64, device).cumsum(0)
    return constants([0, *accumulate(sizes)], torch.int64, device)


def owners(sizes: Sequence[int], device: torch.device) -> Tensor:
    """Return for each element of the parts of `sizes` the index of its part."""
    return torch.repeat_interleave(constants(sizes, torch.int64, device), output_size=sum(sizes))
