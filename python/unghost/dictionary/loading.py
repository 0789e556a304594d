"""Reading a dictionary file: one of ours, a mapping of targets to words, or a word list."""

import os
from pathlib import Path
from typing import Any

from unghost._utils.errors import UnghostError
from unghost.data.files import describe
from unghost.data.tables import header_rank, is_id
from unghost.data.text import parse_json, read_text
from unghost.data.words import parse_words
from unghost.dictionary.mapping import FORMAT, Dictionary, from_json

_LISTS_ONLY = (".csv", ".tsv", ".jsonl", ".ndjson")
_LIST_NAMES = ("dictionary", "vocabulary", "items", "data", "shared")


def load(path: str | os.PathLike[str]) -> Dictionary:
    """Read a saved dictionary, JSON that maps targets to words, or a list of shared words."""
    text = read_text(path)  # once, since it may be a pipe
    content = _json_object(text, path)
    words = parse_words(text, path) if content is None or _is_word_list(content) else None
    try:
        if content is None or words is not None:
            return Dictionary({}, shared=words or ())
        return from_json(content) if _has_format(content) else Dictionary(content)
    except UnghostError as error:
        raise UnghostError(f"{describe(path)}: {error}") from None


def is_saved_dictionary(path: str | os.PathLike[str]) -> bool:
    try:
        return (_json_object(read_text(path), path) or {}).get("format") == FORMAT
    except UnghostError:
        return False


def _json_object(text: str, path: str | os.PathLike[str]) -> dict[str, Any] | None:
    if Path(path).suffix.lower() in _LISTS_ONLY and f'"{FORMAT}"' not in text:
        return None
    try:
        content = parse_json(text, describe(path))
    except UnghostError:
        return None  # parse_words tells a text file from broken JSON, and reports the latter
    return content if isinstance(content, dict) and content else None


def _has_format(content: dict[str, Any]) -> bool:
    return "format_version" in content or isinstance(content.get("format"), str)


def _is_word_list(content: dict[str, Any]) -> bool:
    """Tell {"words": ["dog"]} and {"0": "dog"} from {"cat": ["dog"]}, which is cat's entry."""
    if _has_format(content):
        return False
    nested = [key for key, value in content.items() if isinstance(value, list | dict)]
    if not nested:
        return all(map(is_id, content))
    named_as_list = header_rank(nested[0]) is not None or nested[0].lower() in _LIST_NAMES
    return len(nested) == 1 and named_as_list
