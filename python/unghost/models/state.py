"""What torch modules hold, read without running them: tensors, settings, adapters and hooks."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from unghost._utils.errors import UnghostError

# What these compute follows from their modules' state. Other code may depend on anything.
_LIBRARIES = {"torch", "transformers", "diffusers", "timm", "open_clip", "peft", "accelerate"}
_LIBRARIES |= {"builtins", "kernels"}  # transformers wraps its layers in the latter
_LIBRARIES |= {"clip"}
_SCALARS = frozenset({bool, int, float, str, type(None)})
# Torch's own tables, which are read apart, and notes that the libraries keep for themselves.
_NOT_SETTINGS = frozenset(vars(nn.Module())) | {
    "name_or_path",
    "_name_or_path",
    "_commit_hash",
    "_is_hf_initialized",
    "_output_capturing_hooks_installed",
    "rope_deltas",
}
_DEEPEST = 6


class State:
    """Each module counts without its children, so that any part of a model can be read."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.weights: list[Tensor] = []
        self.buffers: list[Tensor] = []
        self.constants: list[Tensor] = []  # tensors that are plain attributes
        everywhere = nn.modules.module
        self.hooks = _own_hooks(
            everywhere._global_forward_pre_hooks, everywhere._global_forward_hooks
        )
        self._own_code = False
        self._objects: dict[int, int] = {}
        self.settings = repr([self._module(module) for module in modules])

    @property
    def runs_own_code(self) -> bool:
        """The user's hooks, layers or patches. Only running those shows what they compute."""
        return self._own_code or bool(self.hooks)

    def _module(self, module: nn.Module) -> object:
        kind, held = type(module), vars(module)
        self._own_code |= not (_is_stock(kind) and _is_stock(kind.forward))
        if module._forward_pre_hooks or module._forward_hooks:
            self.hooks += _own_hooks(module._forward_pre_hooks, module._forward_hooks)
        self.weights += [each for each in module._parameters.values() if each is not None]
        self.buffers += [each for each in module._buffers.values() if each is not None]
        return kind.__name__, *module._modules, self._attributes(held, 0)

    def _attributes(self, held: Mapping[Any, Any], depth: int) -> object:
        return [
            (name, value if type(value) in _SCALARS else self._plain(value, depth + 1))
            for name, value in held.items()
            if name not in _NOT_SETTINGS
        ]

    def _plain(self, value: Any, depth: int) -> object:
        if type(value) in _SCALARS or isinstance(value, Enum | torch.dtype):
            return value
        if isinstance(value, Tensor):
            self.constants.append(value)
            return "tensor"
        if depth > _DEEPEST or isinstance(value, nn.Module):
            return type(value).__name__
        if isinstance(value, dict):
            return self._attributes(value, depth)
        if isinstance(value, list | tuple):
            return [self._plain(each, depth + 1) for each in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self._plain(each, depth + 1)) for each in value)
        if hasattr(value, "item") and getattr(value, "ndim", None) == 0:  # numpy's numbers
            return value.item()
        if id(value) in self._objects:  # every layer holds the configuration
            return self._objects[id(value)]
        self._objects[id(value)] = len(self._objects)
        self._own_code |= callable(value) and not _is_stock(value)
        if isinstance(value, partial):
            return self._plain([value.func, value.args, value.keywords], depth)
        name = getattr(value, "__qualname__", type(value).__name__)
        if not isinstance(value, type) and ("Config" in name or "Processor" in name):
            return name, self._attributes(getattr(value, "__dict__", {}), depth)
        return name


def _own_hooks(*tables: Mapping[int, Any]) -> list[int]:
    return [key for table in tables for key, hook in table.items() if not _is_stock(hook)]


def _is_stock(code: Any) -> bool:
    while isinstance(code, partial | MethodType):
        code = code.func if isinstance(code, partial) else code.__func__
    if isinstance(code, FunctionType):  # `wraps` copies `__module__` to a patch
        return _is_library(code.__globals__.get("__name__", ""))
    return _is_library((code if isinstance(code, type) else type(code)).__module__)


@cache
def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def switches(modules: Iterable[nn.Module]) -> str | None:
    """A hash of which adapters are on and how strongly, if there are any.

    Unlike `State.settings`, it does not depend on the libraries' versions or on how a model was
    loaded. An adapter is a layer of peft's, or one of the user's own with a number or a flag.
    """
    found = list(filter(None, map(_switches, modules)))
    return xxhash.xxh3_64_hexdigest(repr(found).encode()) if found else None


def _switches(module: Any) -> Sequence[object]:
    if isinstance(getattr(type(module), "disable_adapters", None), property):
        active, merged = module.active_adapters, getattr(module, "merged_adapters", ())
        scales = vars(module).get("scaling")
        # By place, since loaders name an adapter differently. Diffusers scales and scales back.
        each = (
            [(name in active, name in merged, f"{scale:.6g}") for name, scale in scales.items()]
            if isinstance(scales, dict)
            else [*active, *merged]
        )
        return [module.disable_adapters, each]
    if _is_stock(type(module)):
        return []
    held = vars(module).items()
    return sorted(
        (name, value)
        for name, value in held
        if type(value) in (float, bool) and name not in _NOT_SETTINGS
    )


def hash_of(tensors: Iterable[Tensor], description: str) -> str:
    """Of every bit, and the same on any device. `description` is whatever else counts."""
    digest = xxhash.xxh3_128(description.encode(errors="backslashreplace"))
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(_bytes(tensor.detach().cpu()).numpy().data)
    return digest.hexdigest()


def checksum(tensors: Sequence[Tensor], samples: int | None) -> int:
    """Quicker than `hash_of`, but only for this process. It reads so many values of each, or all.

    Torch counts a tensor's edits, but not those that are made through `.data`.
    """
    facts: list[object] = [(t.dtype, t.shape, t.is_meta) for t in tensors]
    read = list(filter(has_values, tensors)) if samples != 0 else []
    facts += [t._version for t in read if not t.is_inference()]
    digest = xxhash.xxh3_64(hash(tuple(facts)).to_bytes(8, sys.byteorder, signed=True))
    waiting: dict[torch.device, list[Tensor]] = {}
    for tensor in read:
        values = tensor.detach()
        if samples is not None:
            values = values.reshape(-1)[:: values.numel() // samples | 1]
        if values.is_cpu:
            digest.update(_bytes(values).numpy().data)
        else:
            waiting.setdefault(values.device, []).extend(map(_bytes, _margins(values)))
    for parts in waiting.values():  # one wait for each device
        digest.update(torch.cat(parts).cpu().numpy().data)
    return digest.intdigest()


def _margins(values: Tensor) -> Iterator[Tensor]:
    """The sums of the bits of each row and each column, so that little leaves an accelerator."""
    if values.ndim < 2:
        yield values
        return
    kind = {1: torch.uint8, 2: torch.int16}.get(values.element_size(), torch.int32)
    bits = values.flatten(1).contiguous().view(kind)
    yield from (bits.sum(axis, dtype=kind) for axis in (0, 1))


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def has_values(tensor: Tensor) -> bool:
    """One that is offloaded has none, and a quantiser's wrapper keeps them out of reach."""
    return not tensor.is_meta and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def require_loaded(name: str, weights: Iterable[Tensor]) -> None:
    if any(weight.is_meta for weight in weights):
        raise UnghostError(
            f"Some layers of {name} are offloaded, so their weights cannot be read: load it "
            "without device_map or sequential offloading, in half precision if it is too large."
        )
