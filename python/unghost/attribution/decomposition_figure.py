"""Draws a decomposition: for each prompt, its maps, its shares by head, and their totals."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from unghost._utils.plotting import png
from unghost._utils.text import printable, with_text
from unghost.attribution.comparison_figure import signed_overlay
from unghost.data.images import shrunk

if TYPE_CHECKING:
    from unghost.attribution.decomposition import Decomposition

_MOST_ROWS = 6
_RAISES, _LOWERS = "#d62728", "#1f5fd6"
_TITLES = {
    "object": "Object",
    "context": "Context",
    "filtered": "Object and context",
    "pseudo_register": "Pseudo-registers",
    "class_token": "Class token",
    "mlps": "MLPs",
    "constant": "Constant",
}


def draw_png(result: "Decomposition", dpi: int) -> bytes:
    photo, count = shrunk(result.image, 400), len(result.prompts)
    rows = sorted(result.presence.argsort(descending=True, stable=True)[:_MOST_ROWS].tolist())
    note = "Red raises the cosine and blue lowers it. Each panel has its own scale."
    if count > len(rows):
        note += f" These are the {len(rows)} most present of {count:,} prompts."

    def draw() -> Figure:
        size = 2.5 * len(result.grids) + 6.4, 2.9 * len(rows) + 0.3
        figure = Figure(figsize=size, layout="constrained")
        for row, i in zip(figure.subfigures(len(rows), squeeze=False)[:, 0], rows, strict=True):
            _draw_row(row, result, i, photo)
        figure.supxlabel(note, size=9)
        return figure

    return png(draw, dpi)


def _draw_row(row: SubFigure, result: "Decomposition", i: int, photo: Image.Image) -> None:
    name = printable(with_text(result.prompts[i], result.texts[i]), 100)
    name += " after OSP" if result.removed[i] else ""
    verdict = "seen" if result.seen[i] else "not seen"
    title = f"{name}: {verdict}, cosine {result.cosine[i]:.4f}"
    row.suptitle(title, x=0.005, ha="left", size=11, weight="bold")
    widths = [1] * len(result.grids) + [1.15, 0.75]
    *panels, by_head, by_kind = row.subplots(1, len(widths), width_ratios=widths)
    for axes, (kind, grids) in zip(panels, result.grids.items(), strict=True):
        limit = float(grids[i].abs().max())
        axes.imshow(signed_overlay(photo, grids[i] / (limit or 1)))
        axes.set_title(f"{_TITLES[kind]} (±{limit:.1e})", size=9)
        axes.set_axis_off()
    _draw_heads(by_head, result.heads[i].numpy())
    totals = {_TITLES[kind]: float(total[i]) for kind, total in result.totals.items()}
    colours = [_RAISES if total > 0 else _LOWERS for total in totals.values()]
    by_kind.barh(list(totals), list(totals.values()), color=colours)
    by_kind.axvline(0, color="black", linewidth=0.6)
    by_kind.invert_yaxis()
    by_kind.xaxis.set_major_locator(MaxNLocator(3))
    by_kind.set_title("Totals", size=9)


def _draw_heads(axes: Axes, heads: np.ndarray) -> None:
    (layers, count), limit = heads.shape, float(np.abs(heads).max()) or 1
    if layers == 1:
        axes.bar(range(count), heads[0], color=[_RAISES if x > 0 else _LOWERS for x in heads[0]])
        axes.axhline(0, color="black", linewidth=0.6)
    else:
        image = axes.imshow(heads, "bwr", vmin=-limit, vmax=limit, aspect="auto", origin="lower")
        axes.figure.colorbar(image, ax=axes, pad=0.02)
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_ylabel("Layer")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("Head")
    axes.set_title("By head" if layers == 1 else "By layer and head", size=9)
