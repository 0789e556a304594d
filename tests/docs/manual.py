"""The manual's pages, parsed, and the real command line that they describe."""

import re
import shlex
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path

import typer.main
from markdown_it import MarkdownIt

from unghost.cli import app

ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text("utf-8"))


def anchor(heading):
    """As GitHub makes it."""
    text = "".join(child.content for child in heading.children)
    return re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")


def headings(page):
    return [text for start, text in pairwise(tokens(page)) if start.type == "heading_open"]


def links(part):
    children = (child for token in part for child in token.children or ())
    return [url for child in children if (url := child.attrGet("href") or child.attrGet("src"))]


def sections(page):
    """Each heading, with the tokens up to the next one."""
    found = []
    for previous, token in pairwise(tokens(page)):
        if previous.type == "heading_open":
            found.append((token, []))
        else:
            found[-1][1].append(token)
    return found


def first_column(part):
    """The code spans in the first cell of each row of the tables."""
    return [
        child.content
        for row, cell, text in zip(part, part[1:], part[2:], strict=False)
        if (row.type, cell.type) == ("tr_open", "td_open")
        for child in text.children
        if child.type == "code_inline"
    ]


def unghost_commands(script):
    """The words of each `unghost` command in a shell script."""
    for line in script.replace("\\\n", " ").splitlines():
        if not re.search(r"(?:^|[&|;$])\s*unghost\b", line):
            continue
        words = shlex.shlex(line.removeprefix("$ "), posix=True, punctuation_chars=True)
        words.whitespace_split = True
        for _, group in groupby(words, lambda word: word in ("&&", "||", ";", "|", ">")):
            if (command := list(group))[0] == "unghost":
                yield command


@cache
def commands():
    """Click's command for each name, such as "unghost concepts explain"."""

    def walk(name, command):
        yield name, command
        for word, child in getattr(command, "commands", {}).items():
            yield from walk(f"{name} {word}", child)

    return dict(walk("unghost", typer.main.get_command(app)))


def command_name(words):
    return next(name for count in (3, 2, 1) if (name := " ".join(words[:count])) in commands())
