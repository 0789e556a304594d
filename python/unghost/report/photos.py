"""The photos of an evaluation, where its dataset is or where they have moved to."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path

from PIL import Image

from unghost._utils.errors import UnghostError
from unghost._utils.storage import Location
from unghost.data.datasets import open_dataset
from unghost.data.datasets.base import inside
from unghost.data.datasets.places import find_images
from unghost.data.files import address, existing_folder, is_file, is_folder, located
from unghost.data.images import digest, load_image
from unghost.data.sources.masked import photos_of

_Load = Callable[[str], Image.Image]
_HOLD_THEIR_PHOTOS = ("imagenet-seg", "parquet")


class Photos:
    def __init__(
        self,
        source: Mapping[str, str] | None,
        folder: Location | None,
        digests: Mapping[str, str | None],
    ) -> None:
        """`source` is the evaluation's. `digests` has every image, with None if none was kept."""
        self._source, self._folder, self._digests = source or {}, folder, digests

    def load(self, image: str) -> Image.Image:
        if isinstance(self._load, str):
            raise UnghostError(self._load)
        photo = self._load(image)
        if self._digests[image] not in (None, digest(photo)):
            raise UnghostError(
                f"{image!r} has changed since the evaluation, so its maps do not fit it."
            )
        return photo

    @cached_property
    def _load(self) -> _Load | str:
        """Or why there are no photos, so that they are looked for only once."""
        path, format, images, split = map(self._source.get, ("path", "format", "images", "split"))
        try:
            if self._folder is not None and format in _HOLD_THEIR_PHOTOS:
                name = os.path.basename((path or "").partition("?")[0])
                moved = existing_folder(self._folder) / name
                path = address(moved if moved.is_file() else self._folder)
            elif self._folder is not None:
                is_there = path and (is_file(located(path)) or is_folder(located(path)))
                if format == "datasets" or not is_there:
                    return self._by_name(existing_folder(self._folder))
                images = address(self._folder)
            if format in ("parquet", "datasets"):
                return photos_of({**self._source, "path": path})
            if path is None:
                return "The evaluation's dataset did not come from a path."
            dataset = open_dataset(path, format=format, images=images, split=split)
        except UnghostError as error:
            return str(error)
        return lambda image: dataset.load(image).image

    def _by_name(self, folder: Path) -> _Load:
        """Without the annotations: an id is a file's name, which in VOC lacks its suffix."""
        suffix = ".jpg" * (self._source.get("format") == "voc")
        names = {image: image + suffix for image in self._digests}
        places = [folder, folder / "images", folder / "JPEGImages"]
        # LVIS's ids start with a split, which may be this very folder.
        paths = {n: f"/{n}" if n.startswith(f"{folder.name}/") else None for n in names.values()}
        found = find_images(paths, places, None)
        return lambda image: load_image(inside(found.path, found.file(names[image])))
