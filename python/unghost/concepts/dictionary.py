"""A model's concept vectors, and their files: JSON, safetensors and an HTML atlas."""

import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from unghost._utils import checks
from unghost._utils.claims import Replace, claim_folder
from unghost._utils.errors import UnghostError, UnghostWarning
from unghost._utils.storage import Storage, json_bytes
from unghost._utils.text import printable
from unghost.concepts.attribution import Attributor
from unghost.concepts.contrast import grey, without
from unghost.concepts.explanation import ConceptExplanation
from unghost.concepts.prompts import SUBJECT, SUBJECT_OPENING, subjects
from unghost.data.images import ImageLike, load_image
from unghost.data.sources import ImagesLike, open_images
from unghost.dictionary import Dictionary, assemble
from unghost.models.identity import Identity
from unghost.models.lvlm import LVLM, ImagePrefix, Loader, ModelLike, Question
from unghost.models.probing import Stamp

FORMAT, FORMAT_VERSION = "unghost-concepts", 1
JSON_FILE, TENSOR_FILE, ATLAS_FILE = FILES = "concepts.json", "concepts.safetensors", "atlas.html"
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


class ConceptDictionary:
    """Concept vectors in one model's final residual space. Make one with `discover` or `load`."""

    def __init__(self, stored: Stored, loader: Loader, model: ModelLike | None = None) -> None:
        self.stored, self.loader = stored, loader
        self._source = stored.content["model"] if model is None else model
        self._lvlm: LVLM | None = None
        self._stamp: Stamp | None = None
        self._attributor: Attributor | None = None
        self._grey: ImagePrefix | None = None
        content = stored.content
        self._identity = Identity.read(content["model_fingerprint"], content.get("model_behaviour"))

    @property
    def names(self) -> list[str]:
        return [concept["name"] for concept in self.stored.content["concepts"]]

    @property
    def vectors(self) -> Tensor:
        """[concepts, width], of unit length."""
        return self.stored.vectors.clone()

    @property
    def words(self) -> list[list[str]]:
        """For each concept, the words that its vector predicts, best first."""
        return [list(concept["words"]) for concept in self.stored.content["concepts"]]

    @property
    def missing(self) -> dict[str, str]:
        """The concepts that got no vector, and why."""
        return dict(self.stored.content["missing"])

    def to_dict(self) -> dict[str, Any]:
        """The model, the settings, what was skipped, and each concept's words and crops."""
        return deepcopy(self.stored.content)

    def explain(
        self,
        image: ImageLike | None = None,
        text: str | None = None,
        *,
        answer: str | None = None,
        max_tokens: int = 24,
    ) -> ConceptExplanation:
        """Attribute the model's answer to the concepts, per token and per phrase.

        Args:
            image: What the model is shown, if anything.
            text: What it is asked. By default, what the image shows.
            answer: Attribute this answer in place of the one that the model would give.
            max_tokens: Where the model's own answer is cut.
        """
        if image is None and text is None:
            raise UnghostError("There is nothing to explain: give an image, a text, or both.")
        for name, value in (("text", text), ("answer", answer)):
            if value is not None and (not isinstance(value, str) or not value.strip()):
                raise UnghostError(f"{name} is {value!r}: give some words, or leave it out.")
        max_tokens = checks.whole_number(max_tokens, "max_tokens")
        picture = None if image is None else load_image(image)
        model = self.model()
        opening = SUBJECT_OPENING if text is None and answer is None else ""
        prefix = None if picture is None else model.look([picture])[0]
        question = Question(prefix, text or SUBJECT, opening)
        dialogue = model.read([question])
        (reply,) = (
            dialogue.force([("", answer.strip())]) if answer else dialogue.generate(max_tokens)
        )
        if not reply.tokens:
            raise UnghostError(f"{model.name} gave an empty answer: ask in other words.")
        attributor = self._attributor = self._attributor or Attributor(model, self.stored.vectors)
        if prefix is None:
            scores, subject = attributor.of_text(reply), None
        else:
            self._grey = self._grey or model.look([grey()])[0]
            blind = model.read([replace(question, prefix=self._grey)])
            (on_grey,) = blind.force([("", answer.strip())]) if answer else blind.repeat([reply])
            subject = self.stored.vectors @ without(*subjects(model, [prefix, self._grey]))
            scores = attributor.of_image(reply, on_grey, subject)
        ranked = subject if opening else None
        return ConceptExplanation(
            question.text, opening, reply.pieces, scores, ranked, self.stored, picture
        )

    def explain_many(
        self,
        images: ImagesLike,
        text: str | None = None,
        *,
        answer: str | None = None,
        max_tokens: int = 24,
        image_root: str | os.PathLike[str] | None = None,
    ) -> Iterator[tuple[str, ConceptExplanation]]:
        """Each image's name and its `explain`, lazily, for any images that `discover` takes.

        An image that cannot be read is skipped with a warning.
        """
        listed, explained = open_images(images, image_root=image_root), 0
        for each in listed.skipped:
            warnings.warn(f"Skipped {each.item}: {each.reason}", UnghostWarning, stacklevel=2)
        for image in listed:
            try:
                picture = image.load()
            except UnghostError as error:
                warnings.warn(f"Skipped {image.name}: {error}", UnghostWarning, stacklevel=2)
                continue
            explained += 1
            yield image.name, self.explain(picture, text, answer=answer, max_tokens=max_tokens)
        if not explained:
            raise UnghostError("No image could be read: mend or replace those that were skipped.")

    def distractors(self) -> Dictionary:
        """For `unghost.OSP`: each concept's distractors are those seen in the same images."""
        concepts = self.stored.content["concepts"]
        labels = {concept["name"]: concept["label"] for concept in concepts}
        entries: dict[str, list[str]] = {}
        for concept in concepts:
            others = (labels.get(each["name"], each["name"]) for each in concept["companions"])
            own = entries.setdefault(concept["label"], [])
            own += [other for other in others if other != concept["label"]]
        if not any(entries.values()):
            raise UnghostError("No two concepts share an image: discover on more images.")
        facts = {name: self.stored.content[name] for name in ("model", "images")}
        return assemble("concepts", facts, {name: own for name, own in entries.items() if own})

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write concepts.json, concepts.safetensors, and atlas.html to browse them.

        `folder` may be any URL that fsspec or pyarrow can write.
        """
        storage = Storage(folder)
        if not overwrite and storage.exists(JSON_FILE):
            raise UnghostError(
                f"{storage} already has {JSON_FILE}: choose another, or overwrite=True."
            )
        content = self.stored.content
        settings = {
            n: v for n, v in content["settings"].items() if isinstance(v, str | int | float)
        }
        page = atlas_html(content | {"settings": settings}, self.stored.thumbnails)
        replaced: Replace = "anything" if overwrite else "nothing"
        with claim_folder(folder, FILES, replaced, record=False) as path:
            Storage(path).write(ATLAS_FILE, page.encode(errors="backslashreplace"))
            _write(self.stored, Storage(path))

    def model(self) -> LVLM:
        """Loaded on first use, and checked again whenever it has changed."""
        model = self._lvlm = self._lvlm or self.loader(self._source)
        if not (stamp := model.stamp()).matches(self._stamp):
            self.require_own(model)
            self._stamp, self._attributor, self._grey = stamp, None, None
        return model

    def require_own(self, model: LVLM) -> LVLM:
        name, now = self.stored.content["model"], model.identity()
        if difference := self._identity.difference(now):
            raise UnghostError(
                f"These concepts were found in {name}, and {model.name} has {difference}: "
                "use the original, or discover concepts in this one."
            )
        self._identity = self._identity.adopt(now, "these concepts")
        return model

    def __len__(self) -> int:
        return len(self.stored.vectors)

    def __repr__(self) -> str:
        return f"<ConceptDictionary: {len(self)} concepts of {self.stored.content['model']}>"


def load(
    folder: str | os.PathLike[str],
    *,
    model: ModelLike | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    allow_pickle: bool = False,
) -> ConceptDictionary:
    """Open a dictionary saved in a folder or at a URL. Its model loads on the first `explain`.

    Give `model` if it has moved or you have loaded it already. Any other model is refused.
    """
    opened = ConceptDictionary(read_stored(folder), Loader(device, dtype, allow_pickle), model)
    if model is not None:
        opened.model()
    return opened


def atlas_html(content: dict[str, Any], thumbnails: Sequence[bytes]) -> str:
    """One page that needs no other file. Each crop gives the index of a JPEG in `thumbnails`."""
    from unghost._utils.plotting import base64_text, finite, render

    return render(
        Path(__file__).with_name("atlas.html.j2"),
        model=printable(content["model"]),
        content=finite(content),
        thumbnails=" ".join(map(base64_text, thumbnails)),
    )


def _write(stored: Stored, storage: Storage) -> None:
    tensors = safetensors.numpy.save(
        {
            "vectors": stored.vectors.contiguous().numpy(),
            "thumbnails": np.frombuffer(b"".join(stored.thumbnails), np.uint8),
            "thumbnail_starts": np.cumsum([0, *map(len, stored.thumbnails)], dtype=np.int64),
            "image_digests": np.array([int(d, 16) for d in sorted(stored.digests)], np.uint64),
        }
    )
    header = {"format": FORMAT, "format_version": FORMAT_VERSION}
    content = header | {"checksum": xxh3_64_hexdigest(tensors)} | stored.content
    storage.write(TENSOR_FILE, tensors)
    storage.write(JSON_FILE, json_bytes(content))


def read_stored(folder: str | os.PathLike[str]) -> Stored:
    """Either file may stand for its folder."""
    storage = Storage(
        re.sub(r"(^|[/\\])concepts\.(json|safetensors)$", "", os.fspath(folder)) or "."
    )
    for name in (JSON_FILE, TENSOR_FILE):
        if not storage.exists(name):
            raise UnghostError(
                f"{str(storage)!r} has no {name}: give a folder that `unghost concepts discover` "
                "has finished."
            )
    content = storage.read_record(JSON_FILE, FORMAT, FORMAT_VERSION, "a concept dictionary")
    del content["format"], content["format_version"]
    try:
        return _parse(content, storage.read(TENSOR_FILE))
    except UnghostError as error:
        raise UnghostError(f"The concepts in {str(storage)!r} cannot be read: {error}") from error


def _parse(content: dict[str, Any], data: bytes) -> Stored:
    mismatch = UnghostError(f"{TENSOR_FILE} does not go with {JSON_FILE}; copy both again.")
    if content.pop("checksum", None) != xxh3_64_hexdigest(data):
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
