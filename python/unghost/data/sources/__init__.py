"""The one way to list images: folders, globs, lists, manifests, COCO files and tar shards."""

from unghost.data.datasets.base import Skipped
from unghost.data.images import decode
from unghost.data.sources.images import Images, ImagesLike, NamedImage, open_images
from unghost.data.sources.items import Item, Reader, Source, readers
from unghost.data.sources.labelled import Labelled, open_labelled
from unghost.data.sources.opening import names_one_image, open_source
from unghost.data.sources.shuffled import Shuffled
from unghost.data.sources.statements import TextColumns

__all__ = [
    "Images",
    "ImagesLike",
    "Item",
    "Labelled",
    "NamedImage",
    "Reader",
    "Shuffled",
    "Skipped",
    "Source",
    "TextColumns",
    "decode",
    "names_one_image",
    "open_images",
    "open_labelled",
    "open_source",
    "readers",
]
