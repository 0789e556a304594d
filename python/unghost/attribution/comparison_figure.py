"""Draws a comparison: the overlay, and a figure with its colour bar."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from unghost._utils.plotting import png
from unghost._utils.text import printable, read_as
from unghost.attribution.captions import ABSENT, Line, caption, outline
from unghost.attribution.grids import resize
from unghost.attribution.methods import METHODS
from unghost.data.images import shrunk

if TYPE_CHECKING:
    from unghost.attribution.comparison import Comparison

_STEPS = 127  # on each side of zero
_COLOURS = colormaps["bwr"].resampled(2 * _STEPS + 1)(np.arange(2 * _STEPS + 1))[:, :3]
_OPACITY = 0.62


def signed_overlay(photo: Image.Image, grid: Tensor) -> Image.Image:
    """From blue at -1 to red at 1."""
    heat = resize(grid, (photo.height, photo.width))
    steps = heat.mul_(_STEPS).round_().add_(_STEPS).byte().numpy()
    colours = Image.fromarray((_COLOURS * 255).round().astype(np.uint8)[steps])
    return Image.blend(photo.convert("L").convert("RGB"), colours, _OPACITY)


def overlay(result: "Comparison", photo: Image.Image, label: bool = False) -> Image.Image:
    picture = signed_overlay(photo, result.grid / (result.limit or 1))
    if label:
        if not result.seen.any():
            outline(picture, [(0, 0, *picture.size)], ABSENT)
        caption(picture, _key(result), result.grid.abs() / (result.limit or 1))
    return picture


def _key(result: "Comparison") -> list[Line]:
    lines, ends = [], (_COLOURS[[-1, 0], None] * 255).astype(np.uint8)
    for prompt, seen, key in zip((result.first, result.second), result.seen, ends, strict=True):
        # The verdict comes first where the prompt must be cut.
        wordings = [prompt] if seen else [f"{prompt}: not seen", f"not seen: {prompt}"]
        lines.append(Line(wordings, bold=True, absent=not seen, key=key))
    by = f"by {abs(result.margin):.4f} in {result.unit}"
    preferred = f"prefers {result.preferred or 'neither'}"
    return [*lines, Line([f"the model {preferred}, {by}", preferred], needed=False)]


def draw_png(result: "Comparison", dpi: int) -> bytes:
    photo, limit = shrunk(result.image, 700), result.limit or 1
    first, second = (
        f"{printable(prompt, 30)}\n{read_as(prompt, text, 30)}".rstrip()
        for prompt, text in zip((result.first, result.second), result.texts, strict=True)
    )
    preferred = "neither" if result.preferred is None else printable(result.preferred, 30)

    def draw() -> Figure:
        aspect = min(max(photo.height / photo.width, 0.2), 1.3)
        figure = Figure(figsize=(8, 3.9 * aspect + 1.3), layout="constrained")
        title = f"The model prefers {preferred}, by {abs(result.margin):.4f} in {result.unit}"
        figure.suptitle(title, size=11, weight="bold")
        panels = figure.subplots(1, 2)
        for axes, picture in zip(panels, (photo, overlay(result, photo)), strict=True):
            axes.imshow(picture)
            axes.set_axis_off()
        # As they come out over a mid-grey pixel.
        colours = ListedColormap(_OPACITY * _COLOURS + (1 - _OPACITY) / 2)
        scale = ScalarMappable(Normalize(-limit, limit), colours)
        bar = figure.colorbar(scale, ax=panels, location="bottom", shrink=0.62, aspect=35)
        low, high = (f"{x:+.2g}".replace("-", "\N{MINUS SIGN}") for x in (-limit, limit))
        bar.set_ticks([-limit, 0, limit], labels=[f"{low}\n{second}", "0", f"{high}\n{first}"])
        method = METHODS[result.method].title
        bar.set_label(f"{method}, raw. Unrelated words reach ±{result.reference:.2g} here")
        return figure

    return png(draw, dpi)
