"""The images of a run: folders, globs, lists, manifests, COCO files and tar shards."""

from unghost.data.datasets.base import Skipped
from unghost.data.images import decode
from unghost.data.sources.base import Item, Source
from unghost.data.sources.opening import open_source
from unghost.data.sources.reading import readers

__all__ = ["Item", "Skipped", "Source", "decode", "open_source", "readers"]
