"""Opens TIFF files, and tells them from cameras' raw files, which start alike and lead with a thumbnail."""

import io
import struct
from contextlib import suppress

from PIL import Image, ImageFile, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from inferq_models.images.filetypes import Unsupported

# Pillow's own reader of uncompressed files takes every plane for plain 8-bit samples.
TiffImagePlugin.READ_LIBTIFF = True

_SENSOR_DATA = (32803, 34892)  # a colour filter array, and "linear raw"
_SWAPPED = ("I;16BS", "I;32BS", "F;32BF")  # libtiff gives these in native order, and Pillow would swap them again
_MOST_THUMBNAILS = 8


def is_tiff(data: bytes) -> bool:
    return data[:4] in TiffImagePlugin.PREFIXES


def open_tiff(data: bytes) -> ImageFile.ImageFile:
    """At its first page that is no thumbnail."""
    tags = _first_tags(data)
    is_thumbnail = _is_thumbnail(tags)
    if (
        data.startswith(b"CR\2", 8)
        or Tag.DNGVersion in tags
        or tags.get(Tag.PhotometricInterpretation) in _SENSOR_DATA
        or (Tag.Make in tags and (is_thumbnail or Tag.SubIFDs in tags))
    ):
        raise Unsupported("a camera's raw file")
    if is_thumbnail and Tag.SubIFDs in tags:
        raise Unsupported("a TIFF file whose picture lies behind its thumbnail")
    image = Image.open(io.BytesIO(data), formats=["TIFF"])
    assert isinstance(image, TiffImagePlugin.TiffImageFile)
    if is_thumbnail:
        _pass_thumbnails(image)
    for at, tile in enumerate(image.tile):
        if isinstance(tile.args, tuple) and tile.args[0] in _SWAPPED:
            image.tile[at] = tile._replace(args=(tile.args[0].replace("B", "N"), *tile.args[1:]))
    return image


def _pass_thumbnails(image: TiffImagePlugin.TiffImageFile) -> None:
    with suppress(EOFError):
        for page in range(1, _MOST_THUMBNAILS + 1):
            image.seek(page)
            if not _is_thumbnail(image.tag_v2):
                return
    image.seek(0)


def _is_thumbnail(tags: TiffImagePlugin.ImageFileDirectory_v2) -> bool:
    return tags.get(Tag.NewSubfileType) in (1, 3)


def _first_tags(data: bytes) -> TiffImagePlugin.ImageFileDirectory_v2:
    tags, file = TiffImagePlugin.ImageFileDirectory_v2(), io.BytesIO(data)
    with suppress(struct.error, OverflowError, ValueError):  # Opening says what is wrong with the file.
        tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if b"+" in data[2:4] else 8])
        file.seek(tags.next)
        tags.load(file)
    return tags
