"""Pictures that a plain conversion to 8-bit RGB would leave black or white."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from unghost import UnghostWarning
from unghost.data.images import load_image

pytestmark = pytest.mark.filterwarnings("error::unghost.UnghostWarning")

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3)).astype(np.uint16)


def png(values, bits=None):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width, channels = values.shape
    kind = (0, 4, 2, 6)[channels - 1]
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, kind, 0, 0, 0)]
    chunks += [b"sBIT" + bytes([bits] * channels)] if bits else []
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, [*chunks, b"IDAT" + zlib.compress(rows), b"IEND"])
    )


def tiff(values, bits=None, **options):
    tags = [(281, "H", 1, 2**bits - 1)] if bits else []
    kind = "rgb" if values.shape[2] > 2 else "minisblack"
    if options.get("planarconfig"):
        values = values.transpose(2, 0, 1)
    tifffile.imwrite(
        data := io.BytesIO(), values.squeeze(), photometric=kind, extratags=tags, **options
    )
    return data.getvalue()


def opaque(values, alpha=65535):
    return np.dstack([values, np.full_like(values[..., 0], alpha)])


FILES = {
    "png": png,
    "png with alpha": lambda v, bits=None: png(opaque(v), bits),
    "png with 8-bit alpha": lambda v, bits=None: png(opaque(v, 255), bits),
    "grey png": lambda v, bits=None: png(v[..., :1], bits),
    "grey png with alpha": lambda v, bits=None: png(opaque(v[..., :1]), bits),
    "tiff": tiff,
    "grey tiff": lambda v, bits=None: tiff(v[..., :1], bits),
    "tiff with alpha": lambda v, bits=None: tiff(opaque(v), bits),
    "premultiplied tiff": lambda v, bits=None: tiff(opaque(v), bits, extrasamples=[1]),
    "big-endian tiff": lambda v, bits=None: tiff(v, bits, byteorder=">"),
    "compressed tiff": lambda v, bits=None: tiff(v, bits, compression="zlib", byteorder=">"),
    "tiff in strips": lambda v, bits=None: tiff(v, bits, rowsperstrip=2),
    "planar tiff with alpha": lambda v, bits=None: tiff(opaque(v), bits, planarconfig="separate"),
}


def at_depth(bits):
    return np.rint(RGB * ((2**bits - 1) / 255)).astype(np.uint16)


def picture(kind):
    return RGB[..., [0, 0, 0]] if "grey" in kind else RGB


@pytest.mark.parametrize("bits", [8, 12])
@pytest.mark.parametrize("kind", FILES)
def test_fewer_bits_are_read_right_if_declared_and_else_warn(tmp_path, kind, bits):
    values = at_depth(bits)
    np.testing.assert_array_equal(load_image(FILES[kind](values, bits)), picture(kind))
    (path := tmp_path / "scan").write_bytes(FILES[kind](values))
    peak = values[..., 0].max() if "grey" in kind else values.max()
    with pytest.warns(
        UnghostWarning, match=f"scan' is 16-bit but peaks at {peak}, so it is nearly"
    ):
        load_image(path)


@pytest.mark.parametrize("kind", sorted(FILES.keys() - {"png with 8-bit alpha"}))
def test_full_range_and_black_pictures_are_as_they_are(kind):
    for bits in (None, 12):  # which then tells only of the camera
        np.testing.assert_array_equal(load_image(FILES[kind](at_depth(16), bits)), picture(kind))
    assert not np.asarray(load_image(FILES[kind](RGB * 0))).any()


def test_a_dark_png_that_was_scaled_up_from_its_declared_bits_is_not_brightened():
    with pytest.warns(UnghostWarning, match="nearly black"):
        np.testing.assert_allclose(load_image(png(RGB << 4, 12)), RGB / 16, atol=1)


def test_fewer_bits_in_a_ppm():
    samples = at_depth(12).astype(">u2").tobytes()
    np.testing.assert_array_equal(load_image(b"P6 8 6 4095\n" + samples), RGB)
    with pytest.warns(UnghostWarning, match="nearly black"):
        load_image(b"P6 8 6 65535\n" + samples)


def test_a_pil_image_and_an_array_with_alpha_follow_the_same_rules():
    np.testing.assert_array_equal(load_image(Image.open(io.BytesIO(png(at_depth(12), 12)))), RGB)
    with pytest.warns(UnghostWarning, match="nearly black"):
        load_image(opaque(RGB))


SHAPE = np.zeros((20, 20), bool)
SHAPE[4:16, 8:12] = SHAPE[8:12, 4:16] = True


def logo(ink, behind=255, shape=SHAPE):
    grey = np.where(shape, ink, behind).astype(np.uint8)
    return Image.fromarray(np.dstack([grey] * 3 + [shape * np.uint8(255)]))


@pytest.mark.parametrize(("ink", "behind"), [(255, 255), (255, 0), (245, 245)])
@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF")])
def test_a_white_logo_is_laid_over_black(ink, behind, mode, format):
    logo(ink, behind).convert(mode).save(data := io.BytesIO(), format)
    with pytest.warns(UnghostWarning, match="white on transparency"):
        np.testing.assert_array_equal(np.asarray(load_image(data.getvalue()))[..., 1], SHAPE * ink)


def test_a_spot_of_colour_does_not_hide_that_a_logo_is_white():
    (image := logo(255)).paste("red", (8, 4, 12, 7))
    with pytest.warns(UnghostWarning, match="white on transparency"):
        shown = load_image(image)
    assert [shown.getpixel(at) for at in ((0, 0), (9, 5), (9, 9))] == [
        (0, 0, 0),
        (255, 0, 0),
        (255,) * 3,
    ]


def test_what_shows_on_white_stays_on_white():
    (outlined := logo(0)).paste("white", (9, 5, 11, 15))
    rounded = np.ones((20, 20), bool)
    rounded[0, 0] = False
    (page := logo(255, shape=rounded)).paste("black", (5, 5, 15, 6))
    for image in (logo(0), outlined, page, Image.new("RGBA", (4, 4), "white")):
        assert load_image(image).getpixel((0, 0)) == (255, 255, 255)


def test_a_wholly_transparent_picture_warns():
    with pytest.warns(UnghostWarning, match="transparent throughout"):
        load_image(opaque(RGB, 0).astype(np.uint8))
