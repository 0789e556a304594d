"""Draws an answer with its phrases marked, beside the photo and their maps."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING, Any

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Rectangle
from PIL import Image

from unghost._utils.plotting import png
from unghost._utils.text import printable, reads_from_right
from unghost.attribution.captions import ABSENT, Line, caption, outline
from unghost.attribution.figure import COLOURS, INK, MUTED, RULE, overlaid
from unghost.chat import marking
from unghost.chat.marking import Piece
from unghost.data.images import shrunk

if TYPE_CHECKING:
    from unghost.chat.explanation import ChatExplanation, Phrase

MOST_MAPS, MOST_SCORES, MOST_LINES = 15, 48, 60
_RED, _PINK, _BLUE = "#b3261e", "#fde3e0", "#1a5fb4"
_LONGEST_LINE = 160  # characters: more than ever fit
# In inches.
_MARGIN, _TEXT, _LINE, _GAP, _CAPTION, _FOOTER = 0.2, 4.4, 0.235, 0.14, 0.48, 0.5
_TILE, _NARROWEST, _TALLEST, _ALL_TILES = 2.3, 1.9, 3.8, 10.6
_Line = list[Piece]


def draw_png(result: "ChatExplanation", dpi: int) -> bytes:
    return png(lambda: Sheet(result, dpi).figure, dpi)


def overlay(photo: Image.Image, phrase: "Phrase", label: bool) -> Image.Image:
    assert phrase.grid is not None
    picture, said = overlaid(photo, phrase.grid), marking.verdict(phrase)
    if label:
        if doubtful := phrase.doubtful:
            outline(picture, [(0, 0, *picture.size)], ABSENT)
        verdict = Line([f"{said} {marking.score(phrase)}", said], bold=doubtful, absent=doubtful)
        caption(picture, [Line([phrase.claim], bold=True), verdict], phrase.grid)
    return picture


class Sheet:
    """Laid out in inches from the top left corner. Its size is known only at the end."""

    def __init__(self, result: "ChatExplanation", dpi: int) -> None:
        self._result, self._ruler = result, RendererAgg(1, 1, dpi)
        self._ink = cache(self._measure)
        self.figure = Figure(dpi=dpi)
        self._axes: Axes = self.figure.add_axes((0, 0, 1, 1))
        self._axes.set_axis_off()
        self._has_maps = any(phrase.grid is not None for phrase in result.phrases)
        by_doubt = sorted(range(len(result.phrases)), key=lambda i: result.phrases[i].grounding)
        self._shown = sorted(by_doubt[: MOST_MAPS if self._has_maps else MOST_SCORES])
        right, bottom = self._tiles(_TEXT + 3 * _MARGIN)
        bottom = max(bottom, self._words())
        self._footer(right, bottom + 0.2)
        self._axes.set(xlim=(0, right + _MARGIN), ylim=(bottom + _FOOTER, 0))
        self.figure.set_size_inches(right + _MARGIN, bottom + _FOOTER)

    def _words(self) -> float:
        result = self._result
        self._text(_MARGIN, _MARGIN + 0.1, "Question", color=MUTED)
        top = self._paragraph([Piece(printable(result.question))], _MARGIN + 0.15, 5) + 0.15
        self._text(_MARGIN, top + 0.1, marking.heading(result), color=MUTED)
        top = self._paragraph(marking.pieces(result), top + 0.15, MOST_LINES) + 0.1
        notes = marking.notes(result)
        if len(self._shown) < len(result.phrases):
            notes.append(f"The {len(self._shown)} least grounded are on the right.")
        for note in notes:
            self._text(_MARGIN, top := top + 0.17, note, size=8.5, color=MUTED)
        return top

    def _paragraph(self, pieces: Iterable[Piece], top: float, most: int) -> float:
        letters = [(letter, piece) for piece in pieces for letter in piece.text]
        from_right = reads_from_right("".join(letter for letter, _ in letters))
        for number, line in enumerate(self._wrapped(letters)):
            top += _LINE if line else _LINE / 2
            if number == most:
                self._text(_MARGIN, top - 0.07, "… and more, which the HTML page has", color=MUTED)
                break
            x = 0.0
            for piece in line:
                width = self._width(piece)
                self._piece(piece, _MARGIN + (_TEXT - x - width if from_right else x), top - 0.07)
                x += width
        return top

    def _wrapped(self, letters: list[tuple[str, Piece]]) -> Iterator[_Line]:
        """By measured width: at a space, or anywhere in a word or a script that has none."""

        def line(length: int) -> _Line:
            runs = groupby(letters[start : start + length], key=lambda each: each[1])
            return [replace(piece, text="".join(c for c, _ in run)) for piece, run in runs]

        def width(length: int) -> float:
            return sum(map(self._width, line(length)))

        text, start = "".join(letter for letter, _ in letters), 0
        while start < len(text):
            rest = text[start : start + _LONGEST_LINE].partition("\n")[0]
            length = bisect_right(range(1, len(rest) + 1), _TEXT, key=width)
            if length < len(rest) and (space := rest.rfind(" ", 0, length + 1)) > 0:
                length = space
            yield line(length)
            start += length + text.startswith((" ", "\n"), start + length)

    def _piece(self, piece: Piece, x: float, baseline: float) -> None:
        colour = _RED if piece.doubtful else _BLUE if piece.is_tag else INK
        if piece.is_tag:
            self._text(x + 0.02, baseline - 0.05, piece.text, font=_font(piece), color=colour)
            return
        self._text(x, baseline, piece.text, font=_font(piece), color=colour)
        if piece.doubtful:
            box = {
                "facecolor": _PINK,
                "edgecolor": _RED,
                "linewidth": 0.7,
                "linestyle": (0, (3, 2)),
            }
            self._box(x - 0.015, baseline - 0.145, self._width(piece) + 0.03, 0.195, **box)
        elif piece.phrase is not None:
            self._box(x, baseline + 0.035, self._width(piece), 0.012, color=_BLUE)

    def _width(self, piece: Piece) -> float:
        # Between bars, since spaces at either end have no ink.
        font = _font(piece)
        return self._ink(f"|{piece.text}|", font) - self._ink("||", font) + 0.03 * piece.is_tag

    def _measure(self, text: str, font: FontProperties) -> float:
        width = self._ruler.get_text_width_height_descent(text, font, False)[0]
        return float(width / self._ruler.dpi)

    def _tiles(self, left: float) -> tuple[float, float]:
        """The photo, then each phrase. Returns their right and lower edges."""
        image, phrases = self._result.image, self._result.phrases
        aspect, count = image.height / image.width, 1 + len(self._shown) * self._has_maps
        # The same area whatever the shape, and more of it if there are few.
        area = 0.75 * _TILE**2 * (2.2 if count == 1 else 1.4 if count <= 4 else 1)
        width = min(math.sqrt(area / aspect), _TALLEST / aspect, _ALL_TILES)
        height, slot = width * aspect, max(width, _NARROWEST)
        photo = shrunk(image, round(max(width, height) * self._ruler.dpi))
        fitting = int((_ALL_TILES + _GAP) / (slot + _GAP))
        columns = min(fitting, math.ceil(math.sqrt(1.4 * count * (height + _CAPTION) / slot)))
        columns = math.ceil(count / math.ceil(count / columns))  # no emptier than its rows need
        for place, index in enumerate([None, *self._shown][:count]):
            row, column = divmod(place, columns)
            x, y = left + column * (slot + _GAP), _MARGIN + row * (height + _CAPTION + _GAP)
            grid = None if index is None else phrases[index].grid
            picture = photo if grid is None else overlaid(photo, grid)
            self._axes.imshow(picture, extent=(x, x + width, y + height, y), aspect="auto")
            if index is not None:
                self._caption(index, x, y + height, slot)
        right, bottom = left + columns * (slot + _GAP) - _GAP, y + height + _CAPTION * (count > 1)
        for place, index in enumerate([] if self._has_maps else self._shown):
            row, column = divmod(place, 3 if len(self._shown) > 8 else 2)
            x, top = left + column * (_TILE + _GAP), y + height + 0.1 + row * (_CAPTION + 0.04)
            self._caption(index, x, top, _TILE)
            right, bottom = max(right, x + _TILE), top + _CAPTION
        return right, bottom

    def _caption(self, index: int, x: float, top: float, width: float) -> None:
        """The claim, and not the bare words, since that is what was judged."""
        phrase = self._result.phrases[index]
        whole = Piece(f"{marking.tag(index, phrase)} · {phrase.claim}", doubtful=phrase.doubtful)
        cut = (replace(whole, text=printable(whole.text, n)) for n in range(64, 1, -2))
        title = next(piece for piece in cut if self._width(piece) <= width)
        colour = _RED if phrase.doubtful else INK
        self._text(x, top + 0.19, title.text, font=_font(title), color=colour)
        said = f"{marking.verdict(phrase)} {marking.score(phrase)}"
        self._text(x, top + 0.37, said, size=8.5, color=_RED if phrase.doubtful else MUTED)
        self._box(x + 1, top + 0.3, 0.8, 0.06, color=RULE)
        self._box(x + 1, top + 0.3, 0.8 * phrase.grounding, 0.06, color=colour)

    def _footer(self, right: float, top: float) -> None:
        about = f"{printable(self._result.model)[-50:]} · {self._result.method}"
        self._text(_MARGIN, top + 0.1, about, size=8, color=MUTED)
        if self._has_maps:
            extent = (right - 1.6, right - 0.15, top + 0.11, top + 0.01)
            self._axes.imshow([range(256)], COLOURS, extent=extent, aspect="auto")
            self._text(right - 1.66, top + 0.1, "0", size=8, color=MUTED, ha="right")
            self._text(right, top + 0.1, "1", size=8, color=MUTED, ha="right")

    def _box(self, x: float, y: float, width: float, height: float, **style: Any) -> None:
        style.setdefault("linewidth", 0)
        self._axes.add_patch(Rectangle((x, y), width, height, **style))

    def _text(self, x: float, baseline: float, text: str, **style: Any) -> None:
        self._axes.text(x, baseline, text, **style)


def _font(piece: Piece) -> FontProperties:
    weight = "bold" if piece.doubtful else "normal"
    return FontProperties(size=7 if piece.is_tag else 10, weight=weight)
