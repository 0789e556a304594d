"""Globs, and the brace notation of shards."""

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import product
from math import prod

from unghost._utils.errors import UnghostError
from unghost.data.files import describe

MAX_EXPANSIONS = 1_000_000

_WILDCARD = re.compile(r"[*?]|\[.+\]")
_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{}/]*,[^{}/]*)\}")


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


def expand_braces(pattern: str) -> Iterator[str]:
    """Expand ``{000..009}`` and ``{a,b}`` as a shell does."""
    parts = _BRACES.split(pattern)
    choices = [_choices(part) if i % 2 else ([part], 0) for i, part in enumerate(parts)]
    if prod(len(values) for values, _ in choices) > MAX_EXPANSIONS:
        raise UnghostError(
            f"{describe(pattern)} stands for over {MAX_EXPANSIONS:,} names; check its braces."
        )
    return map("".join, product(*([str(v).zfill(n) for v in values] for values, n in choices)))


def _choices(body: str) -> tuple[Sequence[str | int], int]:
    """The values, and the width to which they are padded with zeros."""
    if "," in body:
        return body.split(","), 0
    ends = body.split("..")
    first, last = map(int, ends)
    step = 1 if first <= last else -1
    padded = any(end.startswith("0") and end != "0" for end in ends)
    return range(first, last + step, step), max(map(len, ends)) if padded else 0


def matches(parts: list[str], patterns: list[str]) -> bool:
    """Tell whether a file's path, or a folder on it, fits a pattern. Both are split at slashes."""
    if not (parts and patterns):
        return not patterns
    if patterns[0] == "**":
        return any(matches(parts[start:], patterns[1:]) for start in range(len(parts)))
    return fnmatchcase(parts[0], patterns[0]) and matches(parts[1:], patterns[1:])
