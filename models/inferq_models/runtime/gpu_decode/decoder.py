"""From JPEG files to a batch of resized pixels that stay on the GPU, by nvImageCodec and kernels.cu."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np
from nvidia import nvimgcodec

from inferq.specs import Preprocess
from inferq.tensors import Array
from inferq_models.images import gpu_layout
from inferq_models.images.gpu_layout import Layout

log = logging.getLogger(__name__)

ENGINES = {"HW_GPU_ONLY": "the JPEG engine", "HYBRID_CPU_GPU": "CUDA cores"}
"""nvImageCodec's back ends, the quickest first. Many cards have no JPEG engine."""

# Without fancy upsampling, embeddings stray to cosine 0.993. By default only large files are decoded wholly on the GPU.
_OPTIONS = ":fancy_upsampling=1 nvjpeg_cuda_decoder:hybrid_huffman_threshold=0"
_THREADS = 256


class _Channel(NamedTuple):
    """What one thread needs while it decodes."""

    decoder: Any
    stream: Any
    done: Any


class GpuDecoder:
    """Any number of threads may call `decode` at once. Each holds at most `most_pixels` before they are resized."""

    def __init__(self, engine: str, most_pixels: int) -> None:
        self.most_pixels = most_pixels
        self._engine = engine
        source = Path(__file__).with_name("kernels.cu").read_text()
        self._resize, self._find_whole = (cupy.RawKernel(source, name) for name in ("resize", "find_whole"))
        self._parameters = nvimgcodec.DecodeParams(
            apply_exif_orientation=False, sample_format=nvimgcodec.SampleFormat.I_RGB
        )
        # Kept to the end, since a process that drops a decoder may crash.
        self._idle = [self._open()]

    def _open(self) -> _Channel:
        backend = nvimgcodec.Backend(getattr(nvimgcodec.BackendKind, self._engine))
        decoder = nvimgcodec.Decoder(max_num_cpu_threads=2, backends=[backend], options=_OPTIONS)
        return _Channel(decoder, cupy.cuda.Stream(non_blocking=True), cupy.cuda.Event(block=True, disable_timing=True))

    def decode(self, files: Sequence[bytes], layouts: Array, preprocess: Preprocess, batch: int) -> Array:
        """Fills the first rows at the device address `batch`. Answers which can be used; the others need the CPU."""
        try:
            return self.decode_or_raise(files, layouts, preprocess, batch)
        except Exception as error:
            log.warning("%d pictures go to the CPU, since decoding on the GPU failed: %s", len(files), error)
            return np.zeros(len(files), bool)

    def decode_or_raise(self, files: Sequence[bytes], layouts: Array, preprocess: Preprocess, batch: int) -> Array:
        try:
            channel = self._idle.pop()
        except IndexError:
            channel = self._open()
        height, width = preprocess.fixed_size or (0, 0)
        try:
            with channel.stream:
                whole = [
                    self._decode(
                        channel, files[part], layouts[part], preprocess, batch + part.start * height * width * 3
                    )
                    for part in self._parts(layouts)
                ]
            return np.concatenate(whole)
        finally:
            self._idle.append(channel)

    def _parts(self, layouts: Array) -> Iterator[slice]:
        start = held = 0
        for index, pixels in enumerate((layouts[:, 0] * layouts[:, 1]).tolist()):
            if held and held + pixels > self.most_pixels:
                yield slice(start, index)
                start, held = index, 0
            held += pixels
        yield slice(start, len(layouts))

    def _decode(
        self, channel: _Channel, files: Sequence[bytes], layouts: Array, preprocess: Preprocess, batch: int
    ) -> Array:
        rows, columns = preprocess.fixed_size or (0, 0)
        coded = {index: each for index, each in enumerate(map(Layout._make, layouts.tolist())) if each.mcu_width}
        sources = np.zeros((len(files), 2), np.int64)

        filled = [gpu_layout.filled(files[index], layout) for index, layout in coded.items()]
        streams = [nvimgcodec.CodeStream(each) for each in filled]
        images = streams and channel.decoder.decode(streams, params=self._parameters, cuda_stream=channel.stream.ptr)
        for (index, layout), image in zip(coded.items(), images, strict=True):
            view = None if image is None else image.__cuda_array_interface__
            if view and tuple(view["shape"]) == (*gpu_layout.padded_size(layout), 3):
                sources[index] = view["data"][0], view["strides"][0] if view["strides"] else 3 * view["shape"][1]

        if ready := [index for index in range(len(files)) if index not in coded]:
            pixels = cupy.asarray(np.frombuffer(b"".join(files[index] for index in ready), np.uint8))
            sources[ready, 0] = pixels.data.ptr + np.arange(len(ready)) * rows * columns * 3
            sources[ready, 1] = 3 * columns

        tables, whole = (cupy.asarray(sources), cupy.asarray(layouts)), cupy.empty(len(files), bool)
        sizes = map(np.int32, (rows, columns, preprocess.resample))
        self._resize((-(-rows * columns // _THREADS), len(files)), (_THREADS,), (*tables, np.uint64(batch), *sizes))
        self._find_whole((-(-len(files) // _THREADS),), (_THREADS,), (*tables, whole, np.int32(len(files))))
        channel.done.record()
        channel.done.synchronize()
        found: Array = whole.get()
        return found
