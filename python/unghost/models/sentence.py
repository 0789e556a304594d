"""Finds the transformers model inside one of sentence-transformers, which need not be installed."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from unghost._utils.errors import UnghostError
from unghost.data.text import parse_json, read_text
from unghost.models import hub

MODULES_FILE = "modules.json"
_PROCESSOR_FILES = (
    *("preprocessor_config.json", "processor_config.json", "special_tokens_map.json"),
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt", "spiece.model"),
)


def folder(name: str, allow_pickle: bool) -> str:
    """Where the first module is."""
    path = hub.find(name, MODULES_FILE)
    modules = path and parse_json(read_text(path), str(path))
    if not (isinstance(modules, list) and modules and all(isinstance(m, dict) for m in modules)):
        raise UnghostError(f"The {MODULES_FILE} of {name} lists no modules: save the model again.")
    _require_nothing_more(name, (str(m.get("type")).rpartition(".")[2] for m in modules[1:]))
    part = str(modules[0].get("path") or "")
    if part != PurePosixPath(part).name or part == ".." or "\\" in part:
        raise UnghostError(f"The {MODULES_FILE} of {name} points outside it: save the model again.")
    if not part:
        return name
    also = [f"{part}/{file}" for file in _PROCESSOR_FILES]
    root = hub.download_weights(name, hub.TRANSFORMERS_WEIGHTS, allow_pickle, part, also)
    return str(Path(root, part))


def is_model(model: Any) -> bool:
    return any(kind.__name__ == "SentenceTransformer" for kind in type(model).__mro__)


def unwrap(model: Any) -> tuple[Any, Any]:
    """Its transformers model and processor."""
    first, *rest = model.children()
    _require_nothing_more("This SentenceTransformer", (type(each).__name__ for each in rest))
    return getattr(first, "model", first), getattr(first, "processor", None)


def _require_nothing_more(name: str, kinds: Iterable[str]) -> None:
    if more := [kind for kind in kinds if kind != "Normalize"]:
        raise UnghostError(
            f"{name} passes its embeddings through {' and '.join(more)}, which is not supported: "
            "choose a model whose only module is an image-text model, such as clip-ViT-B-32."
        )
