"""Opens a picture with Pillow and brings it to 8-bit grey or RGB."""

import io
import warnings
from contextlib import suppress
from functools import cache

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from inferq.tensors import Array
from inferq_models.images import tiff

_COMMON = ("JPEG", "PNG", "GIF", "BMP", "PPM")
# Raster formats only: Pillow would hand EPS to Ghostscript. TGA is last because it has no signature.
_RARER = ("WEBP", "AVIF", "HEIF", "JPEG2000", "ICO", "PSD", "QOI", "PCX", "DDS", "SGI", "TGA")


def open_image(data: bytes, max_pixels: int) -> ImageFile.ImageFile:
    """Reads the header. Pillow's own limit stays on, for icons and frames that hold more than a header says."""
    if Image.MAX_IMAGE_PIXELS is not None and max_pixels > Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max_pixels
    with suppress(UnidentifiedImageError):
        return Image.open(io.BytesIO(data), formats=_COMMON)
    formats = _rarer_formats()
    return tiff.open_tiff(data) if tiff.is_tiff(data) else Image.open(io.BytesIO(data), formats=formats)


@cache
def _rarer_formats() -> list[str]:
    import pi_heif

    Image.init()
    pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    return [name for name in _RARER if name in Image.OPEN]


def orientation(image: Image.Image) -> int:
    """The EXIF orientation, from 1 to 8. Viewers show a picture with broken metadata as it is stored."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:
        return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def flatten(image: Image.Image, data: bytes) -> Image.Image:
    """The loaded picture in mode L or RGB, with transparency laid over white."""
    if image.mode == "F" or image.mode.startswith("I"):
        return _from_deep(image)
    if image.mode == "CMYK":
        return _from_cmyk(image)
    if image.mode == "LAB":
        return image.convert("RGB")
    if image.format == "PNG" and image.mode in ("L", "RGB") and "transparency" in image.info:
        image.info["transparency"] = _colour_key(image.info["transparency"], depth=data[24])
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        white = Image.new("RGB", image.size, "white")
        white.paste(layer, mask=layer)
        return white
    return image if image.mode in ("L", "RGB") else image.convert("L" if image.mode == "1" else "RGB")


def _colour_key(key: int | tuple[int, ...], depth: int) -> int | tuple[int, ...]:
    """Pillow brings a PNG's samples to 8 bits, but not the colour that stands for transparent."""
    if isinstance(key, tuple):
        return tuple(each >> 8 for each in key) if depth == 16 else key
    top = (1 << depth) - 1
    return key * 255 // top if key <= top else key


def _from_deep(image: Image.Image) -> Image.Image:
    samples = np.asarray(image)
    black, white = _range(image, samples)
    grey = np.empty(samples.shape, np.uint8)
    rows = max(1, 2**17 // image.width)
    for top in range(0, image.height, rows):
        band = (np.nan_to_num(samples[top : top + rows].astype(np.float64), posinf=white, neginf=black) - black) * (
            255 / (white - black)
        )
        grey[top : top + rows] = band.clip(0, 255) + 0.5
    if (key := image.info.get("transparency")) is not None:
        grey[samples == key] = 255
    return Image.fromarray(grey)


def _range(image: Image.Image, samples: Array) -> tuple[float, float]:
    """The values of black and white. Floats and signed integers do not state them, so their values decide."""
    if image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I"):
        tags = getattr(image, "tag_v2", {})
        white = 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
        return (white, 0) if tags.get(ExifTags.Base.PhotometricInterpretation) == 0 else (0, white)
    finite = np.isfinite(samples)
    lowest, highest = float(samples.min(initial=0, where=finite)), float(samples.max(initial=0, where=finite))
    for white in (1, 255, 65535):
        # Filters overshoot, so a float picture often strays a little outside its range.
        slack = white / 4 if image.mode == "F" and white < 65535 else 0
        if lowest >= -slack and highest <= white + slack:
            return 0, white
    return lowest, highest


def _from_cmyk(image: Image.Image) -> Image.Image:
    if profile := image.info.get("icc_profile"):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):
            target = ImageCms.createProfile("sRGB")
            if converted := ImageCms.profileToProfile(image, io.BytesIO(profile), target, outputMode="RGB"):
                return converted
    return image.convert("RGB")
