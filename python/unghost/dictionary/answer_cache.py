"""Accepted answers on disk, one file per target, so that a killed job resumes."""

import hashlib
import json
import warnings

from unghost._utils.errors import UnghostError, UnghostWarning
from unghost._utils.storage import write_json
from unghost.dictionary.answers import SIZES, Collected, Target

# Raise it when the questions change, so that old answers are not taken for answers to them.
_VERSION = 1


class AnswerCache:
    """The answers of one model. `source` identifies it, and is kept only as a hash."""

    def __init__(self, source: str) -> None:
        from unghost.dictionary.cache import default_folder  # here, since it imports torch

        self._folder = default_folder() / f"answers-v{_VERSION}" / _digest(source)
        self._warned = False

    def get(self, target: Target) -> Collected | None:
        """A damaged file counts as no answer."""
        words = Collected(target)
        try:
            stored = json.loads((self._folder / _file_name(target)).read_bytes())
            for group in SIZES:
                words.add(group, stored[group])
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return None if words.shortfall() else words

    def put(self, target: Target, words: Collected) -> None:
        try:
            write_json(self._folder / _file_name(target), words.groups)
        except UnghostError:
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"Answers cannot be cached in {self._folder}, so a stopped job would start "
                    "again; set UNGHOST_CACHE_DIR to a writable folder.",
                    UnghostWarning,
                    stacklevel=2,
                )


def _file_name(target: Target) -> str:
    return _digest(json.dumps([target.name, target.gloss])) + ".json"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:32]
