"""The reference pages list what the code has, and the links between pages resolve."""

import importlib
import re
from urllib.parse import urlsplit

import pytest

from docs.manual import (
    PAGES,
    ROOT,
    anchor,
    command_name,
    commands,
    first_column,
    headings,
    links,
    sections,
    tokens,
)

PACKAGES = ("concepts", "dictionary", "evaluation", "ops", "study")
MODULES = ("unghost", *(f"unghost.{package}" for package in PACKAGES))


def test_the_api_page_lists_every_public_name():
    listed = {h.content.strip("`"): first_column(part) for h, part in sections("docs/api.md")[1:]}
    public = {name: sorted(importlib.import_module(name).__all__) for name in MODULES}
    assert {name: sorted(names) for name, names in listed.items()} == public


def documented_flags():
    parts = {anchor(heading): part for heading, part in sections("docs/cli.md")}
    documented = {}
    for heading, part in sections("docs/cli.md"):
        if heading.content.startswith("`unghost"):
            shared = links(token for token in part if token.content.startswith("Shared flags:"))
            tables = [part, *(parts[link.removeprefix("#")] for link in shared)]
            spans = [span for table in tables for span in first_column(table) if span[0] == "-"]
            name = command_name(heading.content.strip("`").split())
            documented[name] = sorted(span.split()[0] for span in spans)
    return documented


@pytest.mark.parametrize("name", commands())
def test_the_cli_page_lists_each_flag_once(name):
    command = commands()[name]
    flags = [f for p in command.params for f in (*p.opts, *p.secondary_opts) if f.startswith("-")]
    only_a_group = hasattr(command, "commands") and not flags
    assert documented_flags().get(name) == (None if only_a_group else sorted(flags))


def test_the_cli_page_lists_no_other_command():
    titles = [h.content.strip("`") for h in headings("docs/cli.md") if "`unghost" in h.content]
    names = {" ".join(word for word in title.split() if word.islower()) for title in titles}
    assert names <= set(commands())


def test_the_formats_page_lists_every_format():
    sources = "".join(path.read_text("utf-8") for path in ROOT.glob("python/unghost/**/*.py"))
    written = re.findall(
        r'(?:"format": |FORMAT(?:, FORMAT_VERSION)? = )"(unghost-[\w-]+)"', sources
    )
    assert set(first_column(sections("docs/formats.md")[0][1])) == set(written)


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_resolve(page):
    broken = []
    for link in map(urlsplit, links(tokens(page))):
        if link.scheme:
            continue
        target = ((ROOT / page).parent / link.path).resolve() if link.path else ROOT / page
        if not target.exists() or (
            link.fragment and link.fragment not in map(anchor, headings(target))
        ):
            broken.append(link.geturl())
    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {urlsplit(link).path for link in links(tokens("README.md"))}
