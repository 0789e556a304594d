"""The outcome of an evaluation, and its files."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from unghost._utils.claims import Replace, claim_folder, remove_report
from unghost._utils.errors import UnghostError, UnghostWarning
from unghost._utils.storage import Location, Storage, write_atomically
from unghost._utils.text import markdown_table, markdown_text
from unghost.data.accounts import FILES as TABLE_FILES
from unghost.data.accounts import Tabled, account
from unghost.evaluation.all_classes import AllClasses
from unghost.evaluation.metrics import (
    FORMAT,
    FORMAT_VERSION,
    MAPS_FILE,
    REPORT_FILE,
    TITLES,
    lower_is_better,
)
from unghost.evaluation.protocols import PROTOCOLS, Walk
from unghost.evaluation.scorer import Arm, Scored, Scorer
from unghost.evaluation.spool import MapSpool, Spool
from unghost.evaluation.summary import Summary

FILES = (
    *TABLE_FILES,
    MAPS_FILE,
    *(f"{plot}-{protocol}.png" for plot in ("metrics", "thresholds") for protocol in PROTOCOLS),
)
_MOST_CLASSES_SHOWN = 20


def claim(folder: Location, replace: Replace = "nothing") -> AbstractContextManager[Path]:
    """In a run's folder, pandas and pyarrow would read the maps as more of the run's rows."""
    if (storage := Storage(folder)).exists("_manifest.json"):
        raise UnghostError(f"{storage} holds a run: give the evaluation a folder of its own.")
    return claim_folder(folder, FILES, replace)


class Evaluation(Tabled):
    """Metrics, in percent, for each protocol, method, scale and arm, and over all classes."""

    def __init__(
        self, content: dict[str, Any], summaries: Sequence[Summary], maps: MapSpool
    ) -> None:
        self._content, self._summaries, self._maps = content, summaries, maps

    def to_dict(self) -> dict[str, Any]:
        """The settings, what was skipped, and under "results" and "all_classes" the metrics."""
        return deepcopy(self._content)

    def metric(
        self,
        name: str,
        *,
        arm: str = "osp",
        method: str | None = None,
        scale: str | None = None,
        protocol: str | None = None,
    ) -> float:
        """One figure. What is left out is the first method, its own scale, the first protocol.

        No scale or protocol bears on a figure over all classes.
        """
        wanted = {"arm": arm, "method": method, "scale": scale, "protocol": protocol}
        wanted = {key: value for key, value in wanted.items() if value is not None}
        for result in (*self._content["results"], *self._content["all_classes"]):
            values = (result["change"] or {}) if name == "gap" else result["metrics"]
            if name in values and all(result.get(k, v) == v for k, v in wanted.items()):
                return float(values[name]["value"])
        raise UnghostError(f"This evaluation has no {name!r} for {wanted}: see its table().")

    def rows(self) -> Iterator[dict[str, Any]]:
        """A row per image, pair of prompts and arm, read lazily from disk."""
        for summary in self._summaries:
            yield from summary.rows()

    def table(self) -> str:
        """Markdown: plain beside OSP, with the change and its 95% interval."""
        return _markdown(self._content)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write evaluation.json, table.md, rows.csv, maps.parquet and two plots per protocol.

        `folder` may be any URL that fsspec or pyarrow can write. An earlier evaluation there is
        replaced, unless one of its files was changed.
        """
        with claim(folder, "ours") as path:
            self._write(path)
        remove_report(Storage(folder), REPORT_FILE)

    def _write(self, path: Path) -> None:
        from unghost.evaluation.plots import metric_plot, threshold_plot

        self._write_tables(path)
        self._maps.save(path / MAPS_FILE)
        for protocol in dict.fromkeys(result["protocol"] for result in self._content["results"]):
            results = [r for r in self._content["results"] if r["protocol"] == protocol]
            write_atomically(path / f"metrics-{protocol}.png", metric_plot(results))
            write_atomically(path / f"thresholds-{protocol}.png", threshold_plot(results))


def measure(
    walk: Walk,
    arms: Sequence[Arm],
    cut: str,
    faithfulness_steps: int = 0,
    images: Iterable[Scored] | None = None,
    within: str | None = None,
) -> Evaluation:
    """`images` are the walk's, if they are scored elsewhere."""
    spool, maps, all_classes = Spool(), MapSpool(), AllClasses(walk.dataset.classes, arms)
    if images is None:
        images = walk.results(Scorer(walk, arms, faithfulness_steps))
    for scored in images:
        if scored.pairs:
            spool.append(scored.image_id, scored.pairs, scored.scores)
            maps.append(scored.maps)
        if scored.counts:
            all_classes.append(scored.counts)
    if not (walk.counts["used"] or all_classes.positives or within):
        raise walk.no_pair()
    summaries = [Summary(spool, p, arms, cut, bool(faithfulness_steps)) for p in walk.protocols]
    for summary in summaries:
        if not summary.images:
            message = f"No image has a negative class for the {summary.protocol} protocol."
            warnings.warn(message, UnghostWarning, stacklevel=3)
    described = {(arm.plan.settings.method, arm.name): arm for arm in arms}
    content = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "model": arms[0].model.name,
        **walk.describe(),
        "texts": arms[0].plan.changed_texts,
        "source": walk.dataset.origin,
        "cut": cut,
        "faithfulness_steps": faithfulness_steps,
        "within": within,
        "arms": [{"arm": a.name, **a.plan.describe(), **a.facts} for a in described.values()],
        "results": [result for summary in summaries for result in summary.results(walk.seed)],
        "all_classes": list(all_classes.results(walk.seed)),
    }
    return Evaluation(content, summaries, maps)


def _markdown(content: dict[str, Any]) -> str:
    lines = [f"# {markdown_text(content['model'])} on {markdown_text(content['dataset'])}", ""]
    lines += [f"Thresholds: {content['cut']}. Figures are percentages.", *account(content)]
    blocks = groupby(content["results"], itemgetter("protocol", "method", "scale"))
    for (protocol, method, scale), block in blocks:
        results = list(block)
        size = f"{results[0]['pairs']} pairs on {results[0]['images']} images"
        lines += ["", f"## {method}, {scale}, {protocol}: {size}", "", *_block(results)]
    whole = f", within {markdown_text(content['within'])}" if content["within"] else ""
    for method, block in groupby(content["all_classes"], itemgetter("method")):
        results = list(block)
        title = f"## {method}, all classes{whole * (results[0]['iou_by_class'] is not None)}"
        lines += ["", f"{title}: {results[0]['images']} images", ""]
        lines += [*_block(results, "{value:.1f} [{low:.1f}, {high:.1f}]"), *_classes(results)]
    return "\n".join(lines) + "\n"


def _block(results: Sequence[dict[str, Any]], value: str = "{value:.1f}") -> list[str]:
    plain, *others = results
    header = ["Metric", "plain"]
    for other in others:
        header += [other["arm"], "change [95% interval]"]
    rows = []
    for name, title in TITLES.items():
        cells = [_cell(plain["metrics"], name, value)]
        for other in others:
            change = _cell(other["change"], name, "{value:+.1f} [{low:+.1f}, {high:+.1f}]")
            cells += [_cell(other["metrics"], name, value), change]
        if any(cells):
            rows.append([title + " (lower)" * lower_is_better(name, plain.get("protocol")), *cells])
    return markdown_table(header, rows)


def _cell(figures: dict[str, Any], name: str, form: str) -> str:
    return form.format(**figures[name]) if name in figures else ""


def _classes(results: Sequence[dict[str, Any]]) -> list[str]:
    if not (names := results[0]["iou_by_class"]):
        return []
    if len(names) > _MOST_CLASSES_SHOWN:
        return ["", f"The JSON has the IoU of each of the {len(names)} classes."]
    rows = [[markdown_text(n), *(f"{r['iou_by_class'][n]:.1f}" for r in results)] for n in names]
    return ["", *markdown_table(["Segment IoU", *(result["arm"] for result in results)], rows)]
