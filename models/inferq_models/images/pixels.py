"""From the bytes of an image file to the pixels that a model sees."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from PIL import Image, UnidentifiedImageError

from inferq.display import printable
from inferq.errors import InferqError
from inferq.specs import Preprocess
from inferq.tensors import Array
from inferq_models.images import avif, filetypes, footprint, geometry, jpeg, pillow, trimmings
from inferq_models.images.geometry import Region
from inferq_models.images.resize import resize

_HUGE_BYTES = 256 << 20
_LARGEST_RESULT = 4096 * 4096
_one_huge_picture = threading.Lock()


class NeedsMemory(Exception):
    """Decoding would take `count` bytes, which is more than the caller allowed."""

    def __init__(self, count: int) -> None:
        self.count = count


class Decoded(NamedTuple):
    """`region` is the part of the upright picture that the pixels show."""

    pixels: Array
    region: Region


def to_pixels(
    data: bytes, preprocess: Preprocess, *, max_pixels: int, name: str, max_bytes: int | None = None
) -> Array:
    """The picture upright, resized and cropped: uint8 RGB of shape (height, width, 3), perhaps read-only.

    Rather than take more memory than `max_bytes`, it raises NeedsMemory.
    """
    return decode(data, preprocess, max_pixels, name, max_bytes).pixels


def decode(
    data: bytes, preprocess: Preprocess, max_pixels: int, name: str, max_bytes: int | None, box: Region | None = None
) -> Decoded:
    """Like `to_pixels`. With a `box`, that part of the upright picture stands for the whole."""
    try:
        return _despite_trimmings(data, lambda file: _from_file(file, preprocess, max_pixels, name, max_bytes, box))
    except InferqError, NeedsMemory:
        raise
    except filetypes.Unsupported as kind:
        raise InferqError("bad_image", f"{name} {kind.explained()}") from None
    except Image.DecompressionBombError as error:
        size = str(error).partition("(")[2].partition(" ")[0]
        raise _too_large(name, f"{int(size) / 1e6:.4g} megapixels", max_pixels) from None
    except MemoryError:
        raise InferqError("too_large", f"{name} does not fit in the worker's memory. Scale it down.") from None
    except UnidentifiedImageError:
        raise InferqError("bad_image", f"{name} {filetypes.explain(data, None)}") from None
    except Exception as error:  # Decoders raise nearly every built-in type on damaged files.
        reason = printable(str(error).strip(), 200) or type(error).__name__
        raise InferqError("bad_image", f"{name} {filetypes.explain(data, reason)}") from None


def _despite_trimmings(data: bytes, decode_file: Callable[[bytes], Decoded]) -> Decoded:
    if trimmings.is_unended_png(data):
        return decode_file(trimmings.trimmed(data))
    try:
        return decode_file(data)
    except OSError, ValueError, SyntaxError:
        if (bare := trimmings.trimmed(data)) == data:
            raise
    return decode_file(bare)


def _from_file(
    data: bytes, preprocess: Preprocess, max_pixels: int, name: str, max_bytes: int | None, box: Region | None
) -> Decoded:
    found, result = jpeg.header(data), None
    if found and not (box and found.has_end):  # Only this route notices that data is missing.
        data = data if found.has_end else jpeg.ended(data)
        result = _from_jpeg(data, found, preprocess, max_pixels, name, max_bytes)
    return result if result and not box else _from_any(data, preprocess, max_pixels, name, max_bytes, box)


def _from_jpeg(
    data: bytes, found: jpeg.Header, preprocess: Preprocess, max_pixels: int, name: str, max_bytes: int | None
) -> Decoded | None:
    _check_size(found.height, found.width, max_pixels, name)
    orientation = pillow.orientation(pillow.open_image(data, max_pixels)) if found.has_metadata else 1
    window = _window(found.height, found.width, orientation, preprocess, name)
    shrink = window.draft(preprocess.resample)
    with _admit(footprint.of_jpeg(found, window, shrink), max_bytes):
        samples = jpeg.decode(data, found, shrink)
        if samples is None:
            return None
        small = resize(samples, window.shrunk(shrink), preprocess.resample)
    region = geometry.turned(window.region(), found.height, found.width, orientation, to_upright=True)
    return Decoded(geometry.finish(small, orientation, preprocess.crop), region)


def _from_any(
    data: bytes, preprocess: Preprocess, max_pixels: int, name: str, max_bytes: int | None, box: Region | None
) -> Decoded:
    with _admit(footprint.of_opening(data), max_bytes):
        image = pillow.open_image(data, max_pixels)
    _check_size(image.height, image.width, max_pixels, name)
    unturned = _window(image.height, image.width, 1, preprocess, name)
    with image, _admit(footprint.of_image(image, data, unturned), max_bytes):
        image.load()
        # Only now: Pillow turns a TIFF as it loads, and a PNG may hold its metadata after the pixels.
        orientation = pillow.orientation(image)
        picture = pillow.flatten(image, data)
        if image.format == "AVIF" and (aperture := avif.crop_box(data, image.height, image.width)):
            picture = picture.crop(aperture)
        size, left, top = (picture.height, picture.width), 0.0, 0.0
        if box:
            left, top, *_ = stored = _within(geometry.turned(box, *size, orientation, to_upright=False), *size, name)
            picture = picture.crop(stored)
        window = _window(picture.height, picture.width, orientation, preprocess, name)
        small = resize(picture, window, preprocess.resample)
    region = geometry.turned(window.region(left, top), *size, orientation, to_upright=True)
    return Decoded(geometry.finish(small, orientation, preprocess.crop), region)


def _within(box: Region, height: int, width: int, name: str) -> Region:
    left, top, right, bottom = max(box[0], 0), max(box[1], 0), min(box[2], width), min(box[3], height)
    if right <= left or bottom <= top:
        raise InferqError("bad_input", f"The row's box holds no pixel of {name}.")
    return left, top, right, bottom


def _check_size(height: int, width: int, max_pixels: int, name: str) -> None:
    if height * width > max_pixels:
        raise _too_large(name, f"{width} x {height} pixels ({height * width / 1e6:.4g} megapixels)", max_pixels)
    if not height * width:
        raise ValueError("it has no pixels")


def _admit(count: int, max_bytes: int | None) -> AbstractContextManager[object]:
    """Where the caller keeps no budget, huge pictures take turns, so that memory does not grow with its threads."""
    if max_bytes is not None and count > max_bytes:
        raise NeedsMemory(count)
    return _one_huge_picture if max_bytes is None and count > _HUGE_BYTES else nullcontext()


def _window(height: int, width: int, orientation: int, preprocess: Preprocess, name: str) -> geometry.Window:
    window = geometry.window(height, width, orientation, preprocess)
    rows, columns = window.rows.length, window.columns.length
    if rows * columns > max(_LARGEST_RESULT, height * width) and not preprocess.fixed_size:
        raise InferqError(
            "too_large",
            f"{name} has {width} x {height} pixels, which this model would enlarge to {columns} x {rows}. "
            "Crop it to a less extreme shape.",
        )
    return window


def _too_large(name: str, size: str, max_pixels: int) -> InferqError:
    return InferqError(
        "too_large", f"{name} has {size}, and the limit is {max_pixels / 1e6:.4g} megapixels. Scale it down."
    )
