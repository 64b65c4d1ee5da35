import io
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from inferq.errors import InferqError
from inferq_models.images import resize
from tests.models.kit import decode, encode, peak_megabytes, photo

PHOTO = photo()
GREY = np.asarray(PHOTO.convert("L"))
CROP = {"shortest_edge": 64, "crop": (56, 56), "resample": 3}
SMALL_FILES = [encode(PHOTO.resize((24, 18)), kind) for kind in ("JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP")]


def distance(one, other):
    one, other = np.asarray(one), np.asarray(other)
    assert one.shape == other.shape
    return np.abs(one.astype(int) - other).mean()


def resized_then_cropped(image, edge, crop, resample):
    """The plain way, as transformers does it."""
    short, long = sorted(image.size)
    size = (edge, int(edge * long / short))[:: 1 if image.width <= image.height else -1]
    left, top = (size[0] - crop[1]) // 2, (size[1] - crop[0]) // 2
    return image.resize(size, resample).crop((left, top, left + crop[1], top + crop[0]))


def failure(data, **options):
    with pytest.raises(InferqError) as caught:
        decode(data, **options)
    return caught.value


def png(width, height, depth, colour_type, rows, key=None):
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))]
    chunks += [(b"tRNS", key)] if key else []
    chunks += [(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows))), (b"IEND", b"")]
    framed = (len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4) for kind, body in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@given(
    size=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    edge=st.integers(8, 48),
    crop=st.tuples(st.integers(4, 56), st.integers(4, 56)),
    resample=st.sampled_from([1, 2, 3, 5]),
    orientation=st.integers(1, 8),
)
def test_any_geometry_matches_turning_resizing_and_cropping_in_turn(size, edge, crop, resample, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(PHOTO.resize(size), exif=exif, compress_level=0)
    expected = resized_then_cropped(ImageOps.exif_transpose(Image.open(io.BytesIO(data))), edge, crop, resample)
    assert distance(decode(data, shortest_edge=edge, crop=crop, resample=resample), expected) < 0.5


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "WEBP", "AVIF"])
def test_orientation_is_applied_once(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = PHOTO.resize((120, 90))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(encode(stored, exif=exif))))
    data = encode(stored, kind, exif=exif, **({} if kind == "TIFF" else {"quality": 95}))
    assert distance(decode(data, **CROP), resized_then_cropped(upright, 64, (56, 56), 3)) < 4


@pytest.mark.parametrize("size", [(401, 299), (803, 601), (1999, 1501)])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_jpegs_that_shrink_as_they_decode_stay_faithful(size, options, mode):
    data = encode(PHOTO.convert(mode).resize(size), "JPEG", **options)
    expected = resized_then_cropped(Image.open(io.BytesIO(data)).convert("RGB"), 64, (56, 56), 3)
    assert distance(decode(data, **CROP), expected) < 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_pillow_stands_in_for_the_simd_resizer(monkeypatch, kind):
    data = encode(PHOTO, kind)
    fast = decode(data, **CROP)
    monkeypatch.setattr(resize, "_local", None)
    assert distance(decode(data, **CROP), fast) < 0.5


@pytest.mark.parametrize(
    ("samples", "kind"),
    [
        (GREY.astype(np.uint16) * 257, "PNG"),
        (GREY.astype(np.uint16) * 257, "TIFF"),
        ((GREY.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
        (GREY.astype(np.uint16) * 257, "PPM"),
        (GREY.astype(np.int32) * 257, "TIFF"),
        (GREY.astype(np.float32) / 255, "TIFF"),
        (GREY.astype(np.float32), "TIFF"),
    ],
)
def test_deep_samples_are_scaled(samples, kind):
    assert distance(decode(encode(Image.fromarray(samples), kind)), np.dstack([GREY] * 3)) == 0


def test_floats_of_no_usual_range_are_stretched():
    samples = np.array([[-1000, np.inf, 3000, -200]], np.float32)
    assert decode(encode(Image.fromarray(samples), "TIFF"))[0, :, 0].tolist() == [0, 255, 255, 51]


@pytest.mark.parametrize(
    "data",
    [
        encode(Image.frombytes("RGBA", (2, 1), bytes([0, 0, 0, 0, 0, 0, 0, 255]))),
        encode(Image.frombytes("LA", (2, 1), bytes([0, 0, 0, 255]))),
        encode(Image.frombytes("LA", (2, 1), bytes([0, 0, 0, 255])).convert("RGBA").convert("PA"), "TIFF"),
        encode(Image.frombytes("P", (2, 1), bytes([1, 0])), "GIF", transparency=1, palette=bytes(6), optimize=False),
        png(2, 1, 2, 0, [bytes([0b0100_0000])], key=b"\0\x01"),
        png(2, 1, 4, 0, [b"\x70"], key=b"\0\x07"),
        png(2, 1, 8, 0, [b"\x07\0"], key=b"\0\x07"),
        png(2, 1, 16, 0, [b"\x12\x34\0\0"], key=b"\x12\x34"),
        png(2, 1, 8, 2, [b"\1\2\3\0\0\0"], key=b"\0\1\0\2\0\3"),
        png(2, 1, 16, 2, [b"\x12\x34" * 3 + bytes(6)], key=b"\x12\x34" * 3),
    ],
    ids=["RGBA", "LA", "PA", "GIF", "grey2", "grey4", "grey8", "grey16", "rgb8", "rgb16"],
)
def test_transparency_lies_over_white(data):
    assert decode(data).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_gives_its_first_frame(kind):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    assert distance(decode(encode(first, kind, save_all=True, append_images=[second], lossless=True)), first) == 0


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_goes_by_its_profile(kind):
    # A press on which only the black ink shows: a table from the 16 corners of CMYK to Lab.
    ramp, identity = bytes(range(256)), struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + identity + ramp * 4
    table += bytes([255, 128, 128, 0, 128, 128]) * 8 + ramp * 3
    header = (144 + len(table)).to_bytes(4) + bytes(4) + b"\2\x10\0\0prtrCMYKLab " + bytes(12) + b"acsp"
    profile = header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    assert decode(encode(cyan, kind))[0, 0].tolist() == [0, 255, 255]
    assert decode(encode(cyan, kind, icc_profile=profile)).min() > 250


def test_a_broken_cmyk_profile_is_passed_over():
    assert distance(decode(encode(PHOTO.convert("CMYK"), "TIFF", icc_profile=b"nonsense")), PHOTO) == 0


def test_harmless_oddities_of_a_jpeg_are_accepted():
    data = encode(PHOTO, "JPEG")
    for odd in (
        data + b"trailer\xff\xda",
        data[:-2] + bytes(40) + data[-2:],
        data.replace(b"\xff\xdb", b"??\xff\xdb", 1),
    ):
        assert distance(decode(odd), decode(data)) < 0.5


@pytest.mark.parametrize("ending", [b"", bytes(100_000), b"\xff\xd9"], ids=["cut", "zeros", "closed"])
@pytest.mark.parametrize(("mode", "progressive"), [("RGB", False), ("RGB", True), ("L", False), ("CMYK", False)])
def test_half_a_jpeg_is_refused(mode, progressive, ending):
    data = encode(PHOTO.convert(mode), "JPEG", progressive=progressive)
    error = failure(data[: len(data) // 2] + ending, **CROP)
    assert error.code == "bad_image"
    assert "truncated or damaged JPEG" in error.message


@pytest.mark.parametrize("kind", ["PNG", "GIF", "WEBP", "TIFF", "BMP", "AVIF"])
def test_half_of_any_other_image_is_refused(kind):
    data = encode(PHOTO, kind)
    assert f"truncated or damaged {kind}".lower() in failure(data[: len(data) // 2]).message.lower()


@pytest.mark.parametrize("level", [0, 6])
def test_a_png_that_ends_in_zeros_is_refused(level):
    data = encode(PHOTO.resize((100, 75)), compress_level=level)
    assert failure(data[: len(data) // 2].ljust(len(data), b"\0")).code == "bad_image"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html><svg></svg>", "HTML page"),
        (b'<?xml version="1.0"?>\n<svg xmlns="x"/>', "SVG"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "XML"),
        (b'{"error": "expired"}', "JSON"),
        (encode(PHOTO, "PDF"), "PDF"),
        (encode(PHOTO, "EPS"), "PostScript"),
        (b"PK\x03\x04" + bytes(40), "zip"),
        (b"\0\0\0\x18ftypmp42" + bytes(40), "video"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"Not found", "text"),
        (bytes(5000), "zeros"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named_for_what_they_are(data, words):
    error = failure(data)
    assert error.code == "bad_image"
    assert error.message.startswith("it is ")
    assert words in error.message


def test_the_pixel_limit_is_applied_before_decoding():
    assert "900 megapixels" in failure(png(30_000, 30_000, 1, 0, [])).message
    for kind in ("JPEG", "PNG"):
        assert failure(encode(PHOTO, kind), max_pixels=400 * 300 - 1).code == "too_large"
        assert decode(encode(PHOTO, kind), max_pixels=400 * 300).shape == (300, 400, 3)


def test_a_strip_is_not_enlarged_without_bound():
    assert failure(encode(Image.new("L", (5000, 1))), shortest_edge=224).code == "too_large"


def test_strips_take_little_memory():
    script = """
import io
from PIL import Image
from inferq.specs import Preprocess
from inferq_models.images.pixels import to_pixels
for size in (1, 1_000_000), (1_000_000, 1):
    Image.new("RGB", size, "red").save(file := io.BytesIO(), "PNG")
    for steps in Preprocess(size=(224, 224)), Preprocess(shortest_edge=256, crop=(224, 224)):
        assert (to_pixels(file.getvalue(), steps, max_pixels=10**8, name="") == (255, 0, 0)).all()
"""
    assert peak_megabytes(script) < 200


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.sampled_from(SMALL_FILES), st.data())
def test_damage_gives_pixels_or_an_inferq_error(original, data):
    damaged = bytearray(original)
    for _ in range(3):
        damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    try:
        assert decode(bytes(damaged), max_pixels=10**6, **CROP).shape == (56, 56, 3)
    except InferqError as error:
        assert error.code in ("bad_image", "too_large")


def test_threads_do_not_disturb_each_other():
    files = [encode(PHOTO.rotate(angle), kind) for angle in range(0, 80, 10) for kind in ("JPEG", "BMP")]
    expected = [decode(each, **CROP) for each in files]
    with ThreadPoolExecutor(8) as pool:
        assert np.array_equal(list(pool.map(lambda each: decode(each, **CROP), files * 5)), expected * 5)


def test_what_a_worker_imports_is_light():
    script = (
        "import sys, inferq_models.images.pixels, inferq_models.runtime.pooling, inferq_models.upload.gather;"
        "import inferq_models.runtime.runner;"
        "assert not {'onnx', 'tritonclient', 'huggingface_hub', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
