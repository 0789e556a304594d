"""Lining masks up with a photo that its EXIF tag turns."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from unghost._utils.errors import UnghostError
from unghost.data.files import describe
from unghost.data.images import load_image, upright_turn


@dataclass(frozen=True)
class Photo:
    """An upright image, and the turn that made it so."""

    path: Path
    image: Image.Image
    turn: Image.Transpose | None

    @classmethod
    def open(cls, path: Path) -> "Photo":
        image = load_image(path)
        try:
            with Image.open(path) as stored:
                return cls(path, image, upright_turn(stored))
        except UnidentifiedImageError:  # a TIFF that only load_image reads
            return cls(path, image, None)

    def check(self, size: tuple[int, int], source: str) -> None:
        """Refuse labels of (width, height) unless they fit the image in exactly one way.

        Some labelling tools obey the EXIF tag and some do not, and only the size tells which.
        """
        width, height = self.image.size
        if size != (width, height) and not (self._sideways and size == (height, width)):
            raise UnghostError(
                f"{describe(self.path)} is {width} x {height}, but {source} is for "
                f"{size[0]} x {size[1]}; use the image at the size at which it was labelled."
            )
        if self.turn is not None and (width == height or not self._sideways):
            raise UnghostError(
                f"{describe(self.path)} has an EXIF orientation that keeps its size, so {source} "
                "could be for either way up; save it without the tag, as it was labelled."
            )

    def align(self, mask: np.ndarray, source: str) -> np.ndarray:
        """Return a mask as it lies on the upright image."""
        size = (mask.shape[1], mask.shape[0])
        self.check(size, source)
        if self.turn is None or size == self.image.size:
            return mask
        return np.array(Image.fromarray(mask).transpose(self.turn))

    @property
    def _sideways(self) -> bool:
        return self.turn in (
            Image.Transpose.ROTATE_90,
            Image.Transpose.ROTATE_270,
            Image.Transpose.TRANSPOSE,
            Image.Transpose.TRANSVERSE,
        )
