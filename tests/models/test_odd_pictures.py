"""Whole pictures with faulty trimmings, and files that would be misread."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from inferq.errors import InferqError
from inferq.specs import Preprocess
from inferq_models.images import pixels
from tests.models.kit import decode, encode, photo
from tests.models.test_images import distance, failure

PHOTO = photo().resize((96, 72))
RGB = np.asarray(PHOTO)
JPEGS = {
    "baseline": encode(PHOTO, "JPEG"),
    "progressive": encode(PHOTO, "JPEG", progressive=True),
    "restarts": encode(PHOTO, "JPEG", restart_marker_rows=1, optimize=True),
    "grey": encode(PHOTO.convert("L"), "JPEG"),
    "cmyk": encode(PHOTO.convert("CMYK"), "JPEG"),
}


def chunk(kind, body):
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def tiff(samples, **options):
    tifffile.imwrite(buffer := io.BytesIO(), samples, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("ending", [b"", b"\xff", bytes(5000)], ids=["none", "half", "zeros"])
@pytest.mark.parametrize("data", JPEGS.values(), ids=JPEGS)
def test_a_jpeg_needs_no_end_marker(data, ending):
    assert np.array_equal(decode(data[:-2] + ending), decode(data))
    boxed = [pixels.decode(each, Preprocess(), 10**6, "", None, (9, 9, 40, 40)) for each in (data[:-2] + ending, data)]
    assert np.array_equal(boxed[0].pixels, boxed[1].pixels)


@given(st.sampled_from([*JPEGS.values(), encode(PHOTO), encode(PHOTO, "WEBP", xmp=b"x" * 999)]), st.data())
def test_a_cut_file_is_refused_or_has_all_its_pixels(whole, data):
    scans = [at for at in range(len(whole)) if whole[at : at + 2] in (b"\xff\xda", b"\xff\xc4", b"\xff\xd3")]
    cut = data.draw(
        st.integers(0, len(whole)) | st.integers(len(whole) - 20, len(whole)) | st.sampled_from([1, *scans])
    )
    ending = data.draw(st.sampled_from([b"", bytes(len(whole) - cut)])) if whole[0] != ord("R") else b""
    try:
        assert distance(decode(whole[:cut] + ending), decode(whole)) < 0.02
    except InferqError as error:
        assert error.code == "bad_image"


def test_a_progressive_jpeg_without_its_last_scan_is_refused():
    data = JPEGS["progressive"]
    assert "ends before the picture does" in failure(data[: data.rindex(b"\xff\xc4")]).message


@pytest.mark.parametrize(
    "change",
    [
        lambda png: png[:-12],
        lambda png: png[:-15],
        lambda png: png[:-12] + bytes(999),
        lambda png: png[:-12] + chunk(b"tEXt", b"a\0" + b"b" * 99)[:40],
        lambda png: png[:33] + chunk(b"zTXt", b"xmp\0\0" + zlib.compress(bytes(5 << 20))) + png[33:],
        lambda png: png[:-12] + chunk(b"iTXt", b"xmp\0\1\0\0\0" + zlib.compress(bytes(5 << 20))) + png[-12:],
        lambda png: png[:33] + chunk(b"iCCP", b"p\0\0" + zlib.compress(bytes(5 << 20))) + png[33:],
        lambda png: png[:33] + chunk(b"tEXt", b"a\0b")[:-1] + b"?" + png[33:],
        lambda png: png[:33] + chunk(b"pHYs", b"\1") + png[33:],
    ],
)
def test_a_png_is_whole_whatever_its_trimmings(change):
    assert np.array_equal(decode(change(encode(PHOTO))), RGB)


@pytest.mark.parametrize(
    "segments",
    [
        [(0xE1, b"http://ns.adobe.com/xmp/extension/\0" + bytes(65_000))] * 60,
        [(0xE1, b"Exif\0\0MM\0*\xff\xff\xff\xff")],
        [(0xE1, b"Exif\0\0"), (0xE2, b"ICC_PROFILE\0")],
        [(0xE1, b"Exif\0\0"), (0xE2, b"MPF\0II*\0\x08")],
        [(0xE1, b"Exif\0\0"), (0xED, b"Photoshop 3.0\08BIM\x04\x04")],
        [(0xE1, b"Exif\0\0"), (0xE0, b"JFIF\0")],
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_jpeg_is_whole_whatever_its_metadata(segments):
    data = JPEGS["baseline"]
    added = b"".join(bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body for marker, body in segments)
    assert distance(decode(data[:2] + added + data[2:]), decode(data)) < 0.5


def test_other_formats_may_lose_their_tail():
    webp, gif = encode(PHOTO, "WEBP", xmp=b"x" * 999), encode(PHOTO, "GIF")
    assert np.array_equal(decode(webp[:-500]), decode(webp))
    assert np.array_equal(decode(gif[:-1]), decode(gif))


@pytest.mark.parametrize("layout", [{}, {"rowsperstrip": 7}, {"tile": (16, 32)}, {"compression": "zlib"}], ids=str)
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int16, np.float32])
def test_a_tiff_is_read_rightly_in_any_layout(dtype, order, layout):
    scale = {np.uint16: 257, np.float32: 1 / 255}.get(dtype, 1)
    deep, options = (RGB.astype(dtype) * scale).astype(dtype), {"byteorder": order, **layout}
    assert np.array_equal(decode(tiff(deep[..., 0], **options)), RGB[..., [0, 0, 0]])
    if dtype in (np.uint8, np.uint16):
        opaque = np.dstack([deep, np.full(RGB.shape[:2], np.iinfo(dtype).max, dtype)])
        for samples in (deep, opaque):
            planes = tiff(samples.transpose(2, 0, 1), photometric="rgb", planarconfig="separate", **options)
            assert np.array_equal(decode(planes), RGB)
            assert np.array_equal(decode(tiff(samples, photometric="rgb", **options)), RGB)


def test_a_raw_file_is_never_embedded_from_its_thumbnail():
    def with_thumbnail(*tags, subifds=0):
        with tifffile.TiffWriter(buffer := io.BytesIO()) as file:
            file.write(RGB[::8, ::8], subfiletype=1, subifds=subifds, extratags=tags)
            file.write(RGB[..., 0], photometric="cfa") if subifds else file.write(RGB)
        return buffer.getvalue()

    make, dng = (271, "s", 0, "A camera"), (50706, "B", 4, (1, 4, 0, 0))
    plain = tiff(RGB)
    cr2 = b"II*\0" + len(plain).to_bytes(4, "little") + b"CR\2\0" + plain[12:] + plain[8:400]
    for data in (with_thumbnail(make, subifds=1), with_thumbnail(dng, subifds=1), cr2):
        assert "camera's raw file" in failure(data).message
    assert "behind its thumbnail" in failure(with_thumbnail(subifds=1)).message
    assert np.array_equal(decode(with_thumbnail()), RGB)
    assert np.array_equal(decode(tiff(RGB, extratags=[make])), RGB)


def with_crop_box(avif, *numbers):
    """Adds the property to a file of one picture, as Pillow writes it."""
    data, clap = bytearray(avif), struct.pack(">I4s4IiIiI", 40, b"clap", *numbers)
    at = {name: data.index(name) - 4 for name in (b"meta", b"iloc", b"iprp", b"ipco", b"ipma", b"ispe")}

    def add(place, more):
        data[place : place + 4] = (int.from_bytes(data[place : place + 4]) + more).to_bytes(4)

    count, place = 0, at[b"ipco"] + 8
    while place < at[b"ipma"]:
        count, place = count + 1, place + int.from_bytes(data[place : place + 4])
    for name, more in {b"meta": 41, b"iprp": 41, b"ipco": 40, b"ipma": 1}.items():
        add(at[name], more)
    for item in range(data[at[b"iloc"] + 15]):
        add(at[b"iloc"] + 22 + 14 * item, 41)
    data[at[b"ipma"] + 18] += 1
    data.insert(at[b"ipma"] + 19 + 4, 0x80 | count + 1)
    return bytes(data[: at[b"ipma"]] + clap + data[at[b"ipma"] :])


@pytest.mark.parametrize("orientation", [1, 6])
def test_an_avif_is_cropped_and_then_turned(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    cropped = with_crop_box(encode(PHOTO, "AVIF", exif=exif), 40, 1, 30, 1, -20, 1, 6, 2)
    expected = decode(encode(PHOTO, "AVIF"))[24:54, 8:48]
    assert np.array_equal(decode(cropped), np.rot90(expected, -(orientation == 6)))


@pytest.mark.parametrize("bits", [4, 8, 12])
def test_a_lossless_jpeg_is_read_only_at_eight_bits(bits):
    """Every difference is 0, so the picture is mid-grey."""
    segments = {0xC3: bytes([bits, 0, 8, 0, 8, 1, 1, 0x11, 0]), 0xC4: b"\0\1" + bytes(16), 0xDA: b"\1\1\0\1\0\0"}
    head = b"".join(bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body for marker, body in segments.items())
    data = b"\xff\xd8" + head + bytes(8) + b"\xff\xd9"
    assert (decode(data) == 128).all() if bits == 8 else f"{bits}-bit samples" in failure(data).message


def test_the_shared_inputs(shared):
    found = {path.stem: path.read_bytes() for path in (shared / "inputs").iterdir() if path.is_file()}
    assert distance(decode(found["planar16"], size=(32, 32)), decode(found["reference"], size=(32, 32))) < 2
    assert all(decode(found[name]).std() > 10 for name in ("no-end-marker", "big-xmp"))
