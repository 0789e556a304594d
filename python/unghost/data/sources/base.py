"""What a source lists, and how its images are named."""

import re
from dataclasses import dataclass

from unghost.data.datasets.base import Skipped

# A backslash that would read as an escape is escaped too, so that two names never share an id.
_UNWRITABLE = re.compile(r"[\ud800-\udfff]|\\(?=[xu])")


@dataclass(frozen=True, slots=True)
class Item:
    """One image, not yet read."""

    id: str
    """Unique, valid UTF-8, and the same when images are added or the dataset is moved."""
    file: str
    """Relative to `Source.root`, or absolute. As `os.fsdecode` gives it, so not always UTF-8."""
    span: tuple[int, int] | None = None
    """The offset and size of a tar member, counted after decompression."""
    prompts: tuple[str, ...] = ()
    """This image's own, from a manifest."""
    labels: tuple[str, ...] | None = None
    """What is known to be in it. None if it is unlabelled."""


@dataclass(frozen=True)
class Source:
    root: str
    """An absolute folder."""
    items: list[Item]
    """In a stable order."""
    classes: tuple[str, ...]
    """COCO's categories, or the distinct labels."""
    skipped: list[Skipped]
    """Problems found while listing."""


def escaped(name: str) -> str:
    r"""Return a name as valid UTF-8, with ``\xNN`` for each byte that is not."""
    return name if name.isascii() and "\\" not in name else _UNWRITABLE.sub(_escape, name)


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code & 0xFF:02x}" if code < 0x80 or 0xDC80 <= code <= 0xDCFF else f"\\u{code:x}"


def tidy(path: str) -> str:
    """Drop ``./`` and doubled slashes. ``..`` stays: after a link, it does not cancel a folder."""
    if "./" not in path and "//" not in path and not path.endswith(("/", "/.")):
        return path
    start = "//" if re.match("//[^/]", path) else "/" if path.startswith("/") else ""
    return start + "/".join(part for part in path.split("/") if part not in ("", ".")) or "."


def distinct_labels(items: list[Item]) -> tuple[str, ...]:
    return tuple(sorted({label for item in items for label in item.labels or ()}))
