import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms

from unghost._utils.errors import UnghostError, UnghostWarning
from unghost.data.images import MAX_PIXELS, load_image

pytestmark = pytest.mark.filterwarnings("error::unghost._utils.errors.UnghostWarning")

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
GREY = RGB[..., 0]
GREY_AS_RGB = np.stack([GREY] * 3, axis=-1)


def pixels(image):
    result = load_image(image)
    assert result.mode == "RGB"
    return np.asarray(result)


def encoded(image, format, **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        buffer, format, **options
    )
    return buffer.getvalue()


def orientation(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


@pytest.mark.parametrize("format", ["PNG", "TIFF", "BMP", "WEBP"])
def test_reads_by_content_whatever_the_name(tmp_path, format):
    path = tmp_path / "été à Paris.JPG"
    path.write_bytes(encoded(RGB, format, lossless=True))
    for given in (path, str(path), path.read_bytes()):
        np.testing.assert_array_equal(pixels(given), RGB)


def test_result_outlives_its_file(tmp_path):
    path = tmp_path / "a.bmp"
    path.write_bytes(encoded(GREY, "BMP"))
    result = load_image(path)
    path.write_bytes(b"")
    np.testing.assert_array_equal(result, GREY_AS_RGB)


STORED = {
    1: RGB,
    2: RGB[:, ::-1],
    3: RGB[::-1, ::-1],
    4: RGB[::-1],
    5: RGB.swapaxes(0, 1),
    6: np.rot90(RGB),
    7: RGB[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(RGB, -1),
}


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("tag", STORED)
def test_exif_orientation_is_applied_once(tag, format):
    data = encoded(STORED[tag].copy(), format, exif=orientation(tag), lossless=True)
    np.testing.assert_array_equal(pixels(data), RGB)
    np.testing.assert_array_equal(pixels(load_image(data)), RGB)
    opened = Image.open(io.BytesIO(data))
    for _ in range(2):
        np.testing.assert_array_equal(pixels(opened), RGB)


def test_rotated_jpeg_leaves_the_callers_image_alone():
    mine = Image.open(io.BytesIO(encoded(RGB, "JPEG", exif=orientation(6))))
    assert load_image(mine).size == (6, 8)
    assert (mine.size, mine.getexif()[0x0112]) == ((8, 6), 6)


def test_result_shares_no_memory_with_the_input():
    mine = Image.fromarray(RGB)
    load_image(mine).paste("red", (0, 0, 8, 6))
    np.testing.assert_array_equal(mine, RGB)


def test_broken_exif_is_ignored():
    np.testing.assert_array_equal(pixels(encoded(RGB, "PNG", exif=b"Exif\0\0rubbish!")), RGB)


@pytest.mark.parametrize(
    ("mode", "stored", "shown"),
    [
        ("1", 1, (255, 255, 255)),
        ("L", 70, (70, 70, 70)),
        ("LA", (0, 51), (204, 204, 204)),
        ("La", (0, 51), (204, 204, 204)),
        ("RGBA", (255, 0, 0, 0), (255, 255, 255)),
        ("RGBA", (255, 0, 0, 51), (255, 204, 204)),
        ("RGBa", (51, 0, 0, 51), (255, 204, 204)),
        ("RGBX", (1, 2, 3, 0), (1, 2, 3)),
        ("CMYK", (255, 0, 0, 0), (0, 255, 255)),
        ("YCbCr", (90, 128, 128), (90, 90, 90)),
        ("HSV", (0, 255, 255), (255, 0, 0)),
        ("LAB", (255, 128, 128), (255, 255, 255)),
        ("I", 200, (200, 200, 200)),
        ("I", 100 * 257, (100, 100, 100)),
        ("F", 0.2, (51, 51, 51)),
    ],
)
def test_modes(mode, stored, shown):
    np.testing.assert_allclose(pixels(Image.new(mode, (2, 2), stored))[0, 0], shown, atol=1)


def test_cmyk_jpeg():
    data = encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")
    np.testing.assert_allclose(pixels(data)[0, 0], (255, 0, 0), atol=2)


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_palette_with_a_transparent_entry(format):
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([255, 0, 0, 0, 0, 255])
    assert pixels(encoded(image, format, transparency=1)).tolist() == [[[255, 0, 0], [255] * 3]]


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "TIFF"])
def test_first_frame(format):
    first, second = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    data = encoded(first, format, save_all=True, append_images=[second], lossless=True)
    assert pixels(data)[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize(
    ("format", "values"),
    [
        ("PNG", GREY.astype(np.uint16) * 257),
        ("TIFF", GREY.astype(np.uint16) * 257),
        ("TIFF", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("TIFF", GREY.astype(np.float32) / 255),
        ("TIFF", GREY.astype(np.float32)),
    ],
)
def test_deep_greys_are_scaled_not_clipped(format, values):
    np.testing.assert_array_equal(pixels(encoded(values, format)), GREY_AS_RGB)


@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize("values", [RGB.astype(np.uint16) * 257, RGB.astype(np.float32) / 255])
def test_deep_colour_tiff(tmp_path, values, planar):
    stored = values if planar == "contig" else values.transpose(2, 0, 1)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", planarconfig=planar)
    np.testing.assert_array_equal(pixels(tmp_path / "a.tif"), RGB)


def test_double_tiff_is_turned_upright(tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif", STORED[6] / 255, photometric="rgb", extratags=[(0x0112, "H", 1, 6)]
    )
    np.testing.assert_array_equal(pixels(tmp_path / "a.tif"), RGB)


def test_measurements_are_stretched_with_a_warning():
    data = encoded(np.array([[-1000, -600, 1000]], np.float32), "TIFF")
    with pytest.warns(UnghostWarning, match="stretched"):
        assert pixels(data)[0, :, 0].tolist() == [0, 51, 255]


def test_no_data_pixels_in_a_file_warn():
    with pytest.warns(UnghostWarning, match="NaN"):
        shown = pixels(encoded(np.array([[np.nan, 0, 1]], np.float32), "TIFF"))
    assert shown[0, :, 0].tolist() == [0, 0, 255]


@pytest.mark.parametrize("wrap", [np.asarray, lambda a: encoded(a, "PNG")])
def test_shallow_data_in_16_bits_warns(wrap):
    with pytest.warns(UnghostWarning, match="nearly black"):
        load_image(wrap(GREY.astype(np.uint16)))


def test_icc_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # sRGB with the red and blue primaries exchanged.
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    for profile, shown in ((srgb, RGB), (swapped, RGB[..., ::-1])):
        np.testing.assert_allclose(pixels(encoded(RGB, "PNG", icc_profile=profile)), shown, atol=1)


def test_broken_icc_profile_warns():
    with pytest.warns(UnghostWarning, match="colour profile"):
        np.testing.assert_array_equal(pixels(encoded(RGB, "PNG", icc_profile=b"rubbish")), RGB)


CHW = torch.from_numpy(RGB).permute(2, 0, 1)


@pytest.mark.parametrize(
    "given",
    [
        RGB,
        RGB[None],
        RGB.transpose(2, 0, 1),
        RGB[..., ::-1].copy()[..., ::-1],
        RGB.astype(np.int64),
        RGB.astype(np.uint16) * 257,
        RGB / 255,
        RGB.astype(np.float32),
        np.dstack([RGB, np.full_like(GREY, 255)]),
        CHW,
        CHW[None],
        torch.from_numpy(RGB),
        (CHW / 255).requires_grad_(),
        (CHW / 255).half(),
        CHW.bfloat16(),
    ],
)
def test_arrays_and_tensors(given):
    before = given.clone() if isinstance(given, torch.Tensor) else given.copy()
    np.testing.assert_array_equal(pixels(given), RGB)
    assert (given == before).all()


@pytest.mark.parametrize("given", [GREY, GREY[None], GREY[..., None], GREY[None, None]])
def test_grey_arrays(given):
    np.testing.assert_array_equal(pixels(given), GREY_AS_RGB)


def test_bool_array():
    assert pixels(np.array([[True, False]]))[0, :, 0].tolist() == [255, 0]


def test_ambiguous_layout_follows_the_librarys_convention():
    assert load_image(np.zeros((3, 5, 4), np.uint8)).size == (5, 3)
    assert load_image(torch.zeros(3, 5, 4)).size == (4, 5)


def test_resampling_overshoot_is_clipped():
    assert pixels(np.array([[-0.04, 0.2, 1.06]]))[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.full((5, 5), np.nan), "NaN"),
        (np.full((5, 5), np.inf), "infinity"),
        (np.zeros((0, 5, 3)), "empty"),
        (RGB / 127.5 - 1, "normalised"),
        ((RGB / 255 - 0.45) / 0.23, "normalised"),
        (RGB * 100.0, "scale it"),
        (RGB.astype(np.int32) * 100, "scale it"),
        (np.zeros((2, 3, 5, 5)), "batch of 2"),
        (np.zeros((5, 5, 5)), "shape"),
        (np.zeros(5), "shape"),
        (np.zeros((5, 5), complex), "complex"),
        (torch.zeros(3, 5, 5, device="meta"), "no readable pixels"),
        (torch.zeros(3, 5, 5).to_sparse(), "no readable pixels"),
        (np.broadcast_to(np.uint8(0), (10_000, 10_000)), "limit"),
        (Image.new("RGB", (0, 4)), "empty"),
        (b"", "not an image"),
        (None, "NoneType"),
        (["a.png"], "list"),
        ("https://example.invalid/a.png", "download it first"),
        ("a\0b", "cannot be opened"),
        ("two\nlines.png", "does not exist"),
    ],
)
def test_bad_input_gets_one_line(given, message):
    with pytest.raises(UnghostError, match=message) as caught:
        load_image(given)
    assert "\n" not in str(caught.value)


def png_header(side):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT")


NOISE = np.random.default_rng(1).integers(0, 256, (64, 64, 3), dtype=np.uint8)
BAD_FILES = {
    "cut jpeg": (encoded(NOISE, "JPEG")[:1500], "truncated"),
    "cut png": (encoded(NOISE, "PNG")[:1500], "truncated"),
    "cut tiff": (encoded(NOISE, "TIFF")[:1500], "truncated"),
    "cut webp": (encoded(NOISE, "WEBP")[:1500], "truncated"),
    "html": (b"<html>404</html>", "not an image"),
    "postscript": (encoded(RGB, "EPS"), "PostScript"),
    "large": (png_header(9_000), f"{MAX_PIXELS:,} pixels"),
    "huge": (png_header(100_000), f"{MAX_PIXELS:,} pixels"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_bad_file_is_named(tmp_path, case):
    data, message = BAD_FILES[case]
    (tmp_path / "photo.jpg").write_bytes(data)
    limit = Image.MAX_IMAGE_PIXELS
    with pytest.raises(UnghostError, match=rf"photo\.jpg' .*{message}"):
        load_image(tmp_path / "photo.jpg")
    assert limit == Image.MAX_IMAGE_PIXELS


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(UnghostError, match=r"gone\.png' does not exist"):
        load_image(tmp_path / "gone.png")
    with pytest.raises(UnghostError, match="is a folder"):
        load_image(tmp_path)


def test_closed_pil_image():
    image = Image.open(io.BytesIO(encoded(RGB, "PNG")))
    image.close()
    with pytest.raises(UnghostError, match="closed"):
        load_image(image)


def test_does_not_import_torch():
    code = "import sys, unghost.data.images; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
