"""From arrays, Pillow's modes and deep TIFFs to the 8-bit sRGB that a viewer would show."""

import io
from functools import lru_cache
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from unghost._utils.errors import UnghostError
from unghost.data.files import warn

_CHANNELS = (1, 3, 4)
# Bicubic resizing and colour conversion overshoot the range a little; normalisation, a lot.
_OVERSHOOT = 0.2
# A float image with a peak below this is on the 0..1 scale: on 0..255 it would be black.
_UNIT_PEAK = 1.5
NEARLY_BLACK = 4096  # of 65535
_FULL_SCALES = tuple(2**bits - 1 for bits in range(8, 17))
_NEARLY_WHITE, _NEARLY_CLEAR = 240, 16  # of 255
_GREY = ("1", "L", "LA", "La")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIFF_GREY, _TIFF_RGB = 1, 2


def channels_last(array: np.ndarray, *, prefer_first: bool) -> np.ndarray:
    """View an array as [H, W, C]. `prefer_first` decides where both ends could be channels."""
    shape = tuple(array.shape)
    if 0 in shape:
        raise UnghostError(f"The image array of shape {shape} is empty; pass one with pixels.")
    if len(shape) == 4:
        if shape[0] != 1:
            raise UnghostError(
                f"The array of shape {shape} is a batch of {shape[0]} images; "
                "pass them one by one, or as a list to explain_many."
            )
        array = array[0]
    if array.ndim == 2:
        return array[:, :, None]
    if array.ndim == 3:
        first, last = array.shape[0] in _CHANNELS, array.shape[2] in _CHANNELS
        if last and not (first and prefer_first):
            return array
        if first:
            return np.moveaxis(array, 0, -1)
    raise UnghostError(
        f"An array of shape {shape} is not an image; "
        "pass [H, W], [H, W, C] or [C, H, W] with 1, 3 or 4 channels."
    )


def tensor_to_array(tensor: Any) -> np.ndarray:
    """Bring a torch tensor to the CPU as an array, in a type that numpy has."""
    try:
        tensor = tensor.detach().cpu()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise UnghostError(
            f"The image tensor ({tensor.dtype}, {tensor.layout}, on {tensor.device}) has no "
            "readable pixels; pass a dense integer or float tensor."
        ) from error


def array_to_image(array: np.ndarray) -> Image.Image:
    """Turn [H, W, C] values into an L, RGB or RGBA image."""
    pixels = _to_uint8(array)
    return Image.fromarray(np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))


def measurements_to_uint8(values: np.ndarray, name: str, bits: int = 16) -> np.ndarray:
    """Scale a file's 16-bit, 32-bit or float samples, of which it may declare fewer `bits` used.

    A file cannot be fixed in one line as an array can, so odd values warn instead of failing.
    """
    if values.dtype.kind == "u" and values.itemsize == 2 and values.shape[2:] == (4,):
        # Opacity has its own scale, and its peak must not hide that of the colours.
        colour, alpha = values[..., :3], values[..., 3]
        opaque = peak if (peak := int(alpha.max())) in _FULL_SCALES else 65535
        return np.dstack([measurements_to_uint8(colour, name, bits), _quantise(alpha, 0, opaque)])
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        warn(f"{name} holds NaN or infinite pixels; they are shown at its darkest value.")
        values = np.where(finite, values, values[finite].min() if finite.any() else 0)
    low, high = float(values.min()), float(values.max())
    white: float | None
    if values.dtype.kind == "f":
        white = _float_white(low, high)
    elif low < 0 or high > 65535:
        white = None
    elif bits < 16 and high < 2**bits:
        white = 2**bits - 1
    else:
        # Pillow keeps both 8-bit and 16-bit data in its 32-bit mode.
        white = 255 if values.itemsize > 2 and high <= 255 else 65535

    if white is None:
        warn(f"{name} spans {low:g}..{high:g}, no standard range; it is stretched to 0..255.")
        return _quantise(values, low, high) if high > low else np.zeros(values.shape, np.uint8)
    if white == 65535 and 0 < high < NEARLY_BLACK:
        warn(
            f"{name} is 16-bit but peaks at {high:g}, so it is nearly black; "
            "if it holds 8-bit or 12-bit data, scale it first."
        )
    return _quantise(values, 0, white)


def tiff_bits(stored: int, greatest: Any) -> int:
    """The bits in use, from the tags BitsPerSample and MaxSampleValue."""
    limit = int(np.max(greatest or 0))
    # Some writers put the picture's own peak there, which is no scale.
    return min(16, stored, limit.bit_length() if limit in _FULL_SCALES else 16)


def _quantise(array: np.ndarray, black: float, white: float) -> np.ndarray:
    """Map black..white to 0..255, rounding, and clipping what lies outside."""
    # A far-off black needs double precision.
    scaled: np.ndarray = array.astype(np.float64 if black else np.float32)
    scaled -= black
    scaled *= 255 / (white - black)
    return np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)


def _float_white(low: float, high: float) -> float | None:
    """Return the value of white, 1 or 255, for floats that span low..high; None if neither fits."""
    if low < -_OVERSHOOT * max(high, 0.01) or high > 255 * (1 + _OVERSHOOT):
        return None
    return 1.0 if high <= _UNIT_PEAK else 255.0


def _to_uint8(array: np.ndarray) -> np.ndarray:
    kind = array.dtype.kind
    if kind == "b":
        return array.astype(np.uint8) * np.uint8(255)
    if kind == "u" and array.itemsize <= 2:
        return array if array.itemsize == 1 else measurements_to_uint8(array, "The image array")
    if kind not in "iuf":
        raise UnghostError(
            f"An array of {array.dtype} is not an image; pass integers, floats or booleans."
        )
    low, high = float(array.min()), float(array.max())
    if not (np.isfinite(low) and np.isfinite(high)):
        raise UnghostError("The image array holds NaN or infinity; replace those values first.")
    if kind != "f":
        if low < 0 or high > 255:
            raise UnghostError(
                f"The {array.dtype} image array spans {low:g}..{high:g}; "
                "scale it to 0..255, or pass uint16 for a 16-bit image."
            )
        return array.astype(np.uint8)
    white = _float_white(low, high)
    if white is None:
        remedy = (
            "it looks normalised for a model, so pass the image from before preprocessing"
            if low < 0
            else "scale it to 0..1 or 0..255"
        )
        raise UnghostError(f"The image array spans {low:.3g}..{high:.3g}; {remedy}.")
    return _quantise(array, 0, white)


def to_srgb(image: Image.Image, name: str) -> Image.Image:
    """Return a new RGB image without metadata: profile applied, transparency over a ground."""
    profile = image.info.get("icc_profile")
    colour, alpha = _split_alpha(image, name)
    if colour.mode == "LAB" or profile:
        colour = _apply_profile(colour, profile, name)
    result = colour.convert("RGB")
    if alpha is not None:
        result = Image.composite(
            result, Image.new("RGB", result.size, _ground(result, alpha, name)), alpha
        )
    # A leftover orientation or profile would be applied again if the result were loaded again.
    result.info = {}
    return result


def _ground(colour: Image.Image, alpha: Image.Image, name: str) -> str:
    """White, unless the picture is a white shape, which only its opacity tells from the ground."""
    opacity = np.asarray(alpha.convert("L"))
    if (most := int(opacity.max())) < _NEARLY_CLEAR:
        if colour.getcolors(maxcolors=1) is None:
            warn(f"{name} has a picture, but is transparent throughout; save it without alpha.")
        return "white"
    if opacity.min() > most // 2:
        return "white"
    solid = opacity >= 0.9 * most
    white = solid & (np.asarray(colour.convert("L")) >= _NEARLY_WHITE)
    around = np.pad(solid, 1, constant_values=True)
    outline = solid & ~(around[2:, 1:-1] & around[:-2, 1:-1] & around[1:-1, 2:] & around[1:-1, :-2])
    # A page or a screenshot with rounded corners loses its outline too, and nothing that matters.
    is_shape = solid.mean() < 0.75 or np.array_equal(white, solid)
    if not (is_shape and white[outline].mean() > 0.5):
        return "white"
    warn(f"{name} is white on transparency, and would be blank on white; it is laid over black.")
    return "black"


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
        return _transform(profile, image.mode).apply(image)
    except (ImageCms.PyCMSError, ImportError, OSError, TypeError):
        # Converting a photo to grey often leaves its RGB profile behind, which is harmless.
        if image.mode != "L":
            warn(f"{name} has a colour profile that cannot be applied; it is read as sRGB.")
        return image


@lru_cache(32)  # making one takes longer than decoding a photo, and a dataset has few profiles
def _transform(profile: bytes | None, mode: str) -> Any:
    from PIL import ImageCms

    lab, srgb = ImageCms.createProfile("LAB"), ImageCms.createProfile("sRGB")
    source = lab if mode == "LAB" else ImageCms.ImageCmsProfile(io.BytesIO(profile or b""))
    # Without LittleCMS's memory of the last pixel, threads can share it.
    return ImageCms.buildTransform(source, srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)


def deep_page(stream: BinaryIO) -> Any | None:
    """The first page, not yet decoded, of a TIFF that Pillow refuses or misreads; else None.

    Those are float colour, and deep colour stored by plane.
    """
    signature = stream.read(4)
    stream.seek(0)
    if signature not in _TIFF_SIGNATURES:
        return None
    import tifffile

    try:
        page = tifffile.TiffFile(stream, name="image.tif").pages.first
    except (tifffile.TiffFileError, IndexError):
        return None  # Pillow may yet read it
    finally:
        stream.seek(0)
    if page.dtype is None or page.dtype.itemsize == 1 or page.imagedepth != 1:
        return None
    is_float = page.dtype.kind == "f"
    if page.photometric == _TIFF_RGB and page.samplesperpixel in (3, 4):
        return page if page.dtype != np.uint16 or page.axes == "SYX" else None
    if page.photometric == _TIFF_GREY and page.samplesperpixel == 1:
        return page if is_float and page.dtype != np.float32 else None
    return None


def decode_page(page: Any, name: str) -> Image.Image:
    """Decode a page from `deep_page` to 8 bits, keeping its orientation tag and colour profile."""
    values = page.asarray()
    if page.axes == "SYX":
        values = np.moveaxis(values, 0, -1)
    bits = tiff_bits(page.bitspersample, page.tags.valueof(ExifTags.Base.MaxSampleValue.value))
    image = Image.fromarray(np.ascontiguousarray(measurements_to_uint8(values, name, bits)))
    image.info["icc_profile"] = page.tags.valueof(ExifTags.Base.InterColorProfile.value)
    tag = ExifTags.Base.Orientation
    image.getexif()[tag] = int(page.tags.valueof(tag.value, 1))
    return image
