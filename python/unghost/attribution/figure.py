"""Draws explanations of one image: an overlay, or a row per prompt and a column for each."""

import textwrap
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image
from torch import Tensor

from unghost._utils.plotting import png
from unghost._utils.text import printable, read_as, with_text
from unghost.attribution.captions import ABSENT, Line, caption, outline, verdict_line
from unghost.attribution.explanation import Explanation, verdict
from unghost.attribution.grids import resize
from unghost.attribution.methods import METHODS
from unghost.attribution.regions import ranked
from unghost.data.images import shrunk

MOST_ROWS = 12
COLOURS = colormaps["inferno"]
INK, MUTED, RULE = "#1a1a1a", "#5f6368", "#dadce0"
_SCALE_TITLES = {"minmax": "min-max", "calibrated": "calibrated", "raw": "raw"}
# In inches.
_PANEL, _GAP, _LEFT, _RIGHT, _TOP, _BOTTOM = 2.2, 0.06, 2.0, 1.9, 0.5, 0.6
_LEAST_ROW_HEIGHT = 1.45
_BAND = 2**20  # pixels


def draw_png(columns: Sequence[Explanation], dpi: int = 150) -> bytes:
    """The explanations must share their image and prompts. All panels share one colour scale."""
    return png(lambda: _Sheet(columns).figure, dpi)


def overlay(photo: Image.Image, heat: np.ndarray) -> np.ndarray:
    """Heat in 0..1 over a dimmed grey photo, so that a dark map looks dark."""
    grey = np.asarray(photo.convert("L"), dtype=np.float32)[..., None] / 255
    opacity = 0.58 + 0.25 * heat[..., None]
    return np.clip(opacity * COLOURS(heat)[..., :3] + (1 - opacity) * grey, 0, 1)


def overlaid(photo: Image.Image, grid: Tensor) -> Image.Image:
    """`overlay` for a grid in 0..1. From a table and a band at a time, for large photos."""
    steps = resize(grid * 255, (photo.height, photo.width)).round_().clamp_(0, 255).byte().numpy()
    grey, picture = np.asarray(photo.convert("L")), Image.new("RGB", photo.size)
    for top in range(0, photo.height, rows := max(_BAND // photo.width, 1)):
        band = _blends()[steps[top : top + rows], grey[top : top + rows]]
        picture.paste(Image.fromarray(band), (0, top))
    return picture


@cache
def _blends() -> np.ndarray:
    """uint8 [heat, grey, 3]."""
    heat, grey = np.indices((256, 256), np.uint8)
    return (overlay(Image.fromarray(grey), heat / 255) * 255).round().astype(np.uint8)


def labelled_overlay(result: Explanation, index: int, label: bool, boxes: bool) -> Image.Image:
    grid, low, high = result.grids[index], 0.0, 1.0
    if result.settings.scale == "raw":
        low, high = min(0.0, float(grid.min())), max(0.0, float(grid.max()))
    heat = (grid - low) / (high - low or 1)
    picture = overlaid(result.image, heat)
    if boxes:
        outline(picture, [r.box for r in ranked(result.regions(index), picture.size)], "white")
    if not label:
        return picture
    prompt = result.prompts[index]
    lines = [Line([with_text(prompt, result.texts[index]), prompt], bold=True)]
    if result.scores is not None:
        seen = bool(result.seen[index])
        lines.append(verdict_line(float(result.presence[index]), seen, result.rivals[index]))
        if not seen:  # which shows even where no type fits
            outline(picture, [(0, 0, *picture.size)], ABSENT)
    ends = f"{low:.2g} to {high:.2g}"
    wordings = [f"{ends}, {', '.join(_titles(result))}", ends]
    lines.append(Line(wordings, key=_blends()[:, 128], needed=False))
    caption(picture, lines, heat)
    return picture


class _Sheet:
    def __init__(self, columns: Sequence[Explanation]) -> None:
        self._columns, self._main = columns, columns[-1]
        image = self._main.image
        aspect = min(max(image.height / image.width, 0.2), 1.6)
        self._photo = shrunk(image, 512)
        self._row_height = max(_PANEL * aspect, _LEAST_ROW_HEIGHT)
        self._rows = _shown_rows(self._main)
        osp = self._main.settings.osp
        # What the default vocabulary gives up are unrelated words, which tell a reader nothing.
        self._lists_removed = bool(self._main.projection and osp and osp.distractors)
        self._panels_width = (len(columns) + 1) * (_PANEL + _GAP)
        self._width = _LEFT + self._panels_width + (_RIGHT if self._lists_removed else _GAP)
        self._height = _TOP + len(self._rows) * (self._row_height + _GAP) + _BOTTOM
        self.figure = Figure(figsize=(self._width, self._height))
        self._norm = self._colour_range()
        self._header()
        for position, row in enumerate(self._rows):
            self._row(row, _TOP + position * (self._row_height + _GAP))
        self._footer()

    def _colour_range(self) -> Normalize:
        if self._main.settings.scale != "raw":
            return Normalize(0, 1)
        low = min(0.0, *(float(c.grids[self._rows].min()) for c in self._columns))
        high = max(float(c.grids[self._rows].max()) for c in self._columns)
        return Normalize(low, high if high > low else low + 1)

    def _header(self) -> None:
        titles = [("Photo", "")] + [_titles(column) for column in self._columns]
        for i, (title, subtitle) in enumerate(titles):
            x = _LEFT + i * (_PANEL + _GAP) + _PANEL / 2
            self._text(x, 0.17, title, ha="center", size=11, weight="bold")
            self._text(x, 0.36, subtitle, ha="center", color=MUTED)
        if self._lists_removed:
            x = _LEFT + self._panels_width + 0.1
            self._text(x, 0.17, "Removed", size=11, weight="bold")
            self._text(x, 0.36, "weight, distractor", color=MUTED)

    def _row(self, row: int, top: float) -> None:
        middle = top + self._row_height / 2
        self._label(row, middle - 0.1)
        panels = [np.asarray(self._photo)]
        for column in self._columns:
            heat = resize(column.grids[row : row + 1], self._photo.size[::-1])[0]
            panels.append(overlay(self._photo, np.asarray(self._norm(heat.numpy()))))
        for i, panel in enumerate(panels):
            axes = self._axes(_LEFT + i * (_PANEL + _GAP), top, _PANEL, self._row_height)
            axes.imshow(panel)
            axes.set_axis_off()
        if self._lists_removed:
            self._distractors(row, middle)

    def _label(self, row: int, middle: float) -> None:
        prompt = self._main.prompts[row]
        note = textwrap.wrap(read_as(prompt, self._main.texts[row], 36), 28)
        self._text(0.14, middle, "\n".join(note), va="bottom", size=8, color=MUTED)
        lines = textwrap.wrap(printable(prompt), 16, max_lines=2 if note else 3, placeholder="…")
        above = middle - 0.14 * len(note)
        self._text(0.14, above, "\n".join(lines), va="bottom", size=12, weight="bold")
        if self._main.scores is None:
            return
        presence, width = float(self._main.presence[row]), _LEFT - 0.34
        why = verdict(bool(self._main.seen[row]), self._main.rivals[row])
        said, _, preferred = why.partition("; ")
        self._text(0.14, middle + 0.15, said, weight="bold")
        score = f"presence {presence:.2f}"
        self._text(0.14 + width, middle + 0.15, score, ha="right", color=MUTED)
        lines = textwrap.wrap(preferred, 24, max_lines=2, placeholder="…")
        self._text(0.14, middle + 0.42, "\n".join(lines), va="top")
        bar = self._axes(0.14, middle + 0.28, width, 0.06)
        bar.add_patch(Rectangle((0, 0), 1, 1, color=RULE, linewidth=0))
        bar.add_patch(Rectangle((0, 0), presence, 1, color=INK, linewidth=0))
        bar.set_axis_off()

    def _distractors(self, row: int, middle: float) -> None:
        removed, step = self._main.removed[row], 0.165
        room = int(self._row_height / step) - 1
        lines = [(f"{c:+.2f}".replace("-", "\N{MINUS SIGN}"), w) for w, c in removed]
        if len(lines) > room:
            lines[room - 1 :] = [("", f"and {len(lines) - room + 1} more")]
        x = _LEFT + self._panels_width + 0.1
        for i, (weight, word) in enumerate(lines or [("", "nothing")]):
            y = middle + (i - (max(len(lines), 1) - 1) / 2) * step
            self._text(x, y, weight, size=8.5, color=MUTED)
            self._text(x + 0.45, y, printable(word, 19), size=8.5)

    def _footer(self) -> None:
        top = self._height - _BOTTOM + 0.1
        axes = self._axes(_LEFT + self._panels_width - _PANEL - _GAP, top, _PANEL, 0.1)
        bar = self.figure.colorbar(ScalarMappable(self._norm, COLOURS), axes, location="bottom")
        ticks = np.linspace(*axes.get_xlim(), 3).tolist()
        bar.set_ticks(ticks, labels=[f"{tick:.2g}" for tick in ticks])
        axes.tick_params(labelsize=8, length=2, colors=MUTED)
        axes.spines["outline"].set_visible(False)
        note = printable(self._main.model)[-50:]
        if len(self._rows) < len(self._main.prompts):
            which = "first" if self._main.scores is None else "most present"
            note += f"\nThe {len(self._rows)} {which} of {len(self._main.prompts)} prompts"
        self._text(0.14, top + 0.12, note, size=8, color=MUTED)

    def _axes(self, left: float, top: float, width: float, height: float) -> Axes:
        bottom = self._height - top - height
        w, h = self._width, self._height
        return self.figure.add_axes((left / w, bottom / h, width / w, height / h))

    def _text(self, x: float, y: float, text: str, **style: Any) -> None:
        style = {"va": "center", "color": INK} | style
        self.figure.text(x / self._width, 1 - y / self._height, text, **style)


def _shown_rows(explanation: Explanation) -> list[int]:
    if len(explanation.prompts) <= MOST_ROWS or explanation.scores is None:
        return list(range(min(len(explanation.prompts), MOST_ROWS)))
    return explanation.presence.topk(MOST_ROWS).indices.tolist()


def _titles(column: Explanation) -> tuple[str, str]:
    settings = column.settings
    method = METHODS[settings.method].title
    return f"{method} + OSP" if settings.osp else f"Plain {method}", _SCALE_TITLES[settings.scale]
