"""An answer of the model, attributed to concepts."""

import io
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from PIL import Image
from torch import Tensor

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost._utils.text import printable
from unghost.concepts.attribution import PHRASE_CUT, SUBJECT_CUT
from unghost.concepts.words import phrase_spans
from unghost.data.images import shrunk
from unghost.data.spans import find_span, tokens_in

if TYPE_CHECKING:
    from matplotlib.figure import Figure, SubFigure

    from unghost.concepts.dictionary import Stored

Ranking = list[tuple[str, float]]
NO_FIT = "no concept fits"
_SHOWN_CONCEPTS, _SHOWN_CROPS = 3, 5
_TABLE_CONCEPTS, _TABLE_TOKENS = 8, 48


@dataclass(frozen=True, eq=False, repr=False)
class ConceptExplanation:
    """A token scores for a concept if the image activates it, and it predicts the token."""

    question: str
    opening: str
    """What the answer was made to begin with. It is not attributed."""
    tokens: list[str]
    """The rest of the answer."""
    token_scores: Tensor
    """[tokens, concepts], in the order of the dictionary's names."""
    _subject: Tensor | None  # activations for the noun after the opening, whatever word comes first
    _stored: "Stored"
    _image: Image.Image | None = None

    @property
    def answer(self) -> str:
        return " ".join(filter(None, (self.opening, "".join(self.tokens).strip())))

    @cached_property
    def ranking(self) -> Ranking:
        """(name, score), best first: for the image's subject, or else for the whole answer."""
        if self._subject is not None:
            return self._ranked(self._subject)
        spans = phrase_spans("".join(self.tokens))
        content = sorted({i for span in spans for i in tokens_in(self.tokens, span)})
        return self._rank(content or list(range(len(self.tokens))))

    @property
    def concept(self) -> str | None:
        """The first of `ranking`, or `None` if no concept fits."""
        return _winner(self.ranking, self._cut)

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

    def concept_of(self, words: str) -> str | None:
        """The first of `phrase(words)`, or `None` if no concept fits."""
        return _winner(self.phrase(words))

    def to_dict(self, top: int = 3) -> dict[str, Any]:
        """The best concepts for the answer, with their words and crops, and for each part of it."""
        top = checks.whole_number(top, "top")

        def best(ranking: Ranking) -> list[dict[str, Any]]:
            return [{"name": name, "score": score} for name, score in ranking[:top]]

        def part(text: str, ranking: Ranking) -> dict[str, Any]:
            return {"text": text, "concept": _winner(ranking), "ranking": best(ranking)}

        def grounded(entry: dict[str, Any]) -> dict[str, Any]:
            concept = self._concepts[entry["name"]]
            crops = [{"image": c["image"], "box": list(c["box"])} for c in concept["crops"]]
            return entry | {"words": concept["words"][:10], "crops": crops}

        return {
            "format": "unghost-concept-explanation",
            "format_version": 1,
            "model": self._stored.content["model"],
            "question": self.question,
            "answer": self.answer,
            "concept": self.concept,
            "ranking": [grounded(entry) for entry in best(self.ranking)],
            "phrases": [part(text, own) for text, own in self.phrases],
            "tokens": [part(token, self._rank([i])) for i, token in enumerate(self.tokens)],
        }

    def png(self) -> bytes:
        """The input beside its best concepts' crops and words, over each token's scores."""
        from unghost._utils.plotting import png

        return png(self._figure)

    _repr_png_ = png

    @cached_property
    def _concepts(self) -> dict[str, dict[str, Any]]:
        return {concept["name"]: concept for concept in self._stored.content["concepts"]}

    @property
    def _cut(self) -> float:
        return SUBJECT_CUT if self.opening else PHRASE_CUT

    def _rank(self, tokens: list[int]) -> Ranking:
        return self._ranked(self.token_scores[tokens].amax(0))

    def _ranked(self, scores: Tensor) -> Ranking:
        concepts = self._stored.content["concepts"]
        order = scores.argsort(descending=True, stable=True).tolist()
        return [(concepts[i]["name"], float(scores[i])) for i in order]

    def _figure(self) -> "Figure":
        from matplotlib.figure import Figure

        best = [each for each in self.ranking[:_SHOWN_CONCEPTS] if each[1] >= self._cut]
        names = list(self._concepts)
        tabled = self.token_scores.amax(0).topk(min(_TABLE_CONCEPTS, len(names))).indices.tolist()
        heights = (1.35 * max(len(best), 2), 1.1 + 0.2 * len(tabled))
        figure = Figure(figsize=(9, sum(heights) + 0.5), layout="constrained")
        title = f"{printable(self.question, 110)}\n{printable(self.answer, 110)}"
        figure.suptitle(title, x=0.01, ha="left", size=10)
        top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=heights)[:, 0]
        if (image := self._image) is not None:
            left, top = top.subfigures(1, 2, squeeze=False, width_ratios=(2, 3))[0]
            axes = left.subplots()
            axes.imshow(shrunk(image, 600))
            axes.set_axis_off()
        rows = top.subfigures(max(len(best), 2), 1, squeeze=False)[:, 0]
        for row, (name, score) in zip(rows, best, strict=False):
            self._draw_concept(row, name, score)
        if not best:
            top.text(0.5, 0.5, NO_FIT.capitalize(), ha="center", va="center")
        axes, tokens = bottom.subplots(), [printable(t, 14) for t in self.tokens[:_TABLE_TOKENS]]
        table = self.token_scores[:_TABLE_TOKENS, tabled].T.tolist()
        most = max(float(self.token_scores.max()), 3 * PHRASE_CUT)  # so that no fit stays dark
        drawn = axes.imshow(table, cmap="inferno", aspect="auto", vmin=0, vmax=most)
        figure.colorbar(drawn, label="score")
        axes.set_xticks(range(len(tokens)), tokens, rotation=45, ha="right")
        axes.set_yticks(range(len(tabled)), [printable(names[i], 24) for i in tabled])
        return figure

    def _draw_concept(self, row: "SubFigure", name: str, score: float) -> None:
        concept = self._concepts[name]
        caption = f"{printable(name, 30)} ({score:.2f}): {', '.join(concept['words'][:5])}"
        row.suptitle(printable(caption, 80), x=0.01, ha="left", size=9)
        for i, axes in enumerate(row.subplots(1, _SHOWN_CROPS)):
            axes.set_axis_off()
            if i < len(concept["crops"]):
                jpeg = self._stored.thumbnails[concept["crops"][i]["thumbnail"]]
                axes.imshow(Image.open(io.BytesIO(jpeg), formats=["JPEG"]))

    def __repr__(self) -> str:
        best = ", ".join(f"{name!r}: {score:.2f}" for name, score in self.ranking[:3])
        verdict = f"{{{best}}}" if self.concept else NO_FIT
        return f"ConceptExplanation({self.answer!r}, {verdict})"


def _winner(ranking: Ranking, cut: float = PHRASE_CUT) -> str | None:
    name, score = ranking[0]
    return name if score >= cut else None
