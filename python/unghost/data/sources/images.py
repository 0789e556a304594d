"""Any source, or a list in memory, as named images that are read only when needed."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from PIL import Image

from unghost._utils.errors import UnghostError
from unghost._utils.storage import is_url
from unghost.data.datasets import Skipped
from unghost.data.files import on_disk
from unghost.data.images import ImageLike, decode, load_image
from unghost.data.remote import public
from unghost.data.sources.hugging_face import is_hugging_face
from unghost.data.sources.items import Item, Reader, readers
from unghost.data.sources.opening import PathLike, names_one_image, open_several, open_source
from unghost.data.sources.shuffled import Shuffled

ImagesLike: TypeAlias = PathLike | Iterable[ImageLike]


@dataclass(frozen=True)
class NamedImage:
    name: str
    load: Callable[[], Image.Image]
    """Returns upright RGB or raises `UnghostError`: in any thread, any number of times."""
    path: str | None = None
    """Its file, unless it is in memory, in a tar or a table, or at a URL."""
    prompts: tuple[str, ...] = ()
    labels: tuple[str, ...] | None = None


class Images:
    """Images in their listed order, and what was left out on listing.

    Iterating reads a compressed tar in one pass, and each of its images then holds its encoded
    bytes. An image taken by index holds none, so those are the ones to keep or to shuffle.
    """

    def __init__(
        self, root: str, entries: Sequence[Item | NamedImage], skipped: list[Skipped]
    ) -> None:
        self.skipped, self._root, self._entries = skipped, root, entries
        self._items = [entry for entry in entries if isinstance(entry, Item)]
        members = defaultdict(list)
        for item in filter(lambda item: item.span, self._items):
            members[item.file].append(item)
        self._shuffled = Shuffled(root, members.__getitem__)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> NamedImage:
        entry = self._entries[index]
        if isinstance(entry, NamedImage):
            return entry
        return self._named(entry, partial(self._shuffled.read, entry))

    def __iter__(self) -> Iterator[NamedImage]:
        reads = readers(self._root, self._items)
        for entry in self._entries:
            yield entry if isinstance(entry, NamedImage) else self._named(entry, next(reads))

    def _named(self, item: Item, read: Reader) -> NamedImage:
        place = None if item.span else on_disk(self._root, item.file)
        name, path = os.fspath(place or item.id), place if isinstance(place, str) else None
        return NamedImage(item.id, lambda: decode(read(), name), path, item.prompts, item.labels)


def open_images(images: ImagesLike, *, image_root: PathLike | None = None) -> Images:
    """List what `open_source` takes, or a list of images in memory, with paths among them.

    A list gives an image for each of its images and image files, in order, with any repeats.
    """
    if isinstance(images, str | os.PathLike) or is_hugging_face(images):
        source = open_source(images, image_root=image_root)
        return Images(source.root, source.items, source.skipped)
    is_one_image = isinstance(images, bytes) or getattr(images, "ndim", 4) < 4
    if is_one_image or not isinstance(images, Iterable):
        raise UnghostError("images must be a folder, a glob, a manifest, or a list of images.")
    if not (given := list(images)):
        raise UnghostError("There are no images: give a folder, or a list of images or paths.")
    first = given[0]
    if len(given) == 1 and isinstance(first, str | os.PathLike) and not names_one_image(first):
        source = open_source([first], image_root=image_root)
        return Images(source.root, source.items, source.skipped)
    if image_root is not None:
        raise UnghostError(
            "Only a manifest or a COCO file has a use for a folder of images "
            "(image_root, --images); leave that out."
        )

    entries: list[Item | NamedImage] = []
    skipped = []
    for number, image in enumerate(given, 1):
        if not isinstance(image, str | os.PathLike):
            entries.append(NamedImage(f"image {number}", partial(load_image, image)))
        elif is_url(image) or names_one_image(image):
            path = public(os.path.expanduser(image))
            entries.append(NamedImage(path, partial(load_image, image), path))
        else:
            source = open_several([image])
            entries += source.items
            skipped += source.skipped
    if not entries:
        cause = "".join(f" ({each.item}: {each.reason})" for each in skipped[:1])
        raise UnghostError(f"The paths give no images{cause}; pass image files, folders or tars.")
    return Images(os.getcwd(), entries, skipped)
