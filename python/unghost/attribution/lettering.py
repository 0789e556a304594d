"""Users' text on a picture, in whichever of this machine's fonts have its letters."""

import unicodedata
import warnings
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import groupby

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font
from PIL import ImageDraw, ImageFont

from unghost._utils.errors import UnghostWarning
from unghost._utils.text import printable_lines, reads_from_right

Colour = str | tuple[int, ...]
_LONGEST = 200  # characters: more than ever fit


class Lettering:
    """One line of text at a size in pixels."""

    def __init__(self, text: str, size: int, bold: bool = False) -> None:
        self.text = " ".join(printable_lines(unicodedata.normalize("NFC", text)).split())
        self.size, self._bold = size, bold
        self._runs = [(run, _font(file, size)) for run, file in _runs(self.text[:_LONGEST], bold)]
        self.width = sum(font.getlength(run) for run, font in self._runs)

    def within(self, width: float) -> "Lettering":
        """Cut with an ellipsis if it is wider."""
        fitted, length = self, min(len(self.text), _LONGEST)
        while fitted.width > width and length > 0:
            length = min(length - 1, int(length * width / fitted.width))
            fitted = Lettering(self.text[:length].rstrip() + "…", self.size, self._bold)
        return fitted

    def draw(self, draw: ImageDraw.ImageDraw, left: float, middle: float, ink: Colour) -> None:
        if missing := "".join(dict.fromkeys(c for c in self.text if not _file_with(c, self._bold))):
            warnings.warn(
                f"No font on this machine has {missing[:12]!r}, so a label shows boxes there: "
                "install one that does, such as Noto.",
                UnghostWarning,
                stacklevel=2,
            )
        for run, font in self._runs:
            draw.text((left, middle + 0.36 * self.size), run, ink, font, anchor="ls")
            left += font.getlength(run)


def _runs(text: str, bold: bool) -> list[tuple[str, str]]:
    """From left to right, each with its font's file. One font, if any has it all, shapes best."""
    if whole := _file_with(text, bold):
        return [(text, whole)]
    files = [_usual(bold)]
    for letter in text:
        joins = unicodedata.category(letter)[0] in "MZC" and _has(files[-1], letter)
        files.append(files[-1] if joins else _file_with(letter, bold) or files[0])
    groups = groupby(zip(text, files[1:], strict=True), lambda each: each[1])
    runs = [("".join(letter for letter, _ in group), file) for file, group in groups]
    return runs[::-1] if reads_from_right(text) else runs


@lru_cache(4096)
def _file_with(text: str, bold: bool) -> str | None:
    return next((file for file in _files(bold) if _has(file, text)), None)


def _files(bold: bool) -> Iterator[str]:
    yield _usual(bold)
    yield _usual(False)
    yield from _installed()


@cache
def _usual(bold: bool) -> str:
    """It comes with matplotlib."""
    wanted = font_manager.FontProperties(family=["DejaVu Sans"], weight=700 if bold else 400)
    return str(font_manager.findfont(wanted))


@cache
def _installed() -> list[str]:
    """Plain faces first. matplotlib's own list would lack a font that was installed after it."""
    files = font_manager.findSystemFonts()
    return sorted(files, key=lambda f: ("Sans" not in f, "Regular" not in f, len(f), f))


def _has(file: str, text: str) -> bool:
    face = _face(file)
    return face is not None and all(face.get_char_index(ord(letter)) for letter in text)


@lru_cache(64)
def _face(file: str) -> FT2Font | None:
    """None for a file that is damaged, has only bitmaps, or has a placeholder for every letter."""
    try:
        face = FT2Font(file)
    except (OSError, RuntimeError):
        return None
    return face if face.scalable and not face.get_char_index(0xFFFF) else None


@lru_cache(64)
def _font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)
