"""Users' text stays text: in terminals, Markdown and figures."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

_MOST_TEXTS = 10


def printable(text: str, longest: int | None = None) -> str:
    """On one line, without control characters, and cut with an ellipsis if too long."""
    text = "".join(c if c.isprintable() else " " for c in text)
    return text if longest is None or len(text) <= longest else text[: longest - 1] + "…"


def printable_lines(text: str) -> str:
    """As `printable`, with line breaks, and the joiners that Persian and emoji are spelt with."""
    lines = re.sub("\r\n?", "\n", text).expandtabs(4)
    return "".join(c if c.isprintable() or c in "\n\u200c\u200d" else " " for c in lines)


def reads_from_right(text: str) -> bool:
    """As its first letter with a direction says."""
    kinds = map(unicodedata.bidirectional, text)
    return next((kind for kind in kinds if kind in ("L", "R", "AL")), "L") != "L"


def read_as(prompt: str, text: str, longest: int = 60) -> str:
    """What the model was given, if that is not the prompt. The end shows where it was cut."""
    if text == prompt:
        return ""
    if len(text) > longest:
        text = f"{text[: longest // 3]}…{text[longest // 3 + 1 - longest :]}"
    return f"read as “{printable(text)}”"


def with_text(prompt: str, text: str) -> str:
    """The prompt and, in brackets, any other text that the model was given for it."""
    note = read_as(prompt, text)
    return printable(prompt) + (note and f" ({note})")


def list_texts(texts: Mapping[str, str]) -> list[str]:
    """A line for each of the first prompts that the model was given as another text."""
    lines = [f"{printable(p, 60)}: {note}" for p, t in texts.items() if (note := read_as(p, t))]
    if len(lines) > _MOST_TEXTS:
        lines[_MOST_TEXTS:] = [f"and {len(lines) - _MOST_TEXTS:,} more, which the JSON lists"]
    return lines


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|$]", r"\\\g<0>", printable(text))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Padded, so that it also reads well unrendered. Cells must already be Markdown."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]
