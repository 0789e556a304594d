"""Decoding users' text files, and the JSON in them."""

import codecs
import json
import os
import re
import unicodedata
from typing import Any

from unghost._utils.errors import UnghostError
from unghost._utils.storage import json_bytes, write_atomically
from unghost.data.files import describe, open_file

MAX_TEXT_BYTES = 64 * 2**20

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_DOCUMENTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-", b"{\\rtf")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
# Stray byte-order marks, zero-width spaces, and the colour codes of redirected terminal output.
_INVISIBLE = re.compile(r"[\ufeff\u200b]|\x1b\[[\d;]*[mK]")
_FENCE = re.compile(r"```[ \t]*(?:json\w*)?\s*(?=[\[{])", re.IGNORECASE)
_OPENING_A_LINE = re.compile(r"^[ \t]*(?=[\[{])", re.MULTILINE)
_OPENING = re.compile(r"(?=[\[{])")
_MORE_JSON = re.compile(r'\A\s*[,\]}"]|[\[{]\s*"')


def write_readable_json(path: str | os.PathLike[str], content: object) -> None:
    """Write a file that `read_text` will take, or none."""
    if len(data := json_bytes(content)) > MAX_TEXT_BYTES:
        raise UnghostError(
            f"{describe(path)} would be over the limit of {MAX_TEXT_BYTES >> 20} MiB for text, and "
            "could not be opened again: keep fewer distractors, or split the classes."
        )
    write_atomically(path, data)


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
    text = _decode(data, name).rstrip("\x1a")  # DOS tools end a file with Ctrl-Z
    text = _INVISIBLE.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise UnghostError(
            f"{name} is binary, or has a stray control character ({control[0]!a} on line {line}); "
            "pass plain text, saved as UTF-8."
        )
    return unicodedata.normalize("NFC", text) if compose else text


def visible(text: str) -> str:
    """Drop control characters and colour codes, which JSON's escapes carry past `read_text`."""
    return _CONTROL.sub("", _INVISIBLE.sub("", text))


def _decode(data: bytes, name: str) -> str:
    marked = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    encoding = marked or _unmarked_utf16(data) or "utf-8"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        if encoding == "utf-8" and not marked and _is_western(data):
            return data.decode("cp1252")
    if b"\0" in data and not marked:
        raise UnghostError(f"{name} is a binary file; pass plain text, saved as UTF-8.")
    raise UnghostError(f"{name} is in an unknown or mixed encoding; save it as UTF-8.")


def _unmarked_utf16(data: bytes) -> str | None:
    """Recognise UTF-16 by the zero in every other byte of its Latin letters."""
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) <= len(data) / 8 or min(even, odd) > max(even, odd) / 8:
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _is_western(data: bytes) -> bool:
    """Tell Windows-1252 from what it would turn into nonsense: it decodes nearly any bytes."""
    undefined = rb"[\x81\x8d\x8f\x90\x9d]"
    other_script = rb"[\x80-\x9f\xa1-\xff]{4}"
    some_utf8 = rb"\xc3[\xa1-\xbf]|\xe2\x80[\x90-\xa6]"
    return not re.search(b"|".join((undefined, other_script, some_utf8)), data)


def parse_json(text: str, source: str) -> Any:
    """Parse JSON, also where an LLM has put a code fence or prose around it.

    `source` names the text in errors, whose line numbers count from the start of `text`.
    """
    text = text.removeprefix("\ufeff")
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            return _embedded_json(text, source)
    except json.JSONDecodeError as error:
        raise UnghostError(
            f"{source}, line {error.lineno}, column {error.colno}: not valid JSON "
            f"({error.msg}); check the quotes, commas and brackets there."
        ) from None
    except UnghostError:
        raise
    except (RecursionError, ValueError):
        raise UnghostError(
            f"{source} holds JSON that is nested too deeply or has too long a number; "
            "check that it is the right file."
        ) from None


def _embedded_json(text: str, source: str) -> Any:
    # Only one start is tried: trying later ones would return a piece of a broken document.
    start = _FENCE.search(text) or _first_opening(text)
    if start is None:
        raise UnghostError(f'{source} holds no JSON list or object; write one, as in ["cat"].')
    value, end = json.JSONDecoder().raw_decode(text, start.end())
    if more := _MORE_JSON.search(text[end:]):
        line = text.count("\n", 0, end + more.end()) + 1
        raise UnghostError(
            f"{source}, line {line}: more JSON follows the first value; keep only one."
        )
    return value


def _first_opening(text: str) -> re.Match[str] | None:
    """Find where the JSON starts, passing over brackets in prose such as "see [1]"."""
    with_strings = re.search(r'(?=[\[{][\s\[{]{0,200}")', text)
    starts = [match for match in (with_strings, _OPENING_A_LINE.search(text)) if match]
    return min(starts, key=lambda match: match.end()) if starts else _OPENING.search(text)
