"""The manual's pages, parsed, the real command line that they describe, and their examples."""

import re
import shlex
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path

import typer.main
from markdown_it import MarkdownIt

from unghost.cli import app
from unghost.cli.options import with_ray_address

ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
PYTHON = ("python", "py")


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


def parse(words):
    name = command_name(words)
    commands()[name].make_context(name, with_ray_address(words[len(name.split()) :]))


def blocks(part):
    return [token for token in part if token.type == "fence"]


def examples(part):
    """Each Python block and `unghost` command, in order."""
    found = []
    for block in blocks(part):
        python = block.info in PYTHON
        found += [block.content] if python else map(shlex.join, unghost_commands(block.content))
    return found


def can_run(example, excuses):
    return not any(text in example for text in excuses)


def run_examples(page, part, excuses, workplace, run_cli):
    """Runs the examples in these tokens of a page. One that holds an excuse is only parsed."""
    scripts = (block.content for block in blocks(part) if block.info not in PYTHON)
    options = (p for script in scripts for w in unghost_commands(script) for p in pairwise(w))
    namespace = workplace(leave_out=[value for flag, value in options if flag == "--out"])
    for block in blocks(part):
        if block.info in PYTHON:
            # The blank lines make a traceback's line numbers those of the page.
            code = compile("\n" * (block.map[0] + 1) + block.content, page, "exec")
            if can_run(block.content, excuses):
                exec(code, namespace)
            continue
        for words in unghost_commands(block.content):
            if not can_run(line := shlex.join(words), excuses):
                parse(words)
                continue
            done = run_cli(*words[1:])
            # The doctor may rightly find fault with this machine, such as a GPU with no kernels.
            assert done.status in ((0, 1) if "doctor" in words else (0,)), f"{line}\n{done.err}"
