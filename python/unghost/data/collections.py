"""The image files in a folder."""

import os
from pathlib import Path

from unghost.data.sources import Labelled, open_labelled, open_source

__all__ = ["Labelled", "find_images", "open_labelled"]


def find_images(path: str | os.PathLike[str]) -> list[tuple[str, Path]]:
    source = open_source(path)
    return sorted((item.id, Path(source.root, item.file)) for item in source.items)
