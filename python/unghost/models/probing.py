"""Takes a model's measure: a `Stamp` for this process, and a `Behaviour` for stored results."""

import platform
from collections.abc import Callable, Sequence
from importlib.metadata import version

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from unghost.models.identity import DIRECTIONS, Behaviour, Sketch, close
from unghost.models.state import State, checksum, switches

Probe = Callable[[], Sequence[Tensor]]


def sketch(probe: Probe) -> Sketch:
    """Each output along a few random directions, which keeps distances. NaN is for the job."""
    rows = []
    for output in probe():
        values = output.detach().float().cpu().nan_to_num(0, 0, 0).double().numpy().ravel()
        # Unlike `default_rng`, this gives the same numbers in every release of numpy.
        signs = np.random.RandomState(0).randint(2, size=(DIRECTIONS, len(values))) * 2 - 1
        rows.append([float(f"{each:.7g}") for each in (signs * values).sum(1)])
    return rows


class Stamp:
    """Some modules at one moment, for what is kept in memory. It is quick to take."""

    def __init__(self, modules: Sequence[nn.Module], probe: Probe, samples: int | None) -> None:
        """Of each weight, so many `samples` are read, or all of it."""
        state = State(modules)
        self.runs_own_code = state.runs_own_code
        if state.runs_own_code:
            # Such code may note what passes through it, so not all that it holds is a setting.
            self._sketch, others = sketch(probe), state.buffers
            self._settings: object = state.hooks, switches(modules)
        else:
            self._sketch, others = [], state.buffers + state.constants
            self._settings = state.settings
        self._tensors = checksum(state.weights, samples), checksum(others, None)

    def matches(self, other: "Stamp | None") -> bool:
        return (
            other is not None
            and (self._tensors, self._settings) == (other._tensors, other._settings)
            and close(self._sketch, other._sketch)
        )


def observe(
    modules: Sequence[nn.Module],
    probe: Probe,
    device: torch.device,
    weights: Callable[[], str | None],
) -> Behaviour:
    outputs = sketch(probe)  # first, since peft unmerges a disabled adapter when it next runs
    state = State(modules)
    dtypes = sorted({str(weight.dtype).removeprefix("torch.") for weight in state.weights})
    configs = (vars(module).get("config") for module in modules)
    machine = [
        platform.node(),
        torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        torch.backends.cpu.get_cpu_capability(),
        torch.get_num_threads(),
        torch.backends.cuda.matmul.fp32_precision,
        torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark,
        *map(version, ("unghost", "torch", "transformers", "pillow")),
        dtypes,
        sorted({str(buffer.dtype) for buffer in state.buffers}),
        sorted({str(getattr(config, "_attn_implementation", None)) for config in configs}),
    ]
    digest = xxhash.xxh3_64_hexdigest(repr(machine).encode())
    return Behaviour(dtypes or ["float32"], weights(), switches(modules), digest, outputs)
