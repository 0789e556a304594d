"""What tells one model from another: its weights, and the commit they came from."""

from collections.abc import Iterable
from pathlib import Path

import torch
import xxhash
from huggingface_hub import errors, try_to_load_from_cache
from torch import Tensor


def hash_of(weights: Iterable[Tensor], description: str) -> str:
    """`description` is whatever else decides the model's results."""
    digest = xxhash.xxh3_128(description.encode())
    for weight in weights:
        digest.update(f"{weight.dtype}{tuple(weight.shape)}".encode())
        digest.update(weight.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def hub_revision(name: str) -> str | None:
    """The commit that a hub name was last downloaded at. A folder has none."""
    if Path(name).is_dir():
        return None
    for file in ("config.json", "open_clip_config.json", "model_index.json"):
        try:
            if isinstance(path := try_to_load_from_cache(name.removeprefix("hf-hub:"), file), str):
                return Path(path).parent.name
        except errors.HFValidationError:
            break
    return None


def weights_version(name: str, folder: Path) -> str:
    """Changes with the weights, without reading them. The hub names a folder after its commit."""
    if not Path(name).is_dir():
        return f"{name}@{folder.name}"
    kinds = (".safetensors", ".bin", ".jinja")
    files = sorted(p for p in folder.iterdir() if p.suffix in kinds and p.is_file())
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return f"{folder.resolve()} {stamps}"
