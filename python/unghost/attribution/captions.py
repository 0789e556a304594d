"""What a picture shows, said on the picture itself, which so keeps the photo's size."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from unghost.attribution.grids import resize
from unghost.attribution.lettering import Colour, Lettering

PLATE, ABSENT = (24, 24, 27), (179, 38, 30)
_LEAST_TYPE, _SMALLEST_TYPE = 11, 8  # pixels: as a rule, and where that does not fit
_LINE, _MARGIN, _SWATCH, _BAR = 1.35, 0.4, 1.15, 4.0  # in type sizes
_MOST_HEIGHT = 0.2  # of the picture, beyond which lines that are not needed go

Bounds = tuple[float, float, float, float]


class Line(NamedTuple):
    wordings: Sequence[str]
    """The first that fits is written, or else the start of the last."""
    bold: bool = False
    absent: bool = False
    key: np.ndarray | None = None
    """uint8 [colours, 3], before the text: one for a swatch, or a scale from left to right."""
    needed: bool = True


def type_size(picture: Image.Image) -> int:
    """A share of the picture, so that it reads the same at any size that a screen shows."""
    return max(_LEAST_TYPE, round(math.sqrt(picture.width * picture.height) / 34))


def caption(
    picture: Image.Image, lines: Sequence[Line], interest: Tensor, taken: Sequence[Bounds] = ()
) -> None:
    """In the corner where it hides least of what is `taken`, then of `interest`, a grid in 0..1.

    A picture that is too small for any type gets none.
    """
    size = type_size(picture)
    if len(lines) * _LINE * size > _MOST_HEIGHT * picture.height or picture.width < 16 * size:
        lines = [line for line in lines if line.needed]
    if not lines:
        return
    size = min(size, int(0.5 * picture.height / (len(lines) * _LINE)), picture.width // 7)
    size = max(size, _SMALLEST_TYPE)
    step, margin = round(_LINE * size), round(_MARGIN * size)
    if len(lines) * step > picture.height or picture.width < 4 * size:
        return
    indents = [_indent(line) * size + margin for line in lines]
    texts = [
        _fitted(line, size, picture.width - indent - margin)
        for line, indent in zip(lines, indents, strict=True)
    ]
    width = math.ceil(max(i + t.width for i, t in zip(indents, texts, strict=True))) + margin
    plate = Image.new("RGB", (min(width, picture.width), len(lines) * step), PLATE)
    draw = ImageDraw.Draw(plate)
    for row, (line, indent, text) in enumerate(zip(lines, indents, texts, strict=True)):
        top = row * step
        if line.absent:
            draw.rectangle((0, top, plate.width, top + step - 1), ABSENT)
        if line.key is not None:
            key_size = round(indent - margin - 0.35 * size), round(0.8 * size)
            key = Image.fromarray(line.key[None]).resize(key_size)
            plate.paste(key, (margin, y := top + (step - key.height) // 2))
            edge = margin, y, margin + key.width - 1, y + key.height - 1
            draw.rectangle(edge, outline="white", width=max(1, size // 16))
        text.draw(draw, indent, top + step / 2, "white" if line.needed else "#c4c7cc")
    picture.paste(plate, _corner(picture, plate, interest, taken))


def outline(picture: Image.Image, boxes: Iterable[Sequence[int]], colour: Colour) -> None:
    """Just inside each box, whose right and bottom are outside it."""
    draw, width = ImageDraw.Draw(picture), max(1, round(min(picture.size) / 200))
    for left, top, right, bottom in boxes:
        draw.rectangle((left, top, right - 1, bottom - 1), outline=colour, width=width)


def verdict_line(presence: float, seen: bool, rival: str | None) -> Line:
    said = "seen" if seen else "not seen"
    score = f"presence {presence if seen else min(presence, 0.49):.2f}"  # 0.499 is no 0.50
    wordings = [f"{said} ({score})", said]
    if rival is not None:
        wordings[:0] = [f"{said}; the model prefers {rival} ({score})", f"{said}; prefers {rival}"]
    return Line(wordings, bold=not seen, absent=not seen)


def listing(heading: str, names: Sequence[str]) -> list[str]:
    """Wordings with fewer and fewer of the names, and the number of the rest."""
    wordings = [
        f"{heading}: {', '.join(names[:n])}" + f" and {len(names) - n:,} more" * (n < len(names))
        for n in range(min(len(names), 6), 0, -1)
    ]
    return [*wordings, f"{len(names):,} {heading}"]


def overlap(a: Bounds, b: Bounds) -> bool:
    return min(a[2], b[2]) - max(a[0], b[0]) > 1 and min(a[3], b[3]) - max(a[1], b[1]) > 1


def _indent(line: Line) -> float:
    return 0 if line.key is None else _SWATCH if len(line.key) == 1 else _BAR


def _fitted(line: Line, size: int, width: float) -> Lettering:
    for wording in line.wordings:
        if (text := Lettering(wording, size, line.bold)).width <= width:
            return text
    return text.within(width)


def _corner(
    picture: Image.Image, plate: Image.Image, interest: Tensor, taken: Sequence[Bounds]
) -> tuple[int, int]:
    cells = resize(interest.float(), (64, 64))
    rows, columns = (math.ceil(64 * plate.size[axis] / picture.size[axis]) for axis in (1, 0))
    tops = {0: slice(rows), picture.height - plate.height: slice(-rows, None)}
    lefts = {0: slice(columns), picture.width - plate.width: slice(-columns, None)}

    def hidden(corner: tuple[int, int]) -> tuple[int, float]:
        x, y = corner
        covered = sum(overlap((x, y, x + plate.width, y + plate.height), each) for each in taken)
        # Rounded, so that a faint difference does not move it from photo to photo.
        return covered, round(float(cells[tops[y], lefts[x]].mean()), 1)

    return min(((x, y) for y in tops for x in lefts), key=hidden)
