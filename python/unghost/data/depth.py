"""Files whose 16-bit samples hold fewer bits, which Pillow would show as black."""

import io
import re
import sys
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from unghost.data.files import warn
from unghost.data.pixels import NEARLY_BLACK, measurements_to_uint8, tiff_bits

_DEEP = re.compile(r"(I|LA|RGB[AaX]?);(12|16)([BLN]?)")
_SIGNIFICANT_BITS = re.compile(rb"\x00\x00\x00[\x01-\x04]sBIT(.)", re.DOTALL)


def load_samples(image: Any, name: str) -> Image.Image:
    """Load a Pillow image, and return it or, if only its low bits are used, an 8-bit copy."""
    tiles = image.tile if image.format in ("PNG", "TIFF") and image.fp else []
    if not (tiles and (layout := _DEEP.fullmatch(_raw_mode(tiles[0])))):
        image.load()
        # Pillow gives neither the depth nor the low bits of these.
        may_be_deep = image.format in ("PPM", "JPEG2000") and image.mode in ("RGB", "RGBA")
        if may_be_deep and 0 < _colour_peak(image) <= NEARLY_BLACK:
            warn(f"{name} is nearly black; if it holds 8-bit or 12-bit data, scale it first.")
        return image
    image.fp.seek(0)
    content = image.fp.read()
    image.load()
    if image.format == "TIFF":
        bits = tiff_bits(int(layout[2]), image.tag_v2.get(ExifTags.Base.MaxSampleValue))
    else:
        declared = _SIGNIFICANT_BITS.search(content, 0, tiles[0].offset)
        bits = min(16, declared[1][0] or 16) if declared else 16

    if layout[1] == "I":
        if bits == 16:
            return image
        values = np.asarray(image)[..., None]
    else:  # Pillow has kept only the high byte of each sample
        if _colour_peak(image) >= (NEARLY_BLACK if bits == 16 else max(NEARLY_BLACK, 2**bits)):
            return image
        values = _colour_samples(content, image.tell(), layout[1], layout[3])
    # PNG asks that samples be scaled up to 16 bits. Those that were are near multiples of a step.
    if image.format == "PNG" and not (values[..., :3] % 2 ** (16 - bits) > 1).any():
        bits = 16

    pixels = measurements_to_uint8(values, name, bits)
    mode = {1: "L", 3: "RGB", 4: "RGBa" if layout[1] == "RGBa" else "RGBA"}[pixels.shape[2]]
    result = Image.frombytes(mode, image.size, pixels.tobytes())
    if (key := image.info.get("transparency")) is not None:
        result.putalpha(Image.fromarray((values != key).any(2)))
    result.info["icc_profile"] = image.info.get("icc_profile")
    return result


def _colour_peak(image: Any) -> int:
    """Of 65535."""
    return int(max(high for _, high in image.getextrema()[:3])) << 8


def _raw_mode(tile: Any) -> str:
    return str(tile.args if isinstance(tile.args, str) else tile.args[0])


def _colour_samples(content: bytes, frame: int, channels: str, order: str) -> np.ndarray:
    """uint16 [H, W, 3 or 4]. Told the wrong byte order, Pillow keeps the low byte instead."""
    if channels == "LA":  # its four bytes pass for the channels of RGBA
        return _decoded(content, frame, "RGBA").view(">u2")[..., [0, 0, 0, 1]]
    is_big = order == "B" or (order == "N" and sys.byteorder == "big")
    modes = (f"{channels.upper()};16{each}" for each in ("BL" if is_big else "LB"))
    high, low = (_decoded(content, frame, mode) for mode in modes)
    return high.astype(np.uint16) << 8 | low


def _decoded(content: bytes, frame: int, raw_mode: str) -> np.ndarray:
    image: Any
    with Image.open(io.BytesIO(content)) as image:
        image.seek(frame)
        image.tile = [
            tile._replace(args=raw_mode if image.format == "PNG" else (raw_mode, *tile.args[1:]))
            for tile in image.tile
        ]
        return np.asarray(image)
