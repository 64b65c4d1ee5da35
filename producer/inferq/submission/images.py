"""Turns the images that a program holds into the bytes of a file. The client needs no imaging library for that."""

import io
import os
import threading
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from inferq.display import over_the_image_limit, printable, redact
from inferq.errors import InferqError
from inferq.locations import NO_SCHEME, is_data_uri, is_url, lacks_scheme
from inferq.tensors import Array

_ORIENTATION = 274
_CHANNELS = (1, 3, 4)
_TIFF_MODES = ("1", "L", "RGB", "RGBA", "CMYK", "LAB", "I", "I;16", "I;16B", "F")
_one_at_a_time = threading.Lock()  # Pillow's images load and save themselves in place, and one may be given twice.


class PillowImage(Protocol):
    def getbands(self) -> tuple[str, ...]: ...


Image = str | bytes | bytearray | memoryview | os.PathLike[str] | IO[bytes] | PillowImage | Array


def check_image(image: Image) -> None:
    if isinstance(image, str) and not (is_url(text := image.lstrip()) or is_data_uri(text)):
        # Reading it as a path would hand the app's files to whoever supplies the text.
        remedy = NO_SCHEME if lacks_scheme(text) else "For a file, pass a Path."
        raise InferqError("bad_input", f"{redact(image)!r} is not an http(s) or s3 URL. {remedy}")


def is_in_memory(value: object) -> bool:
    is_bytes = isinstance(value, bytes | bytearray | memoryview)
    return is_bytes or any(hasattr(value, name) for name in ("getbands", "read", "__array__"))


def is_one(value: object) -> bool:
    """Whether it is a single image, though it may be iterable."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "buif" and (value.ndim < 3 or (value.ndim == 3 and _channel_axis(value) is not None))
    is_file = isinstance(value, str | bytes | bytearray | memoryview | os.PathLike) or hasattr(value, "read")
    return is_file or hasattr(value, "getbands")


def check_size(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise InferqError("too_large", over_the_image_limit(what, limit))


def read(path: Path, limit: int) -> tuple[str, bytes]:
    """The file's name for messages, and its bytes."""
    name = printable(str(path), 300)
    try:
        check_size(name, path.stat().st_size, limit)
        with path.open("rb") as file:
            data = file.read() if path.is_file() else file.read(limit + 1)
    except OSError as error:
        raise InferqError("bad_input", f"{name} cannot be read: {error.strerror}.") from None
    check_size(name, len(data), limit)
    return name, data


def file_of(image: Any, limit: int) -> bytes:
    """It may block. Pixels are written without loss."""
    if isinstance(image, bytes | bytearray | memoryview):
        data = bytes(image)
    elif hasattr(image, "getbands"):
        data = _from_pillow(image, limit)
    elif hasattr(image, "read"):
        data = _from_file(getattr(image, "file", image), limit)  # An upload of FastAPI's wraps its file.
    elif hasattr(image, "__array__"):
        data = _from_array(np.asarray(image), limit)
    else:
        kinds = "a URL, a Path, a file's bytes, an open file, a Pillow image or a NumPy array"
        raise InferqError("bad_input", f"An image is {kinds}; given: {type(image).__name__}.")
    check_size("The image", len(data), limit)
    return data


def _from_file(file: Any, limit: int) -> bytes:
    """From its start, as Pillow reads one, since a buffer that was just written stands at its end."""
    if isinstance(file, io.TextIOBase):
        raise InferqError("bad_input", "The file is open as text. Open it with the mode 'rb'.")
    data = bytearray()
    try:
        can_rewind = getattr(file, "seekable", bool)()
        with _one_at_a_time if can_rewind else threading.Lock():
            if can_rewind:
                file.seek(0)
            while len(data) <= limit and (more := file.read(1 << 20)):
                data += more
    except (OSError, ValueError, TypeError) as error:
        raise InferqError("bad_input", f"The file cannot be read: {printable(str(error), 200)}") from None
    return bytes(data)


def _from_pillow(image: Any, limit: int) -> bytes:
    if image.format == "JPEG" and image.tile and not any(image.decoderconfig[:1]) and image.fp:
        return _from_file(image.fp, limit)  # Its pixels were never loaded, so they are those of its file.
    buffer, compression = io.BytesIO(), "raw" if 4 * image.width * image.height < limit else "tiff_adobe_deflate"
    try:
        with _one_at_a_time:
            image.load()
            orientation = image.getexif().get(_ORIENTATION)
            if image.mode not in _TIFF_MODES or (image.mode in ("1", "L", "RGB") and "transparency" in image.info):
                image = image.convert("RGBA")
            tags = {_ORIENTATION: orientation if orientation in range(1, 9) else 1}
            image.copy().save(buffer, "TIFF", compression=compression, tiffinfo=tags)
    except Exception as error:  # Decoders raise nearly every built-in type on damaged files.
        raise InferqError("bad_image", f"Pillow cannot read the image: {printable(str(error), 200)}") from None
    return buffer.getvalue()


def _channel_axis(array: Array) -> int | None:
    return next((axis for axis in (2, 0) if array.shape[axis] in _CHANNELS), None)


def _from_array(array: Array, limit: int) -> bytes:
    """A PGM or PPM file, which is only a header before the samples."""
    if array.ndim == 1 and array.dtype == np.uint8:
        return array.tobytes()
    axis = _channel_axis(array) if array.ndim == 3 else None
    if not array.size or array.dtype.kind not in "buif" or (array.ndim != 2 and axis is None):
        raise InferqError(
            "bad_input",
            "An image's array has numbers in the shape (H, W), (H, W, C) or (C, H, W), with 1, 3 or 4 channels; "
            f"given: {array.dtype} {list(array.shape)}.",
        )
    check_size("The image", array.size, limit)
    samples = _eight_bits(array[..., None] if axis is None else np.moveaxis(array, axis, 2))
    height, width, channels = samples.shape
    if channels == 4:
        alpha = samples[..., 3:].astype(np.uint16)
        samples = ((samples[..., :3] * alpha + 255 * (255 - alpha) + 127) // 255).astype(np.uint8)
    return b"P%d %d %d 255\n" % (5 if channels == 1 else 6, width, height) + samples.tobytes()


def _eight_bits(array: Array) -> Array:
    if array.dtype == np.uint8:
        return array
    lowest, highest, is_float = float(array.min()), float(array.max()), array.dtype.kind == "f"
    # Filters overshoot, so floats often stray a little outside their range.
    slack = 0.25 if is_float else 0
    is_fraction = array.dtype.kind == "b" or (is_float and highest <= 1 + slack)
    white = 65535 if array.dtype.str[1:] == "u2" else 1 if is_fraction else 255
    if not (lowest >= -slack * white and highest <= white * (1 + slack)) or (white == 255 and lowest < 0 < 8 - highest):
        raise InferqError(
            "bad_input",
            f"The image's values run from {lowest:g} to {highest:g}. Give 0 to 255, or floats from 0 to 1, and leave "
            "normalising to the model.",
        )
    scaled: Array = (array.astype(np.float32) * (255 / white)).clip(0, 255).round().astype(np.uint8)
    return scaled
