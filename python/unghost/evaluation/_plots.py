"""Plots of one protocol's results."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from unghost._utils.plotting import png
from unghost.evaluation._pair_scores import THRESHOLDS
from unghost.evaluation.names import LOWER_IS_BETTER, TITLES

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
