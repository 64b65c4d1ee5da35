"""Resamples a window of a picture with Pillow's filters, in SIMD where cykooz.resizer has the filter."""

import threading

import numpy as np
from PIL import Image

from inferq.tensors import Array
from inferq_models.images.geometry import Window

try:
    import cykooz_resizer as simd
except ImportError:  # It has no wheel for Linux on arm64.
    simd = None

_FILTERS = {1: "lanczos3", 2: "bilinear", 3: "catmull_rom"}
_LOPSIDED = 16


class _PerThread(threading.local):
    """A resizer keeps its scratch buffers between calls, so each thread has its own."""

    def __init__(self) -> None:
        self.resizer = simd.Resizer()
        self.filters = {number: simd.ResizeAlg.convolution(simd.FilterType[name]) for number, name in _FILTERS.items()}


_local = _PerThread() if simd else None


def resize(picture: Image.Image | Array, window: Window, resample: int) -> Array:
    """`picture` is grey or RGB. The result has the shape (rows, columns, 1 or 3)."""
    rows, columns = window
    lopsided = max(rows.step, columns.step) > _LOPSIDED * min(rows.step, columns.step)
    if _local is None or resample not in _FILTERS or lopsided:
        if not isinstance(picture, Image.Image):
            picture = Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)
        result = _with_pillow(picture, window, resample, lopsided).tobytes()
    else:
        box = simd.CropBox(
            columns.start, rows.start, _extent(columns.start, columns.end), _extent(rows.start, rows.end)
        )
        options = simd.ResizeOptions(_local.filters[resample], False, box)
        if isinstance(picture, Image.Image):
            small = Image.new(picture.mode, (columns.length, rows.length), None)
            _local.resizer.resize_pil(picture, small, options)
            result = small.tobytes()
        else:
            height, width, channels = picture.shape
            kind = simd.PixelType.U8x3 if channels == 3 else simd.PixelType.U8
            target = simd.ImageData(columns.length, rows.length, kind)
            _local.resizer.resize(simd.ImageData(width, height, kind, picture.tobytes()), target, options)
            result = target.get_buffer()
    return np.frombuffer(result, np.uint8).reshape(rows.length, columns.length, -1)


def _extent(start: float, end: float) -> float:
    """The distance to `end`, never so rounded that `start` plus it leaves the picture."""
    extent = end - start
    return extent if start + extent <= end else extent * (1 - 1e-12)


def _with_pillow(picture: Image.Image, window: Window, resample: int, lopsided: bool) -> Image.Image:
    rows, columns = window
    box = (columns.start, rows.start, columns.end, rows.end)
    # Widening a very tall strip before shortening it would take gigabytes. Averaging it down first does not.
    gap = _LOPSIDED if lopsided else None
    return picture.resize((columns.length, rows.length), resample, box, reducing_gap=gap)
