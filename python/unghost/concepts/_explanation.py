"""An answer of the model, attributed to concepts."""

import io
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost._utils.text import printable
from unghost.concepts._storage import Stored
from unghost.concepts._words import find_span, phrase_spans, tokens_in

Ranking = list[tuple[str, float]]
_SHOWN_CONCEPTS, _SHOWN_CROPS = 3, 5


@dataclass(frozen=True, eq=False, repr=False)
class ConceptExplanation:
    """Scores are cosines between concept vectors and the residuals that predict the answer."""

    question: str
    opening: str
    """What the answer was made to begin with. It is not attributed."""
    tokens: list[str]
    """The rest of the answer."""
    _residuals: Tensor
    _stored: Stored
    _image: Image.Image | None = None

    @property
    def answer(self) -> str:
        return " ".join(filter(None, (self.opening, "".join(self.tokens).strip())))

    @cached_property
    def token_scores(self) -> Tensor:
        """[tokens, concepts], in the order of the dictionary's names."""
        return F.normalize(self._residuals, dim=1) @ self._stored.vectors.T

    @cached_property
    def ranking(self) -> Ranking:
        """(name, score), best first: for the image's subject, or else for the whole answer."""
        return self._rank(self._main_tokens())

    @cached_property
    def phrases(self) -> list[tuple[str, Ranking]]:
        """Each run of words between stop words and punctuation, with its own ranking."""
        text = "".join(self.tokens)
        return [
            (text[slice(*span)], self._rank(tokens_in(self.tokens, span)))
            for span in phrase_spans(text)
        ]

    def phrase(self, words: str) -> Ranking:
        """The ranking for the first place where these whole words stand in the answer."""
        if not isinstance(words, str) or not (span := find_span("".join(self.tokens), words)):
            raise UnghostError(f"{words!r} is not in the answer {''.join(self.tokens).strip()!r}.")
        return self._rank(tokens_in(self.tokens, span))

    def to_dict(self, top: int = 3) -> dict[str, Any]:
        """The best concepts for the answer, with their words and crops, and for each part of it."""
        top = checks.whole_number(top, "top")
        concepts = {concept["name"]: concept for concept in self._stored.content["concepts"]}

        def best(ranking: Ranking) -> list[dict[str, Any]]:
            return [{"name": name, "score": score} for name, score in ranking[:top]]

        def grounded(entry: dict[str, Any]) -> dict[str, Any]:
            concept = concepts[entry["name"]]
            crops = [{"image": c["image"], "box": list(c["box"])} for c in concept["crops"]]
            return entry | {"words": concept["words"][:10], "crops": crops}

        return {
            "format": "unghost-concept-explanation",
            "format_version": 1,
            "model": self._stored.content["model"],
            "question": self.question,
            "answer": self.answer,
            "ranking": [grounded(entry) for entry in best(self.ranking)],
            "phrases": [{"text": text, "ranking": best(own)} for text, own in self.phrases],
            "tokens": [
                {"text": token, "ranking": best(self._rank([i]))}
                for i, token in enumerate(self.tokens)
            ],
        }

    def _main_tokens(self) -> list[int]:
        if self.opening:
            return [0]  # it predicts the noun, whatever word the model then puts first
        spans = phrase_spans("".join(self.tokens))
        content = sorted({i for span in spans for i in tokens_in(self.tokens, span)})
        return content or list(range(len(self.tokens)))

    def _rank(self, tokens: list[int]) -> Ranking:
        scores = self._stored.vectors @ F.normalize(self._residuals[tokens].mean(0), dim=0)
        concepts = self._stored.content["concepts"]
        order = scores.argsort(descending=True, stable=True).tolist()
        return [(concepts[i]["name"], float(scores[i])) for i in order]

    def _repr_png_(self) -> bytes:
        from unghost.concepts._figures import explanation_figure

        concepts = {concept["name"]: concept for concept in self._stored.content["concepts"]}
        order, rows = list(concepts), []
        for name, score in self.ranking[:_SHOWN_CONCEPTS]:
            jpegs = [self._stored.thumbnails[c["thumbnail"]] for c in concepts[name]["crops"]]
            crops = [Image.open(io.BytesIO(j), formats=["JPEG"]) for j in jpegs[:_SHOWN_CROPS]]
            caption = (
                f"{printable(name, 30)} ({score:.2f}): {', '.join(concepts[name]['words'][:5])}"
            )
            rows.append((caption, crops))
        shown = self.token_scores.amax(0).topk(min(8, len(order))).indices.tolist()
        scores = {order[i]: self.token_scores[:, i].tolist() for i in shown}
        title = f"{printable(self.question, 110)}\n{printable(self.answer, 110)}"
        return explanation_figure(title, self._image, rows, self.tokens, scores)

    def __repr__(self) -> str:
        best = ", ".join(f"{name!r}: {score:.2f}" for name, score in self.ranking[:3])
        return f"ConceptExplanation({self.answer!r}, {{{best}}})"
