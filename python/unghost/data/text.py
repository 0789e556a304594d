"""Decoding users' text files, and the JSON in them."""

import json
import os
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from unghost._utils.claims import UNSEALED, claim_file, is_sealed, seal
from unghost._utils.errors import UnghostError
from unghost._utils.storage import json_bytes, write_atomically
from unghost.data.files import describe, open_file, size_of

MAX_TEXT_BYTES = 64 * 2**20

_DOCUMENTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-", b"{\\rtf")
# U+0A00 is no character, but a line end of UTF-16 that was read in the wrong order.
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\u0a00]")
# Stray byte-order marks, zero-width spaces, and the colour codes of redirected terminal output.
_INVISIBLE = re.compile(r"[\ufeff\u200b]|\x1b\[[\d;]*[mK]")
_LINE = re.compile(r".*\n|.+")
# "#2.png" and "#1 fan" are entries.
COMMENT = re.compile(r"^[ \t]*((#+|//)([ \t].*)?|```\w*[ \t]*)$", re.MULTILINE)
_FENCED = re.compile(r"^```\w*[ \t]*\n(.*?)^```", re.MULTILINE | re.DOTALL)


def write_readable_json(path: str | os.PathLike[str], content: dict[str, Any]) -> None:
    """Write a file that `read_text` will take, or none. It replaces only its like, unedited."""
    kind = content["format"]
    if len(data := json_bytes({"format": kind, "checksum": UNSEALED} | content)) > MAX_TEXT_BYTES:
        raise UnghostError(
            f"{describe(path)} would be over the limit of {MAX_TEXT_BYTES >> 20} MiB for text, and "
            "could not be opened again: keep fewer distractors, or split the classes."
        )
    with claim_file(path, lambda there: is_sealed(there, kind)) as scratch:
        write_atomically(scratch, seal(data, kind))


def read_text(
    path: str | os.PathLike[str], *, limit: int | None = None, compose: bool = True
) -> str:
    """Return a file's text with no byte-order mark and with ``\\n`` line ends.

    `limit`, in bytes, replaces `MAX_TEXT_BYTES`. `compose` brings the text to NFC.
    """
    name, limit = describe(path), limit or MAX_TEXT_BYTES
    with open_file(path) as stream:
        data = stream.read(limit + 1)
    if len(data) > limit:
        raise UnghostError(
            f"{name} is over the limit of {limit >> 20} MiB for text; "
            "check that it is the right file, or split it."
        )
    if data.startswith(_DOCUMENTS):
        raise UnghostError(
            f"{name} is a spreadsheet, document or archive; save it as CSV or plain text."
        )
    try:
        # UTF-8, 16 or 32. Code pages cannot be told apart, so none is tried.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise UnghostError(
            f"{name} is binary, or in an old or mixed encoding; save it as UTF-8 text "
            "(in Excel, as CSV UTF-8)."
        ) from None
    text = text.rstrip("\x1a")  # DOS tools end a file with Ctrl-Z
    text = _INVISIBLE.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise UnghostError(
            f"{name} is binary, or has a stray control character ({control[0]!a} on line {line}); "
            "pass plain text, saved as UTF-8."
        )
    return unicodedata.normalize("NFC", text) if compose else text


def read_json(path: str | os.PathLike[str]) -> Any:
    """Parse a JSON file of any size."""
    return parse_json(read_text(path, limit=size_of(path)), describe(path))


def visible(text: str) -> str:
    """Drop control characters and colour codes, which JSON's escapes carry past `read_text`."""
    return _CONTROL.sub("", _INVISIBLE.sub("", text))


def lines(text: str) -> Iterator[str]:
    """Yield the lines with their ends, without a copy of the whole text."""
    return (match[0] for match in _LINE.finditer(text))


def filled_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line that is not blank."""
    return ((n, line.rstrip("\n")) for n, line in enumerate(lines(text), 1) if line.strip())


def without_comments(text: str) -> str:
    """Blank comment lines, and what an LLM wrote around its code fences. Lines keep their place."""
    return COMMENT.sub("", unfenced(text))


def unfenced(text: str) -> str:
    """Keep only what is in code fences, if there are any. Lines keep their place."""
    if len(parts := _FENCED.split(text)) == 1:
        return text
    return "".join("\n" + p if i % 2 else "\n" * p.count("\n") for i, p in enumerate(parts))


def _merged(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a JSON object that loses nothing to a repeated key: words are joined, or it raises."""
    content = dict(pairs)
    if len(content) == len(pairs):
        return content
    content = {}
    for key, value in pairs:
        earlier = content.setdefault(key, value)
        if isinstance(earlier, dict) and isinstance(value, dict) and earlier != value:
            content[key] = _merged([*earlier.items(), *value.items()])
        elif _are_words(earlier) and _are_words(value) and earlier != value:
            content[key] = list(dict.fromkeys(earlier + value))
        elif earlier is not value and earlier != value:
            raise UnghostError(f"the key {key[:60]!r} occurs twice, with other values; keep one")
    return content


def _are_words(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(word, str) for word in value)


def parse_json(text: str, source: str, *, in_prose: bool = True, line: int = 1) -> Any:
    """Parse JSON, which `in_prose` may be in a code fence. It starts at `line` of `source`."""
    text = text.removeprefix("\ufeff")
    try:
        return json.loads(unfenced(text) if in_prose else text, object_pairs_hook=_merged)
    except json.JSONDecodeError as error:
        raise UnghostError(
            f"{source}, line {line - 1 + error.lineno}, column {error.colno}: not valid JSON "
            f"({error.msg}); check the quotes, commas and brackets there."
        ) from None
    except UnghostError as error:
        raise UnghostError(f"{source}: {error}.") from None
    except (RecursionError, ValueError):
        raise UnghostError(
            f"{source} holds JSON that is nested too deeply or has too long a number; "
            "check that it is the right file."
        ) from None
