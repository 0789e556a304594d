"""The user's images: named, told apart by their pixels, and read only when needed."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image

from unghost._utils.errors import UnghostError
from unghost._utils.loops import batched, progress
from unghost.concepts.work import Work, key
from unghost.data.collections import find_images
from unghost.data.datasets import Skipped
from unghost.data.images import ImageLike, digest, load_image

ImagesLike = str | os.PathLike[str] | Iterable[ImageLike]
_FILES_A_COMMIT, _MOST_THREADS = 128, 16


@dataclass(frozen=True)
class Source:
    name: str
    load: Callable[[], Image.Image]
    path: str | None = None


@dataclass(frozen=True)
class Photo:
    name: str
    load: Callable[[], Image.Image]
    digest: str


def sources(images: ImagesLike) -> list[Source]:
    if isinstance(images, str | os.PathLike):
        return [Source(n, partial(load_image, p), str(p)) for n, p in find_images(images)]
    one_array = isinstance(images, np.ndarray | torch.Tensor) and images.ndim < 4
    if one_array or isinstance(images, bytes) or not isinstance(images, Iterable):
        raise UnghostError("images must be a folder, or a list of images or paths.")
    listed = []
    for number, image in enumerate(images, 1):
        path = os.path.expanduser(image) if isinstance(image, str | os.PathLike) else None
        listed.append(Source(path or f"image {number}", partial(load_image, image), path))
    if not listed:
        raise UnghostError("There are no images: give a folder, or a list of images or paths.")
    return listed


def survey(listed: Sequence[Source], work: Work) -> tuple[list[Photo], list[Skipped]]:
    """The distinct readable images, and an account of the others."""
    photos: dict[str, Photo] = {}
    skipped = []
    with progress("Reading images", len(listed), show=len(listed) > 200) as advance:
        for source, found in zip(listed, _digests(listed, work), strict=True):
            if isinstance(found, UnghostError):
                skipped.append(Skipped(source.name, str(found)))
            elif found in photos:
                skipped.append(Skipped(source.name, f"It is a copy of {photos[found].name}."))
            else:
                photos[found] = Photo(source.name, source.load, found)
            advance(1)
    if not photos:
        raise UnghostError(f"No image could be read. The first problem: {skipped[0].reason}")
    return list(photos.values()), skipped


def shuffled(photos: Iterable[Photo], seed: int) -> list[Photo]:
    """In an order that neither renaming nor adding images upsets."""
    return sorted(photos, key=lambda photo: key(seed, photo.digest))


def _digests(listed: Sequence[Source], work: Work) -> Iterator[str | UnghostError]:
    """A file is decoded once ever: in threads, and noted a batch at a time, as commits are slow."""
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        for batch in batched(listed, _FILES_A_COMMIT):
            stamps = list(map(_stamp, batch))
            new = {s: each for s, each in zip(stamps, batch, strict=True) if s and s not in work}
            read = dict(zip(new, pool.map(_digest, new.values()), strict=True))
            work.put((stamp, found, b"") for stamp, found in read.items() if isinstance(found, str))
            for source, stamp in zip(batch, stamps, strict=True):
                yield _digest(source) if stamp is None else read.get(stamp) or work[stamp][0]


def _stamp(source: Source) -> bytes | None:
    if source.path is None or not os.path.isfile(source.path):
        return None
    stat = os.stat(source.path)
    return key("file", os.path.abspath(source.path), stat.st_size, stat.st_mtime_ns)


def _digest(source: Source) -> str | UnghostError:
    try:
        return digest(source.load())
    except UnghostError as error:
        return error
