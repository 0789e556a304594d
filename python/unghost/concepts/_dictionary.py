"""A model's concept vectors, and what can be done with them."""

import os
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost._utils.storage import Storage
from unghost.concepts import _storage
from unghost.concepts._explanation import ConceptExplanation
from unghost.concepts._model import Loader, ModelLike
from unghost.concepts._prompts import SUBJECT, SUBJECT_OPENING
from unghost.concepts._storage import Stored
from unghost.data.images import ImageLike, load_image
from unghost.dictionary.mapping import Dictionary, assemble
from unghost.models.lvlm import LVLM, Question

ATLAS_FILE = "atlas.html"
FILES = (_storage.JSON_FILE, _storage.TENSOR_FILE, ATLAS_FILE)


class ConceptDictionary:
    """Concept vectors in one model's final residual space. Make one with `discover` or `load`."""

    def __init__(self, stored: Stored, loader: Loader, model: ModelLike | None = None) -> None:
        self._stored, self._loader = stored, loader
        self._source = stored.content["model"] if model is None else model
        self._lvlm: LVLM | None = None

    @property
    def names(self) -> list[str]:
        return [concept["name"] for concept in self._stored.content["concepts"]]

    @property
    def vectors(self) -> Tensor:
        """[concepts, width], of unit length."""
        return self._stored.vectors.clone()

    @property
    def words(self) -> list[list[str]]:
        """For each concept, the words that its vector predicts, best first."""
        return [list(concept["words"]) for concept in self._stored.content["concepts"]]

    @property
    def missing(self) -> dict[str, str]:
        """The concepts that got no vector, and why."""
        return dict(self._stored.content["missing"])

    def to_dict(self) -> dict[str, Any]:
        """The model, the settings, what was skipped, and each concept's words and crops."""
        return deepcopy(self._stored.content)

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
        model = self._model()
        opening = SUBJECT_OPENING if text is None and answer is None else ""
        sight = None if picture is None else model.look([picture])[0]
        question = Question(sight, text or SUBJECT, opening)
        dialogue = model.read([question])
        (reply,) = (
            dialogue.force([("", answer.strip())]) if answer else dialogue.generate(max_tokens)
        )
        if not reply.tokens:
            raise UnghostError(f"{model.name} gave an empty answer: ask in other words.")
        return ConceptExplanation(
            question.text, opening, reply.pieces, reply.residuals, self._stored, picture
        )

    def distractors(self) -> Dictionary:
        """For `unghost.OSP`: each concept's distractors are those seen in the same images."""
        concepts = self._stored.content["concepts"]
        labels = {concept["name"]: concept["label"] for concept in concepts}
        entries: dict[str, list[str]] = {}
        for concept in concepts:
            others = (labels.get(each["name"], each["name"]) for each in concept["companions"])
            own = entries.setdefault(concept["label"], [])
            own += [other for other in others if other != concept["label"]]
        if not any(entries.values()):
            raise UnghostError("No two concepts share an image: discover on more images.")
        facts = {name: self._stored.content[name] for name in ("model", "images")}
        return assemble("concepts", facts, {name: own for name, own in entries.items() if own})

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write concepts.json, concepts.safetensors, and atlas.html to browse them.

        `folder` may be any URL that fsspec or pyarrow can write.
        """
        from unghost.concepts._atlas import atlas_html

        place = Storage(folder)
        if not overwrite and (taken := next(filter(place.exists, FILES), None)):
            raise UnghostError(f"{place} already has {taken}: choose another, or overwrite=True.")
        content = self._stored.content
        settings = {
            n: v for n, v in content["settings"].items() if isinstance(v, str | int | float)
        }
        page = atlas_html(content | {"settings": settings}, self._stored.thumbnails)
        place.write(ATLAS_FILE, page.encode(errors="backslashreplace"))
        _storage.write(self._stored, place)

    def _model(self) -> LVLM:
        if self._lvlm is None:
            self._lvlm = self._own(self._loader(self._source))
        return self._lvlm

    def _own(self, model: LVLM) -> LVLM:
        name = self._stored.content["model"]
        if model.fingerprint != self._stored.content["model_fingerprint"]:
            raise UnghostError(
                f"These concepts were found in {name}, and {model.name} has other weights: "
                "use the original, or discover concepts in this one."
            )
        return model

    def __len__(self) -> int:
        return len(self._stored.vectors)

    def __repr__(self) -> str:
        return f"<ConceptDictionary: {len(self)} concepts of {self._stored.content['model']}>"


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
    opened = ConceptDictionary(_storage.read(folder), Loader(device, dtype, allow_pickle), model)
    if model is not None:
        opened._model()
    return opened
