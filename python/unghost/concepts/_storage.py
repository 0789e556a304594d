"""A concept dictionary on disk: JSON and safetensors, and no pickle."""

import json
import os
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost._utils.storage import Storage, is_url, write_json
from unghost.data.files import describe, open_file
from unghost.data.text import parse_json, read_text

FORMAT, FORMAT_VERSION = "unghost-concepts", 1
JSON_FILE, TENSOR_FILE = "concepts.json", "concepts.safetensors"
_NUMBER = (int, float)
_SHAPE = {
    "model": str,
    "model_fingerprint": str,
    "settings": {"pipeline": str, "decomposer": str, "prompt": str, "concepts": (list, type(None))},
    "images": int,
    "skipped": [{"item": str, "reason": str}],
    "missing": dict,
    "notes": [str],
    "metrics": dict.fromkeys(("sparsity", "stability", "overlap"), (*_NUMBER, type(None)))
    | {"without_words": list},
    "concepts": [
        {
            "name": str,
            "label": str,
            "words": [str],
            "positives": int,
            "negatives": int,
            "crops": [{"image": str, "box": [int], "activation": _NUMBER, "thumbnail": int}],
            "companions": [{"name": str, "images": int}],
            "nearest": [{"name": str, "cosine": _NUMBER}],
        }
    ],
}


@dataclass(frozen=True)
class Stored:
    content: dict[str, Any]
    vectors: Tensor
    thumbnails: list[bytes]  # JPEG
    digests: frozenset[str]  # of the images that it was found in


def write(stored: Stored, place: Storage) -> None:
    tensors = safetensors.numpy.save(
        {
            "vectors": stored.vectors.contiguous().numpy(),
            "thumbnails": np.frombuffer(b"".join(stored.thumbnails), np.uint8),
            "thumbnail_starts": np.cumsum([0, *map(len, stored.thumbnails)], dtype=np.int64),
            "image_digests": np.array([int(d, 16) for d in sorted(stored.digests)], np.uint64),
        }
    )
    header = {"format": FORMAT, "format_version": FORMAT_VERSION}
    place.write(TENSOR_FILE, tensors)
    with place.staged() as path:  # last, since it marks the folder as finished
        write_json(path / JSON_FILE, header | {"checksum": _checksum(tensors)} | stored.content)


def read(folder: str | os.PathLike[str]) -> Stored:
    if not is_url(folder):
        path = Path(folder).expanduser()
        path = path.parent if path.name in (JSON_FILE, TENSOR_FILE) else path
        return _read(path, os.fspath(path))
    place = Storage(os.fspath(folder).removesuffix(f"/{JSON_FILE}").removesuffix(f"/{TENSOR_FILE}"))
    with place.fetched((JSON_FILE, TENSOR_FILE)) as path:
        return _read(path, str(place))


def _read(path: Path, shown: str) -> Stored:
    for name in (JSON_FILE, TENSOR_FILE):
        if not (path / name).is_file():
            raise UnghostError(
                f"{describe(shown)} has no {name}: give a folder that `unghost concepts discover` "
                "has finished."
            )
    content = parse_json(read_text(path / JSON_FILE), describe(f"{shown}/{JSON_FILE}"))
    with open_file(path / TENSOR_FILE) as stream:
        data = stream.read()
    try:
        return _parse(content, data)
    except UnghostError as error:
        raise UnghostError(f"The concepts in {describe(shown)} cannot be read: {error}") from error


def _parse(content: Any, data: bytes) -> Stored:
    if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
        raise UnghostError(f'"format" is not "{FORMAT}"; check the folder.')
    if type(version := content.pop("format_version", None)) is not int or version != FORMAT_VERSION:
        raise UnghostError(f"format version {version!r} is unknown; upgrade unghost.")
    mismatch = UnghostError(f"{TENSOR_FILE} does not go with {JSON_FILE}; copy both again.")
    if content.pop("checksum", None) != _checksum(data):
        raise mismatch
    _check_shape(content, _SHAPE, JSON_FILE)
    try:
        json.dumps(content, allow_nan=False)  # Python reads NaN, which could not be saved again
    except ValueError as error:
        raise UnghostError(f"{JSON_FILE} holds NaN or Infinity; restore the file.") from error
    try:
        tensors = safetensors.numpy.load(data)
        vectors, jpegs = torch.tensor(tensors["vectors"]), tensors["thumbnails"].tobytes()
        thumbnails = [jpegs[start:end] for start, end in pairwise(tensors["thumbnail_starts"])]
        digests = frozenset(f"{value:016x}" for value in tensors["image_digests"].tolist())
    except (SafetensorError, KeyError) as error:
        raise mismatch from error
    used = {crop["thumbnail"] for concept in content["concepts"] for crop in concept["crops"]}
    if len(vectors) != len(content["concepts"]) or not used <= set(range(len(thumbnails))):
        raise mismatch
    return Stored(content, vectors, thumbnails, digests)


def _check_shape(value: Any, shape: Any, where: str) -> None:
    kind: Any = type(shape) if isinstance(shape, dict | list) else shape
    if not isinstance(value, kind):
        raise UnghostError(f"{where} is {repr(value)[:40]}; restore the file.")
    if isinstance(shape, dict):
        for name, inner in shape.items():
            if name not in value:
                raise UnghostError(f'{where} has no "{name}"; restore the file.')
            _check_shape(value[name], inner, f'"{name}"')
    elif isinstance(shape, list):
        for item in value:
            _check_shape(item, shape[0], f"an item of {where}")


def _checksum(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)
