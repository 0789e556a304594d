"""The parts of an image that the model is asked about: grid windows, or SAM's regions."""

import base64
import io
import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from unghost.concepts._photos import Photo
from unghost.concepts._settings import Settings
from unghost.concepts.work import Work, key
from unghost.data.images import digest
from unghost.models.auxiliary.sam import Segmenter

Box = tuple[int, int, int, int]  # left, top, right, bottom

# Section 5.1 of the paper: 200-pixel windows, overlapping by 0.2, on an image 500 pixels wide.
_WINDOW, _STRIDE = 200 / 500, 0.8
_DEFAULT_COUNT = {"grid": 12, "sam": 6}
_MARGIN = 0.1
_THUMBNAIL = (160, 160)


@dataclass(frozen=True, slots=True)
class Crop:
    photo: Photo
    box: Box
    digest: str
    number: int | None = None  # among the photo's regions; `None` is the whole photo


class Cropper:
    """Finds each photo's crops once, and draws any of them again."""

    def __init__(self, settings: Settings, work: Work, segmenter: Segmenter | None) -> None:
        self._work, self._segmenter, self._seed = work, segmenter, settings.seed
        self._most = settings.crops_per_image or _DEFAULT_COUNT[settings.crops]
        self._causes = (self._most, segmenter and (segmenter.fingerprint, settings.seed))
        self._latest: tuple[Photo, Image.Image] | None = None

    def crops(self, photo: Photo) -> list[Crop]:
        if self._key(photo) not in self._work:
            image = self._image(photo)
            regions = [r | {"digest": digest(self._cut(image, r))} for r in self._regions(image)]
            self._work.put([(self._key(photo), regions, b"")])
        regions = self._work[self._key(photo)][0]
        return [Crop(photo, tuple(r["box"]), r["digest"], i) for i, r in enumerate(regions)]

    def draw(self, crop: Crop) -> Image.Image:
        image = self._image(crop.photo)
        if crop.number is None:
            return image
        return self._cut(image, self._work[self._key(crop.photo)][0][crop.number])

    def thumbnail(self, crop: Crop) -> bytes:
        picture, buffer = self.draw(crop).copy(), io.BytesIO()
        picture.thumbnail(_THUMBNAIL)
        picture.save(buffer, "JPEG", quality=80)
        return buffer.getvalue()

    def _key(self, photo: Photo) -> bytes:
        return key("regions", self._causes, photo.digest)

    def _image(self, photo: Photo) -> Image.Image:
        if self._latest is None or self._latest[0] is not photo:
            self._latest = photo, photo.load()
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
        colour = rng.integers(64, 192, 3)
        noise = colour + rng.integers(-32, 32, (16, 16, 3))
        background = Image.fromarray(noise.astype(np.uint8)).resize(part.size)
        cut_out = Image.composite(part, background, Image.frombytes("1", part.size, bits))
        side = max(part.size)  # some processors crop the centre, and others squash
        return ImageOps.pad(cut_out, (side, side), color=tuple(colour.tolist()))


def grid(width: int, height: int, most: int) -> list[Box]:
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
