"""Users' text stays text: in terminals, Markdown and figures."""

import re
from collections.abc import Sequence


def printable(text: str, longest: int | None = None) -> str:
    """On one line, without control characters, and cut with an ellipsis if too long."""
    text = "".join(c if c.isprintable() else " " for c in text)
    return text if longest is None or len(text) <= longest else text[: longest - 1] + "…"


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|$]", r"\\\g<0>", printable(text))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Padded, so that it also reads well unrendered. Cells must already be Markdown."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]
