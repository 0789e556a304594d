"""The researcher's key, which says what each of a page's maps is."""

import json
import os
from typing import Any

import xxhash

from unghost._utils.errors import UnghostError
from unghost._utils.storage import Storage

FORMAT, FORMAT_VERSION = "unghost-user-study-key", 1
KEY_FILE, PAGE_FILE = FILES = ("user-study-key.json", "user-study.html")
_IDENTITY = ("methods", "photos", "maps", "check", "lists", "pictures")


def study_id(key: dict[str, Any]) -> str:
    """Ties a page, its answers and its key together."""
    return xxhash.xxh3_64_hexdigest(json.dumps([key.get(name) for name in _IDENTITY]).encode())


def read_key(path: str | os.PathLike[str]) -> dict[str, Any]:
    """`path` is the key, or the folder that it was written to."""
    place = os.path.expanduser(path)
    folder, name = (place, KEY_FILE) if os.path.isdir(place) else os.path.split(place)
    if not os.path.isfile(file := os.path.join(folder, name)):
        raise UnghostError(f"There is no {file}: give the key that `unghost study build` wrote.")
    key = Storage(folder or ".").read_record(name, FORMAT, FORMAT_VERSION, "the key of a study")
    if key.get("study") != study_id(key):
        raise UnghostError(f"{file} has changed since it was built: restore it from a copy.")
    return key
