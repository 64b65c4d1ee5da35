"""The most memory that decoding a picture takes, in bytes, judged by its header.

The figures are measured peaks, rounded up. tests/models/test_footprint.py holds them to the real decoders.
"""

import io
import math
import struct
from contextlib import suppress

from PIL import ExifTags, IcoImagePlugin, Image

from inferq_models.images import jpeg, pillow
from inferq_models.images.geometry import Window

_PNG = b"\x89PNG"
_OVERHEAD = 8 << 20
_CODE_BLOCK = 450  # OpenJPEG's record of one


def of_opening(data: bytes) -> int:
    """Pillow decodes an icon, and paints the background of an animation, as it reads the header."""
    with suppress(struct.error, IndexError, SyntaxError):  # Opening says what is wrong with the file.
        if data.startswith(_PNG):
            return 4 * _png_pixels(data) if _is_animated(data) else 0
        if data.startswith(b"GIF8"):
            return _gif_pixels(data)
        if data.startswith(b"\0\0\1\0"):
            frame = data[IcoImagePlugin.IcoFile(io.BytesIO(data)).entry[0].offset :]
            if frame.startswith(_PNG):
                return 8 * _png_pixels(frame)
            size = struct.unpack_from("<HH" if frame[0] == 12 else "<ii", frame, 4)
            return 5 * abs(math.prod(size))
    return 0


def _is_animated(png: bytes) -> bool:
    at = 8
    while (kind := png[at + 4 : at + 8]) not in (b"acTL", b"fcTL", b"IDAT", b""):
        at += 12 + int.from_bytes(png[at : at + 4])
    return kind.endswith(b"cTL")


def _png_pixels(data: bytes) -> int:
    return int(math.prod(struct.unpack_from(">II", data, data.find(b"IHDR") + 4)))


def _gif_pixels(data: bytes) -> int:
    """Of the first frame, which may be larger than the file says it is."""
    at = 13 + (6 << (data[10] & 7) if data[10] & 0x80 else 0)
    while data[at] != ord(","):
        if data[at] == ord("!"):
            at += 2
            while data[at]:
                at += data[at] + 1
        at += 1
    return int(math.prod(struct.unpack_from("<HH", data, at + 5)))


def of_jpeg(found: jpeg.Header, window: Window, shrink: int) -> int:
    height, width = math.ceil(found.height / shrink), math.ceil(found.width / shrink)
    # Two bytes for each coefficient, at the full size whatever the scale.
    held = int(2 * found.held_samples * found.height * found.width)
    return held + (2 * found.channels + 4) * height * width + _of_resizing(height, width, window)


def of_image(image: Image.Image, data: bytes, window: Window) -> int:
    pixels = image.height * image.width
    stored = 1 if image.mode in ("1", "L", "P") else 2 if image.mode.startswith("I;16") else 4
    if image.mode == "F" or image.mode.startswith("I"):
        flattening = 2 * stored + 1
    elif image.has_transparency_data:
        flattening = 4 if image.mode == "RGBA" else 8
    else:
        flattening = {"L": 0, "RGB": 0, "1": 1}.get(image.mode, 4)
    working = max(_of_decoder(image, data, stored), flattening * pixels + of_opening(data))
    return stored * pixels + working + _of_resizing(image.height, image.width, window)


def _of_decoder(image: Image.Image, data: bytes, stored: int) -> int:
    pixels, bands = image.height * image.width, len(image.getbands())
    match image.format:
        case "JPEG" | "MPO":
            return 2 * bands * pixels
        case "WEBP":
            return 12 * pixels + 2 * len(data)
        case "AVIF" | "HEIF":
            return (5 if _is_deep(image, data) else 3) * max(bands, 3) * pixels + 2 * len(data)
        case "TIFF":
            return _of_tiff(image, stored) + len(data)
        case "JPEG2000":
            return _of_jpeg2000(data, pixels, bands) + len(data)
        case "PNG" | "GIF" | "PCX" | "TGA":
            return 0
    return 2 * stored * pixels  # Some of the rarer decoders gather all samples before they store any.


def _is_deep(image: Image.Image, data: bytes) -> bool:
    if image.format == "HEIF":
        return bool(image.info.get("bit_depth", 16) > 8)
    at = data.find(b"av1C")
    return at < 0 or any(flags & 0x40 for flags in data[at + 6 : at + 7])


def _of_tiff(image: Image.Image, stored: int) -> int:
    """libtiff decodes a strip or a tile at a time, which may be the whole picture. Turning it makes a copy."""
    tags, tag = getattr(image, "tag_v2", {}), ExifTags.Base
    rows = tags.get(tag.TileLength) or min(tags.get(tag.RowsPerStrip) or math.inf, tags[tag.ImageLength])
    columns = tags.get(tag.TileWidth) or tags[tag.ImageWidth]
    depth = max(stored, tags.get(tag.SamplesPerPixel, 1) * max(tags.get(tag.BitsPerSample, (8,))) // 8)
    turned = pillow.orientation(image) != 1
    return int(rows * columns * depth) + turned * stored * image.height * image.width


def _of_jpeg2000(data: bytes, pixels: int, bands: int) -> int:
    """OpenJPEG decodes a tile at a time, which may be the whole picture, into 32-bit samples."""
    start = data.index(b"\xff\x4f\xff\x51")
    tile = min(pixels, math.prod(struct.unpack_from(">II", data, start + 24)))
    style = data.index(b"\xff\x52", start + 4 + int.from_bytes(data[start + 4 : start + 6]))
    block = 16 << sum(data[style + 10 : style + 12])
    sample = 6 if data[start + 42] & 0x7F > 7 else 5
    return int(bands * tile * (sample + _CODE_BLOCK / block))


def _of_resizing(height: int, width: int, window: Window) -> int:
    """The result with its copies, the picture after the first of two passes, and the filters' weights."""
    rows, columns = window.rows.length, window.columns.length
    halfway = min(height * columns, max(height * width, 16 * rows * columns))
    return 16 * rows * columns + 4 * halfway + 12 * (height + width) + _OVERHEAD
