"""The result for one answer."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from unghost._utils.claims import Writers, write_numbered
from unghost._utils.errors import UnghostError
from unghost.attribution.array_files import write_npz
from unghost.attribution.grids import resize
from unghost.data.spans import find_words

FORMAT, FORMAT_VERSION = "unghost-chat", 1
GROUNDED = 0.5
_NO_MAP = "This method says whether, not where: for a map, use the default."


@dataclass(frozen=True, eq=False, repr=False)
class Phrase:
    """Words of an answer that claim something visible."""

    text: str
    start: int
    end: int
    """`text` is `answer[start:end]`."""
    claim: str
    """What was looked for: "red bus" for the "red" of "The bus is red"."""
    subject: str
    """The thing alone: "bus"."""
    grounding: float
    """0..1: whether the model sees it in the image."""
    grid: Tensor | None
    """[h, w] in 0..1, over the whole image. Its peak is `grounding`. Some baselines have none."""
    _size: tuple[int, int] = field(repr=False)

    @property
    def doubtful(self) -> bool:
        return self.grounding < GROUNDED

    @cached_property
    def map(self) -> Tensor:
        """[H, W], at the image's own size. Made on first use."""
        if self.grid is None:
            raise UnghostError(_NO_MAP)
        return resize(self.grid, self._size)

    def to_dict(self) -> dict[str, Any]:
        names = ("text", "start", "end", "claim", "subject", "grounding", "doubtful")
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        return f"Phrase({self.text!r}, grounding={self.grounding:.2f})"


@dataclass(frozen=True, eq=False, repr=False)
class ChatExplanation:
    """An answer and its phrases. Tensors are float32 and on the CPU, wherever the model ran."""

    image: Image.Image
    """The photo as it was read: upright and RGB."""
    question: str
    answer: str
    phrases: list[Phrase]
    """In the order of the answer."""
    given: bool
    """Whether the answer is the user's, and not the model's own."""
    cut_short: bool
    """Whether the model's own answer stopped at `max_tokens`."""
    model: str
    method: str
    split: bool

    def phrase(self, words: str) -> Phrase:
        """The phrase that is these words, or holds them or their plural, or else claims them."""
        if not isinstance(words, str):
            raise UnghostError(f"A phrase is text, such as 'dog', not {type(words).__name__}.")
        spans = [(phrase, find_words(phrase.text, words)) for phrase in self.phrases]
        holding = [(phrase, span) for phrase, span in spans if span]
        if holding:
            # "dog" means the "brown dog" before the "hot dog" or the "dog bed".
            return max(holding, key=lambda found: _fit(found[0], found[1], words))[0]
        if claimed := [phrase for phrase in self.phrases if phrase.claim == words]:
            return claimed[0]
        if find_words(self.answer, words):
            raise UnghostError(
                f"{words!r} was not judged, since it claims nothing visible here: to judge it "
                f"anyway, pass phrases=[{words!r}]."
            )
        judged = ", ".join(repr(phrase.text) for phrase in self.phrases[:12]) or "none"
        raise UnghostError(f"The answer does not say {words!r}. Its phrases are: {judged}.")

    def overlay(self, phrase: str | Phrase, *, label: bool = True) -> Image.Image:
        """The photo at its own size, in grey, under the map of a phrase or of its words.

        With `label`, the claim and its verdict are written in a corner.
        """
        from unghost.chat.figure import overlay  # matplotlib is slow to import

        found = phrase if isinstance(phrase, Phrase) else self.phrase(phrase)
        if found not in self.phrases:
            raise UnghostError(f"{found!r} is of another answer: give one of this one's phrases.")
        if found.grid is None:
            raise UnghostError(_NO_MAP)
        return overlay(self.image, found, label)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the maps, as JSON."""
        names = ("model", "method", "split", "question", "answer", "given", "cut_short")
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            **{name: getattr(self, name) for name in names},
            "width": self.image.width,
            "height": self.image.height,
            "phrases": [phrase.to_dict() for phrase in self.phrases],
        }

    def save(
        self, folder: str | os.PathLike[str], *, name: str | os.PathLike[str] = "chat"
    ) -> dict[str, Any]:
        """Write a figure, an HTML page, any maps' grids, and JSON, which is returned.

        `name` is the image's, and gives the files their stem. One that is taken gets -2, -3, ...
        """
        from unghost.chat.figure import draw_png
        from unghost.chat.page import draw_html

        figure, page = draw_png(self, dpi=150), draw_html(self, whole_page=True).encode()
        files: Writers = {
            "figure": (".png", lambda stream: stream.write(figure)),
            "page": (".html", lambda stream: stream.write(page)),
        }
        if grids := [phrase.grid for phrase in self.phrases if phrase.grid is not None]:
            arrays = {"grids": torch.stack(grids).numpy()}
            files = {**files, "arrays": (".npz", lambda stream: write_npz(stream, arrays))}
        summary = self.to_dict() | {"image": os.fspath(name)}
        return write_numbered(folder, Path(name).stem, files, summary)

    def _repr_html_(self) -> str:
        from unghost.chat.page import draw_html

        return draw_html(self)

    def _repr_png_(self) -> bytes:
        from unghost.chat.figure import draw_png

        return draw_png(self, dpi=100)

    def __repr__(self) -> str:
        return f"ChatExplanation({self.answer!r}, {self.phrases})"


def _fit(phrase: Phrase, span: tuple[int, int], words: str) -> tuple[bool, bool]:
    whole = span == (0, len(phrase.text))
    return whole, find_words(phrase.subject, words) == (0, len(phrase.subject))
