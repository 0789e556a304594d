"""Globs, and the brace notation of shards."""

import os
import re
from fnmatch import fnmatchcase
from itertools import islice
from math import prod

from braceexpand import UnbalancedBracesError, braceexpand  # type: ignore[attr-defined]

from unghost._utils.errors import UnghostError
from unghost.data.files import describe

MAX_EXPANSIONS = 1_000_000

_WILDCARD = re.compile(r"[*?]|\[.+\]")
_BRACES = re.compile(r"\{[^/]*(,|\.\.)[^/]*\}")
_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)")


def has_wildcard(path: str) -> bool:
    return _WILDCARD.search(path) is not None


def is_pattern(path: str) -> bool:
    """A path that exists is never one, whatever its name holds."""
    return bool(has_wildcard(path) or _BRACES.search(path)) and not os.path.lexists(path)


def split_pattern(pattern: str) -> tuple[str, str]:
    """The fixed folder, which is empty or ends in a slash, and the rest."""
    folder, rest = "", pattern
    while "/" in rest and not is_pattern(longer := folder + rest.partition("/")[0]):
        folder, rest = longer + "/", rest.partition("/")[2]
    return folder, rest


def expand_braces(pattern: str) -> list[str]:
    """Expand ``{000..009}`` and ``{a,b}`` as a shell does."""
    # Counted first, since braceexpand holds each range in memory.
    count = prod(abs(int(last) - int(first)) + 1 for first, last in _RANGE.findall(pattern))
    try:
        if count <= MAX_EXPANSIONS:
            names = list(islice(braceexpand(pattern, escape=False), MAX_EXPANSIONS + 1))
            if len(names) <= MAX_EXPANSIONS:
                return names
    except UnbalancedBracesError:
        return [pattern]
    raise UnghostError(
        f"{describe(pattern)} stands for over {MAX_EXPANSIONS:,} names; check its braces."
    )


def matches(parts: list[str], patterns: list[str]) -> bool:
    """Tell whether a file's path, or a folder on it, fits a pattern. Both are split at slashes."""
    if not (parts and patterns):
        return not patterns
    if patterns[0] == "**":
        return any(matches(parts[start:], patterns[1:]) for start in range(len(parts)))
    return fnmatchcase(parts[0], patterns[0]) and matches(parts[1:], patterns[1:])
