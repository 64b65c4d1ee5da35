"""nvImageCodec as a JPEG engine behaves, by libjpeg: where a file's data runs out, an earlier picture shows.

$STANDIN_FAULT may be `no-engine`, `coarse` (no fancy upsampling) or `leaky` (zeros do not keep the earlier picture
out). While $STANDIN/no-memory exists, decoding raises. The size of each batch is noted in $STANDIN/decoded.
"""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import simplejpeg

BackendKind = SimpleNamespace(HW_GPU_ONLY="engine", HYBRID_CPU_GPU="cores")
SampleFormat = SimpleNamespace(I_RGB="RGB")
Backend, CodeStream, DecodeParams = str, bytes, SimpleNamespace


class Decoder:
    def __init__(self, max_num_cpu_threads, backends, options):
        self.fault = os.environ.get("STANDIN_FAULT")
        self.fancy = ":fancy_upsampling=1" in options.split() and self.fault != "coarse"
        self.works = backends != ["engine"] or self.fault != "no-engine"
        self.buffer = np.zeros(1, np.uint8)

    def decode(self, streams, params, cuda_stream):
        assert (params.apply_exif_orientation, params.sample_format) == (False, "RGB")
        if folder := os.environ.get("STANDIN"):
            if Path(folder, "no-memory").exists():
                raise RuntimeError("CUDA Runtime failure: '#2'")
            with Path(folder, "decoded").open("a") as file:
                print(len(streams), file=file)
        return [self._one(data) if self.works else None for data in streams]

    def _one(self, data):
        if self.fault == "leaky":
            data = data[:-2].rstrip(b"\0") + data[-2:]
        pixels = simplejpeg.decode_jpeg(data, fastupsample=not self.fancy, strict=False)
        try:
            simplejpeg.decode_jpeg(data, min_height=1, min_width=1)
        except ValueError as error:
            if "premature end" in str(error).lower():
                lower = pixels[len(pixels) // 2 : -16]
                lower[:] = np.resize(self.buffer, lower.shape)
        self.buffer = pixels.ravel()
        view = {"data": (pixels.ctypes.data, False), "shape": pixels.shape, "strides": None}
        return SimpleNamespace(pixels=pixels, __cuda_array_interface__=view)
