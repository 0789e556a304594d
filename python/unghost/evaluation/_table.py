"""An evaluation as Markdown that also reads well in a terminal."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from unghost._utils.text import account, markdown_table, markdown_text
from unghost.evaluation.names import LOWER_IS_BETTER, TITLES


def markdown(content: dict[str, Any]) -> str:
    lines = [f"# {markdown_text(content['model'])} on {markdown_text(content['dataset'])}", ""]
    lines += [f"Thresholds: {content['cut']}. Figures are percentages.", *account(content)]
    blocks = groupby(content["results"], itemgetter("protocol", "method", "scale"))
    for (protocol, method, scale), block in blocks:
        results = list(block)
        size = f"{results[0]['pairs']} pairs on {results[0]['images']} images"
        lines += ["", f"## {method}, {scale}, {protocol}: {size}", "", *_block(results)]
    return "\n".join(lines) + "\n"


def _block(results: Sequence[dict[str, Any]]) -> list[str]:
    plain, *others = results
    header = ["Metric", "plain"]
    for other in others:
        header += [other["arm"], "change [95% interval]"]
    rows = []
    for name, title in TITLES.items():
        if name in plain["metrics"] or (name == "gap" and others):
            row = [title + (" (lower)" if name in LOWER_IS_BETTER else ""), _value(plain, name)]
            for other in others:
                change = "{value:+.1f} [{low:+.1f}, {high:+.1f}]".format(**other["change"][name])
                row += [_value(other, name), change]
            rows.append(row)
    return markdown_table(header, rows)


def _value(result: dict[str, Any], name: str) -> str:
    return f"{result['metrics'][name]['value']:.1f}" if name in result["metrics"] else ""
