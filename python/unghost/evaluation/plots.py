"""The plots of evaluations and of `unghost leakage`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from scipy.cluster import hierarchy
from torch import Tensor

from unghost._utils.plotting import png
from unghost._utils.text import printable
from unghost.attribution.grids import resize
from unghost.evaluation.metrics import LOWER_IS_BETTER, THRESHOLDS, TITLES

_PLOTTED = ("auroc", "miou", "pointing", "hallucination")
Results = Sequence[dict[str, Any]]


def metric_plot(results: Results) -> bytes:
    """Each arm's value and 95% interval, a row per method and scale."""
    groups, colours = _groups(results), _colours(results)

    def draw() -> Figure:
        height = 1.2 + len(groups) * (0.2 + 0.09 * len(colours))
        figure = Figure(figsize=(11, height), layout="constrained")
        panels = figure.subplots(1, len(_PLOTTED), sharey=True)
        for axes, name in zip(panels, _PLOTTED, strict=True):
            for result in results:
                place = (list(colours).index(result["arm"]) + 0.5) / len(colours) - 0.5
                y = groups.index(_group(result)) + 0.7 * place
                value, colour = result["metrics"][name], colours[result["arm"]]
                axes.hlines(y, value["low"], value["high"], color=colour)
                axes.plot(value["value"], y, "o", color=colour, markersize=4, label=result["arm"])
            axes.set_title(
                TITLES[name] + ("\n(lower is better)" if name in LOWER_IS_BETTER else "")
            )
            axes.grid(axis="x", alpha=0.3)
        panels[0].set(yticks=range(len(groups)), yticklabels=groups, ylim=(len(groups) - 0.5, -0.5))
        return _with_legend(figure)

    return png(draw)


def threshold_plot(results: Results) -> bytes:
    """mIoU against the threshold, a panel per method and scale."""
    groups, colours = _groups(results), _colours(results)

    def draw() -> Figure:
        columns = min(len(groups), 4)
        rows = -(-len(groups) // columns)
        figure = Figure(figsize=(max(3 * columns, 6), 0.4 + 2.4 * rows), layout="constrained")
        for i, group in enumerate(groups, 1):
            axes = figure.add_subplot(rows, columns, i)
            for result in (each for each in results if _group(each) == group):
                arm = result["arm"]
                axes.plot(THRESHOLDS, result["miou_by_threshold"], color=colours[arm], label=arm)
            axes.set(title=group, xlabel="threshold", ylabel="mIoU on all images")
            axes.grid(alpha=0.3)
        return _with_legend(figure)

    return png(draw)


def _group(result: dict[str, Any]) -> str:
    return f"{result['method']}, {result['scale']}"


def _groups(results: Results) -> list[str]:
    return list(dict.fromkeys(map(_group, results)))


def _colours(results: Results) -> dict[str, str]:
    arms = dict.fromkeys(result["arm"] for result in results)
    return {arm: f"C{i - 1}" if i else "0.35" for i, arm in enumerate(arms)}


def _with_legend(figure: Figure) -> Figure:
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    labels = [str(label) for label in lines]
    figure.legend(lines.values(), labels, loc="outside lower center", ncols=8, frameon=False)
    return figure


_MOST_LABELS = 40
_MOST_PANELS = 20


def matrix_plot(labels: Sequence[str], plain: np.ndarray, after_osp: np.ndarray) -> bytes:
    """The labels most at risk, with look-alikes side by side."""
    others = np.where(np.eye(len(labels), dtype=bool), np.nan, 1)
    shown = np.argsort(-np.nanmax(plain * others, 1), kind="stable")[:_MOST_LABELS]
    distances = (1 - plain[np.ix_(shown, shown)])[np.triu_indices(len(shown), 1)].clip(0)
    shown = shown[hierarchy.leaves_list(hierarchy.linkage(distances, "average"))]
    names = [printable(labels[i], 24) for i in shown]

    def draw() -> Figure:
        side = 2.8 + 0.14 * len(shown)
        figure = Figure(figsize=(2 * side + 1, side), layout="constrained")
        titles = ("Cosine of the plain prompts", "After OSP (its own colour scale)")
        for axes, matrix, title in zip(
            figure.subplots(1, 2), (plain, after_osp), titles, strict=True
        ):
            picture = axes.imshow((matrix * others)[np.ix_(shown, shown)], cmap="inferno")
            axes.set_xticks(range(len(names)), names, rotation=90, size=8)
            axes.set_yticks(range(len(names)), names, size=8)
            axes.set(title=title, xlabel="in the image", ylabel="prompt")
            figure.colorbar(picture, shrink=0.6)
        if len(shown) < len(labels):
            figure.suptitle(f"The {len(shown)} of {len(labels)} labels with the closest neighbours")
        return figure

    return png(draw)


def scatter_plot(rows: Sequence[dict[str, Any]], correlations: Sequence[dict[str, Any]]) -> bytes:
    methods = list(dict.fromkeys(each["method"] for each in correlations))

    def draw() -> Figure:
        figure = Figure(figsize=(3.6 * len(methods), 3.4), layout="constrained")
        panels = dict(zip(methods, figure.subplots(1, len(methods), squeeze=False)[0], strict=True))
        for each in correlations:
            key, axes = (each["method"], each["arm"]), panels[each["method"]]
            x, y = np.array(
                [(r["cosine"], r["ghost"]) for r in rows if (r["method"], r["arm"]) == key]
            ).T
            colour, ends = "C0" if each["arm"] == "osp" else "0.35", np.array([x.min(), x.max()])
            axes.scatter(x, y, s=6, alpha=0.35, color=colour, linewidths=0)
            label = f"{each['arm']}, r = {each['pearson']:.2f}"
            axes.plot(ends, np.polyval(np.polyfit(x, y, 1), ends), color=colour, label=label)
            axes.set(title=key[0], xlabel="cosine with the present class", ylabel="mean ghost heat")
            axes.legend(frameon=False)
        return figure

    return png(draw)


def signed_maps(image: Image.Image, panels: Sequence[tuple[str, Tensor]]) -> bytes:
    """Each map minus its mean, since an even offset is nowhere in particular.

    The first two panels share a scale. The rest, which are far fainter, share another.
    """
    photo = image.copy()
    photo.thumbnail((400, 400))
    centred = [(title, heat - heat.mean()) for title, heat in panels[: _MOST_PANELS - 1]]
    peaks = [float(heat.abs().max()) for _, heat in centred]
    limit = max(peaks) or 1
    gain = max(1, int(limit / (max(peaks[2:], default=0) or limit)))
    centred[2:] = [(title, heat * gain) for title, heat in centred[2:]]

    def draw() -> Figure:
        columns = min(len(centred) + 1, 4)
        rows = -(-(len(centred) + 1) // columns)
        height = 2.6 * min(max(photo.height / photo.width, 0.3), 1.6) + 0.35
        figure = Figure(figsize=(2.6 * columns + 0.9, height * rows), layout="constrained")
        figure.add_subplot(rows, columns, 1).imshow(photo)
        for i, (title, heat) in enumerate(centred, 2):
            axes = figure.add_subplot(rows, columns, i, title=printable(title, 32))
            values = resize(heat[None], (photo.height, photo.width))[0].numpy()
            picture = axes.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit)
            axes.imshow(photo.convert("L"), cmap="gray", alpha=0.25)
        for axes in figure.axes:
            axes.set_axis_off()
        label = "map minus its mean" + (
            f" (from the third map on: times {gain})" if gain > 1 else ""
        )
        figure.colorbar(picture, ax=figure.axes, shrink=0.7, label=label)
        return figure

    return png(draw)
