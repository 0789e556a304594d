"""The distinct images, and the parts of them that the model sees: grid windows or SAM's regions."""

import base64
import io
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from unghost._utils.errors import UnghostError
from unghost._utils.loops import batched, progress
from unghost.concepts.work import Work, key
from unghost.data.images import digest
from unghost.data.sources import Images, NamedImage, Skipped
from unghost.models.auxiliary.sam import Segmenter

_FILES_A_COMMIT, _MOST_THREADS = 128, 16
_PixelBox = tuple[int, int, int, int]  # left, top, right, bottom

# Section 5.1 of the paper: 200-pixel windows, overlapping by 0.2, on an image 500 pixels wide.
_WINDOW, _STRIDE = 200 / 500, 0.8
_WINDOWS, _REGIONS = 12, 6  # of an image, by default
_MARGIN = 0.1
_EMPTY, _EMPTY_SIZE = 3, (256, 256)
_THUMBNAIL = (160, 160)


@dataclass(frozen=True)
class Original:
    """An image that crops are cut from, known by its pixels and read only when needed."""

    name: str
    load: Callable[[], Image.Image]
    digest: str


def survey(images: Images, work: Work) -> tuple[list[Original], list[Skipped]]:
    """The distinct readable images, and an account of the others."""
    originals: dict[str, Original] = {}
    listed = [images[i] for i in range(len(images))]  # taken by index, they hold no bytes
    skipped = []
    with progress("Reading images", len(listed), show=len(listed) > 200) as advance:
        for image, found in zip(listed, _digests(listed, work), strict=True):
            if isinstance(found, UnghostError):
                skipped.append(Skipped(image.name, str(found)))
            elif found in originals:
                skipped.append(Skipped(image.name, f"It is a copy of {originals[found].name}."))
            else:
                originals[found] = Original(image.name, image.load, found)
            advance(1)
    if not originals:
        raise UnghostError(f"No image could be read. The first problem: {skipped[0].reason}")
    return list(originals.values()), skipped + images.skipped


def shuffled(originals: Iterable[Original], seed: int) -> list[Original]:
    """In an order that neither renaming nor adding images upsets."""
    return sorted(originals, key=lambda original: key(seed, original.digest))


def _digests(listed: Sequence[NamedImage], work: Work) -> Iterator[str | UnghostError]:
    """A file is decoded once ever: in threads, and noted a batch at a time, as commits are slow."""
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        for batch in batched(listed, _FILES_A_COMMIT):
            stamps = list(map(_stamp, batch))
            new = {s: each for s, each in zip(stamps, batch, strict=True) if s and s not in work}
            read = dict(zip(new, pool.map(_digest, new.values()), strict=True))
            work.put((stamp, found, b"") for stamp, found in read.items() if isinstance(found, str))
            for image, stamp in zip(batch, stamps, strict=True):
                yield _digest(image) if stamp is None else read.get(stamp) or work[stamp][0]


def _stamp(image: NamedImage) -> bytes | None:
    if image.path is None or not os.path.isfile(image.path):
        return None
    stat = os.stat(image.path)  # an archive restores the mtime, but nothing restores the ctime
    return key(
        "file", os.path.abspath(image.path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    )


def _digest(image: NamedImage) -> str | UnghostError:
    try:
        return digest(image.load())
    except UnghostError as error:
        return error


@dataclass(frozen=True, slots=True)
class Crop:
    original: Original
    box: _PixelBox
    digest: str
    number: int | None = None  # among the original's regions; `None` is all of it


class Cropper:
    """Finds each original's crops once, and draws any of them again."""

    def __init__(
        self, work: Work, segmenter: Segmenter | None, most: int | None, seed: int, wholes: bool
    ) -> None:
        """With `wholes`, all of an original is its last crop."""
        self._work, self._segmenter, self._seed, self._wholes = work, segmenter, seed, wholes
        self._most = most or (_REGIONS if segmenter else _WINDOWS)
        self._causes = (self._most, segmenter and (segmenter.fingerprint, seed))
        self._latest: tuple[Original, Image.Image] | None = None

    def crops(self, original: Original) -> list[Crop]:
        if self._key(original) not in self._work:
            image = self._image(original)
            regions = [r | {"digest": digest(self._cut(image, r))} for r in self._regions(image)]
            self._work.put([(self._key(original), regions, b"")])
        regions = self._work[self._key(original)][0]
        parts = [Crop(original, tuple(r["box"]), r["digest"], i) for i, r in enumerate(regions)]
        return [*parts, self._whole(original)] if self._wholes else parts

    def draw(self, crop: Crop) -> Image.Image:
        image = self._image(crop.original)
        if crop.number is None:
            return image
        return self._cut(image, self._work[self._key(crop.original)][0][crop.number])

    def thumbnail(self, crop: Crop) -> bytes:
        picture, buffer = self.draw(crop).copy(), io.BytesIO()
        picture.thumbnail(_THUMBNAIL)
        picture.save(buffer, "JPEG", quality=80)
        return buffer.getvalue()

    def _whole(self, original: Original) -> Crop:
        if (name := key("size", original.digest)) not in self._work:
            self._work.put([(name, self._image(original).size, b"")])
        width, height = self._work[name][0]
        return Crop(original, (0, 0, width, height), original.digest)

    def _key(self, original: Original) -> bytes:
        return key("regions", self._causes, original.digest)

    def _image(self, original: Original) -> Image.Image:
        if self._latest is None or self._latest[0] is not original:
            self._latest = original, original.load()
        return self._latest[1]

    def _regions(self, image: Image.Image) -> list[dict[str, Any]]:
        if self._segmenter is None:
            return [{"box": box} for box in grid(*image.size, self._most)]
        return [_masked_region(mask) for mask in self._segmenter.masks(image, self._most)]

    def _cut(self, image: Image.Image, region: dict[str, Any]) -> Image.Image:
        part = image.crop(region["box"])
        if "mask" not in region:
            return part
        bits = zlib.decompress(base64.b64decode(region["mask"]))
        # Another background for each crop, so that none can become part of a concept.
        rng = np.random.default_rng([self._seed, zlib.crc32(bits), *region["box"]])
        colour, background = _background(rng, part.size)
        cut_out = Image.composite(part, background, Image.frombytes("1", part.size, bits))
        side = max(part.size)  # some processors crop the centre, and others squash
        return ImageOps.pad(cut_out, (side, side), color=colour)


def _background(
    rng: np.random.Generator, size: tuple[int, int]
) -> tuple[tuple[int, ...], Image.Image]:
    colour = rng.integers(64, 192, 3)
    noise = colour + rng.integers(-32, 32, (16, 16, 3))
    return tuple(colour.tolist()), Image.fromarray(noise.astype(np.uint8)).resize(size)


def empty_backgrounds(seed: int) -> list[Crop]:
    """What SAM's regions are cut out onto, with no region on it."""
    rng = np.random.default_rng(seed)
    return [whole("a background", _background(rng, _EMPTY_SIZE)[1]) for _ in range(_EMPTY)]


def whole(name: str, picture: Image.Image) -> Crop:
    """All of a picture that is none of the user's."""
    original = Original(name, lambda: picture, digest(picture))
    return Crop(original, (0, 0, *picture.size), original.digest)


def grid(width: int, height: int, most: int) -> list[_PixelBox]:
    """Overlapping square windows that cover the image, thinned evenly if there are too many."""
    side = max(1, min(round(_WINDOW * width), height))

    def starts(length: int) -> list[int]:
        count = max(round((length - side) / (_STRIDE * side)) + 1, math.ceil(length / side))
        return [int(start) for start in np.linspace(0, length - side, count).round()]

    boxes = [(x, y, x + side, y + side) for y in starts(height) for x in starts(width)]
    count = min(most, len(boxes))
    return [boxes[int((i + 0.5) * len(boxes) / count)] for i in range(count)]


def _masked_region(mask: np.ndarray) -> dict[str, Any]:
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    margin = round(_MARGIN * max(np.ptp(rows), np.ptp(columns)))
    top, bottom = max(rows[0] - margin, 0), min(rows[-1] + 1 + margin, mask.shape[0])
    left, right = max(columns[0] - margin, 0), min(columns[-1] + 1 + margin, mask.shape[1])
    bits = np.packbits(mask[top:bottom, left:right], axis=1).tobytes()
    box = [int(edge) for edge in (left, top, right, bottom)]
    return {"box": box, "mask": base64.b64encode(zlib.compress(bits)).decode()}
