"""Loading an image, from a file or from memory, as an image viewer shows it."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO, TypeAlias, Union

import numpy as np
import xxhash
from PIL import ExifTags, Image, UnidentifiedImageError

from unghost._utils.errors import UnghostError
from unghost.data.depth import load_samples
from unghost.data.files import describe, open_file
from unghost.data.pixels import (
    array_to_image,
    channels_last,
    decode_page,
    deep_page,
    tensor_to_array,
    to_srgb,
)

if TYPE_CHECKING:
    import torch

ImageLike: TypeAlias = Union[str, os.PathLike[str], bytes, Image.Image, np.ndarray, "torch.Tensor"]

# Takes a 64-megapixel photo, and stays under the size at which Pillow warns of a bomb.
MAX_PIXELS = 80_000_000

# Pillow registers their suffixes, but `load_image` gets no pixels from them.
_NOT_IMAGES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "PALM", "PDF"}

_TURN = "unghost_turn"  # no file format stores it
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def load_image(image: ImageLike) -> Image.Image:
    """Return a new, upright, 8-bit RGB image that holds no file open and no metadata.

    A file gives its first frame; a PIL image gives the frame it is on.
    """
    if isinstance(image, str | os.PathLike):
        with open_file(image) as stream:
            return _from_stream(stream, describe(image))
    if isinstance(image, bytes | bytearray | memoryview):
        return _from_stream(io.BytesIO(image), "The image data")
    if isinstance(image, Image.Image):
        filename = getattr(image, "filename", None)
        return _from_pillow(image, describe(filename) if filename else "The PIL image")

    # A caller who holds a tensor has imported torch already.
    torch_module = sys.modules.get("torch")
    is_tensor = torch_module is not None and isinstance(image, torch_module.Tensor)
    if not (is_tensor or isinstance(image, np.ndarray)):
        raise UnghostError(
            f"A {type(image).__name__} is not an image; "
            "pass one path, bytes, PIL image, numpy array or torch tensor."
        )
    array = tensor_to_array(image) if is_tensor else np.asarray(image)
    pixels = channels_last(array, prefer_first=is_tensor)
    check_size(pixels.shape[1], pixels.shape[0], "The image array")
    return to_srgb(array_to_image(pixels), "The image array")


def decode(data: bytes, name: str) -> Image.Image:
    """`load_image` for a file's content, with errors and warnings that call it `name`."""
    return _from_stream(io.BytesIO(data), describe(name))


def image_suffixes() -> frozenset[str]:
    """The suffixes that `load_image` reads, with those of Pillow's plug-ins that are loaded."""
    known = Image.registered_extensions()
    return frozenset(suffix for suffix, kind in known.items() if kind not in _NOT_IMAGES)


def digest(image: Image.Image) -> str:
    """Tell an image by its pixels, whatever it is called and wherever it is kept."""
    return xxhash.xxh3_64_hexdigest(image.tobytes(), seed=image.width)


def shrunk(image: Image.Image, longest: int) -> Image.Image:
    """The image itself if it fits. However thin it is, each side keeps a pixel."""
    if (scale := longest / max(image.size)) >= 1:
        return image
    width, height = (max(1, round(side * scale)) for side in image.size)
    return image.resize((width, height), reducing_gap=3)


def _from_stream(stream: BinaryIO, name: str) -> Image.Image:
    with decoding(name):
        if not stream.seekable():
            stream = io.BytesIO(stream.read())
        if (page := deep_page(stream)) is None:
            image: Image.Image = Image.open(stream)
        else:
            check_size(page.imagewidth, page.imagelength, name)
            image = decode_page(page, name)
    with image:
        # Pillow would hand PostScript, which is a program, to Ghostscript.
        if image.format == "EPS":
            raise UnghostError(f"{name} is PostScript; convert it to PNG or JPEG.")
        return _from_pillow(image, name)


def _from_pillow(image: Image.Image, name: str) -> Image.Image:
    check_size(*image.size, name)
    with decoding(name):
        samples = load_samples(image, name)
        # After loading, which turns a TIFF upright itself and drops its tag.
        turn = upright_turn(image)
        result = to_srgb(samples, name)
    if turn is not None:
        (result := result.transpose(turn)).info[_TURN] = turn
    return result


def turn_of(loaded: Image.Image) -> Image.Transpose | None:
    """What `load_image` did to make it upright. Labels may be for the picture as it is stored."""
    return loaded.info.get(_TURN)


def upright_turn(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also rewrites the tags, which fails on many cameras' files.
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # noqa: BLE001 - viewers show a photo whatever is wrong with its EXIF
        return None


def check_size(width: int, height: int, name: str) -> None:
    if width * height == 0:
        raise UnghostError(f"{name} is empty ({width} x {height}); pass an image with pixels.")
    if width * height > MAX_PIXELS:
        raise UnghostError(
            f"{name} is {width} x {height}, over the limit of {MAX_PIXELS:,} pixels; "
            "downscale or crop it."
        )


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Name the image in whatever its decoder raises: each of Pillow's has its own exceptions."""
    try:
        yield
    except UnidentifiedImageError:
        raise UnghostError(
            f"{name} is not an image in a format that Pillow reads; "
            "check the file, or convert it to 8-bit PNG or JPEG."
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        limit = min(MAX_PIXELS, Image.MAX_IMAGE_PIXELS or MAX_PIXELS)
        raise UnghostError(
            f"{name} is over the limit of {limit:,} pixels; downscale or crop it."
        ) from None
    except (UnghostError, MemoryError, Warning):
        raise
    except Exception as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        raise UnghostError(
            f"{name} is truncated, damaged or closed ({reason}); copy, save or open it again."
        ) from error
