"""An evaluation's tables and plots, as the page draws them."""

import csv
import heapq
import io
import re
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from unghost._utils.errors import UnghostError
from unghost._utils.plotting import base64_text
from unghost._utils.storage import Storage
from unghost._utils.text import ROWS_FILE
from unghost.evaluation.names import LOWER_IS_BETTER, TITLES

_WORST_PAIRS = 50
_PLOT = re.compile(r"(metrics|thresholds)-([a-z-]+)\.png")
_PLOT_TITLES = {"metrics": "Metrics", "thresholds": "mIoU by threshold"}
_SPREADSHEET_GUARD = re.compile(r"^'(?=[=+\-@\t\r])")


def metric_tables(results: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    blocks = groupby(results, itemgetter("method", "scale", "protocol"))
    return [_table(", ".join(labels), list(arms)) for labels, arms in blocks]


def _table(heading: str, arms: list[dict[str, Any]]) -> dict[str, Any]:
    metrics = [
        {
            "title": title,
            "lower": name in LOWER_IS_BETTER,
            "values": [arm["metrics"].get(name) for arm in arms],
            "changes": [(arm["change"] or {}).get(name) for arm in arms],
        }
        for name, title in TITLES.items()
        if name in arms[0]["metrics"] or name in (arms[-1]["change"] or ())
    ]
    return {
        "title": heading,
        "size": f"{arms[0]['pairs']:,} pairs on {arms[0]['images']:,} images",
        "arms": [arm["arm"] for arm in arms],
        "metrics": metrics,
    }


def plots(place: Storage) -> list[tuple[str, str]]:
    """Each plot's description, and its PNG in base64."""
    return [
        (f"{_PLOT_TITLES[match[1]]}, {match[2]} protocol", base64_text(place.read(name)))
        for name in place.names()
        if (match := _PLOT.fullmatch(name))
    ]


def worst_pairs(place: Storage) -> dict[str, Any] | None:
    """All that an evaluation without maps can say about single images."""
    if not place.exists(ROWS_FILE):
        return None
    names = ("image", "positive", "negative", "protocol", "method", "scale", "arm")
    with place.open(ROWS_FILE) as stream:
        rows = csv.DictReader(io.TextIOWrapper(stream, "utf-8-sig", "replace", newline=""))
        try:
            worst = heapq.nsmallest(_WORST_PAIRS, rows, key=lambda row: float(row["auroc"]))
            cells = [
                [*(_SPREADSHEET_GUARD.sub("", row[n]) for n in names), f"{float(row['auroc']):.1f}"]
                for row in worst
            ]
        except (csv.Error, KeyError, TypeError, ValueError) as error:
            raise UnghostError(
                f"{place}/{ROWS_FILE} is damaged: copy it again, or delete it."
            ) from error
    return {
        "about": "Lowest paired AUROC first.",
        "titles": [*map(str.capitalize, names), TITLES["auroc"]],
        "rows": cells,
    }
