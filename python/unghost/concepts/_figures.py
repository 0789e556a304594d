"""The figures of an attribution and of an evaluation."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from PIL import Image, ImageOps

from unghost._utils.plotting import png
from unghost._utils.text import printable

_CROPS, _MOST_TOKENS, _MOST_DICTIONARIES = 5, 48, 8


def explanation_figure(
    title: str,
    image: Image.Image | None,
    concepts: Sequence[tuple[str, Sequence[Image.Image]]],
    tokens: Sequence[str],
    scores: Mapping[str, Sequence[float]],
) -> bytes:
    """The input beside its best concepts' crops and words, over each token's scores."""

    def draw() -> Figure:
        heights = (1.35 * max(len(concepts), 2), 1.1 + 0.2 * len(scores))
        figure = Figure(figsize=(9, sum(heights) + 0.5), layout="constrained")
        figure.suptitle(title, x=0.01, ha="left", size=10)
        top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=heights)[:, 0]
        if image is not None:
            left, top = top.subfigures(1, 2, squeeze=False, width_ratios=(2, 3))[0]
            axes = left.subplots()
            axes.imshow(ImageOps.contain(image, (600, 600)) if max(image.size) > 600 else image)
            axes.set_axis_off()
        rows = top.subfigures(len(concepts), 1, squeeze=False)[:, 0]
        for row, (caption, crops) in zip(rows, concepts, strict=True):
            row.suptitle(printable(caption, 80), x=0.01, ha="left", size=9)
            for i, axes in enumerate(row.subplots(1, _CROPS)):
                axes.set_axis_off()
                if i < len(crops):
                    axes.imshow(crops[i])
        axes, shown = bottom.subplots(), [printable(t, 14) for t in tokens[:_MOST_TOKENS]]
        table = [list(row[: len(shown)]) for row in scores.values()]
        figure.colorbar(axes.imshow(table, cmap="inferno", aspect="auto"), label="cosine")
        axes.set_xticks(range(len(shown)), shown, rotation=45, ha="right")
        axes.set_yticks(range(len(scores)), [printable(name, 24) for name in scores])
        return figure

    return png(draw)


def curves_figure(fractions: Sequence[float], results: Sequence[dict[str, Any]]) -> bytes:
    """C-Deletion above C-Insertion, a column per dictionary."""
    shown = results[:_MOST_DICTIONARIES]

    def draw() -> Figure:
        figure = Figure(figsize=(1.2 + 2.3 * len(shown), 4.6), layout="constrained")
        panels = figure.subplots(2, len(shown), sharex=True, sharey=True, squeeze=False)
        for row, curve in zip(panels, ("deletion", "insertion"), strict=True):
            for axes, result in zip(row, shown, strict=True):
                for rank, values in enumerate(result[curve], 1):
                    axes.plot(fractions, values, label=f"top {rank}")
                axes.grid(alpha=0.3)
            row[0].set_ylabel(f"probability under {curve}")
        for axes, result in zip(panels[0], shown, strict=True):
            axes.set_title(printable(result["title"], 30))
        panels[0, 0].legend(frameon=False)
        figure.supxlabel("share of the concept's coordinates", size=9)
        if len(shown) < len(results):
            figure.suptitle(f"The first {len(shown)} of {len(results)} dictionaries")
        return figure

    return png(draw)
