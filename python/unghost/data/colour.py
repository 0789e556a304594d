"""From any of Pillow's modes to the 8-bit sRGB that an image viewer would show."""

import io
import warnings

import numpy as np
from PIL import Image

from unghost._utils.errors import UnghostWarning
from unghost.data.arrays import measurements_to_uint8

_GREY = ("1", "L", "LA", "La")


def to_srgb(image: Image.Image, name: str) -> Image.Image:
    """Return a new RGB image without metadata: profile applied, transparency over white."""
    profile = image.info.get("icc_profile")
    colour, alpha = _split_alpha(image, name)
    if colour.mode == "LAB" or profile:
        colour = _apply_profile(colour, profile, name)
    result = colour.convert("RGB")
    if alpha is not None:
        result = Image.composite(result, Image.new("RGB", result.size, "white"), alpha)
    # A leftover orientation or profile would be applied again if the result were loaded again.
    result.info = {}
    return result


def _split_alpha(image: Image.Image, name: str) -> tuple[Image.Image, Image.Image | None]:
    """Return the colours as L, RGB, CMYK or LAB, and the opacity if there is any."""
    if image.mode in ("I", "F") or image.mode.startswith("I;"):
        return _deep_grey(image, name)
    if image.mode in ("CMYK", "LAB"):
        return image, None
    base = "L" if image.mode in _GREY else "RGB"
    if image.has_transparency_data:
        image = image.convert(base + "A")
        return image.convert(base), image.getchannel("A")
    return (image if image.mode == base else image.convert(base)), None


def _deep_grey(image: Image.Image, name: str) -> tuple[Image.Image, Image.Image | None]:
    """Scale 16-bit, 32-bit and float greys, which Pillow's own conversion clips at 255."""
    values = np.asarray(image)
    key = image.info.get("transparency")
    alpha = Image.fromarray(values != key) if isinstance(key, int) else None
    return Image.fromarray(measurements_to_uint8(values, name)), alpha


def _apply_profile(image: Image.Image, profile: bytes | None, name: str) -> Image.Image:
    # Imported here since Pillow can be built without LittleCMS.
    from PIL import ImageCms

    try:
        source = (
            ImageCms.createProfile("LAB")
            if image.mode == "LAB"
            else ImageCms.ImageCmsProfile(io.BytesIO(profile or b""))
        )
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), image.mode, "RGB"
        )
        return transform.apply(image)
    except (ImageCms.PyCMSError, ImportError, OSError, TypeError):
        # Converting a photo to grey often leaves its RGB profile behind, which is harmless.
        if image.mode != "L":
            warnings.warn(
                f"{name} has a colour profile that cannot be applied; it is read as sRGB.",
                UnghostWarning,
                stacklevel=2,
            )
        return image
