"""The one way to list images: folders, globs, lists, manifests, COCO files, shards and objects."""

from unghost.data.datasets.base import Skipped
from unghost.data.images import decode
from unghost.data.sources.columns import Columns
from unghost.data.sources.images import Images, ImagesLike, NamedImage, open_images
from unghost.data.sources.items import Item, Reader, Source, readers
from unghost.data.sources.labelled import Labelled, open_labelled
from unghost.data.sources.opening import SourceLike, names_one_image, open_source
from unghost.data.sources.shuffled import Shuffled
from unghost.data.sources.statements import TextColumns

__all__ = [
    "Columns",
    "Images",
    "ImagesLike",
    "Item",
    "Labelled",
    "NamedImage",
    "Reader",
    "Shuffled",
    "Skipped",
    "Source",
    "SourceLike",
    "TextColumns",
    "decode",
    "names_one_image",
    "open_images",
    "open_labelled",
    "open_source",
    "readers",
]
