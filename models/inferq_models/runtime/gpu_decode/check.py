"""Opens a decoder on the GPU only if it gives the CPU's pixels, and keeps one picture out of another.

Run as a program, it prints why this machine's first GPU cannot decode, if it cannot.
"""

import contextlib
import io
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import ExifTags, Image

from inferq.display import printable
from inferq.errors import InferqError
from inferq.specs import Preprocess
from inferq.tensors import Array
from inferq_models import samples
from inferq_models.images import gpu_layout, jpeg
from inferq_models.images.pixels import to_pixels

if TYPE_CHECKING:
    from inferq_models.runtime.gpu_decode.decoder import GpuDecoder

_SIZE = (160, 176)
_PREPROCESS = Preprocess(shortest_edge=200, crop=_SIZE, resample=3)
_MOST_DIFFERENCE = 0.4  # levels, on average. The CPU's resizer rounds otherwise, which makes 0.25.
_MOST_PIXELS = 200_000_000
_opened: list[GpuDecoder] = []


class _Mismatch(Exception):
    pass


def open_decoder(memory_bytes: int) -> GpuDecoder:
    """`memory_bytes` is the process's share of the GPU. Raises, with the cause, if the CPU has to decode."""
    try:
        with _silenced():
            from inferq_models.runtime.gpu_decode.decoder import ENGINES, GpuDecoder
    except Exception as error:
        raise _on_cpu(f"a library does not load ({_brief(error)}). Install inferq[gpu]") from None
    causes = []
    for engine, name in ENGINES.items():
        try:
            _opened.append(decoder := GpuDecoder(engine, min(memory_bytes // 48 or _MOST_PIXELS, _MOST_PIXELS)))
            _compare_kinds(decoder)
            _compare_damaged(decoder)
            return decoder
        except Exception as error:
            causes.append(f"on {name}, {_brief(error)}")
    raise _on_cpu("; ".join(causes))


def _on_cpu(cause: str) -> InferqError:
    return InferqError("unavailable", f"JPEGs are decoded on the CPU: {cause}.")


def _brief(error: Exception) -> str:
    return printable(" ".join(str(error).split()), 200).rstrip(".") or type(error).__name__


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """nvImageCodec prints errors about its parts for TIFF and JPEG 2000, which are not installed."""
    kept, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
        os.close(nowhere)


def _drawn(seed: int, mode: str = "RGB", size: tuple[int, int] = (397, 291), turn: int = 1, **options: Any) -> bytes:
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = turn
    picture = Image.open(io.BytesIO(samples.picture(seed))).convert(mode).crop((0, 0, *size))
    picture.save(file, "JPEG", exif=exif, quality=90, **options)
    return file.getvalue()


def _on_gpu(decoder: GpuDecoder, files: Sequence[bytes], preprocess: Preprocess = _PREPROCESS) -> tuple[Array, Array]:
    import cupy

    layouts = np.array([gpu_layout.inspect(each, preprocess, _MOST_PIXELS) for each in files], np.float64)
    batch = cupy.zeros((len(files), *_SIZE, 3), np.uint8)
    cupy.cuda.get_current_stream().synchronize()
    whole = decoder.decode_or_raise(files, layouts, preprocess, batch.data.ptr)
    return batch.get(), whole


def _compare_kinds(decoder: GpuDecoder) -> None:
    kinds = {
        "4:2:0": _drawn(0),
        "4:2:2": _drawn(1, subsampling=1),
        "4:4:4": _drawn(2, subsampling=0, optimize=True),
        "grey": _drawn(3, "L"),
        "tiny": _drawn(4, size=(32, 16)),
        "turned": _drawn(5, turn=6),
    }
    for resample in gpu_layout.FILTERS:
        preprocess = _PREPROCESS.but(resample=resample)
        for (kind, data), pixels, whole in zip(
            kinds.items(), *_on_gpu(decoder, [*kinds.values()], preprocess), strict=True
        ):
            if not whole:
                raise _Mismatch(f"a {kind} picture did not decode")
            expected = to_pixels(data, preprocess, max_pixels=_MOST_PIXELS, name=kind)
            if (difference := np.abs(pixels.astype(int) - expected).mean()) > _MOST_DIFFERENCE:
                raise _Mismatch(f"a {kind} picture differed from the CPU's by {difference:.2g} levels")


def _compare_damaged(decoder: GpuDecoder) -> None:
    """A file that is cut short has to be noticed, and to give the same pixels whatever was decoded before it."""
    data, results = _drawn(6), []
    cut = data[: len(data) // 2].rstrip(b"\xff") + jpeg.END
    for seed in (7, 8):
        _on_gpu(decoder, [_drawn(seed)])
        pixels, whole = _on_gpu(decoder, [cut])
        results.append(pixels)
        if whole.any():
            raise _Mismatch("a damaged picture was not noticed")
    if not np.array_equal(results[0], results[1]):
        raise _Mismatch("a damaged picture took pixels from another")


if __name__ == "__main__":
    try:
        open_decoder(0)
    except InferqError as error:
        print(error, flush=True)
    os._exit(0)
