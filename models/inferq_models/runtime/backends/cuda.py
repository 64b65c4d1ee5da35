"""ONNX Runtime on an NVIDIA GPU."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inferq.specs import ModelSpec
from inferq.tensors import Array, Tensors
from inferq_models.faults import writing
from inferq_models.formats import onnxfile, weights
from inferq_models.runtime import cuda_check, fp16, fusion, pixel_runner
from inferq_models.runtime.backend import Device, Runner
from inferq_models.runtime.gpu_decode.check import open_decoder
from inferq_models.runtime.index_check import Lookups
from inferq_models.runtime.ort import ort
from inferq_models.runtime.runner import OnnxRunner, OrtBackend, Providers

if TYPE_CHECKING:
    from inferq_models.runtime.gpu_decode.decoder import GpuDecoder

# Flash, memory-efficient and plain. cuDNN's is 4% faster on an H100, but takes 90 ms to plan each new shape.
_ATTENTION_KERNELS = str(1 | 2 | 16)


class Cuda(OrtBackend):
    provider = "CUDAExecutionProvider"
    memory = "cuda"

    def load(self, spec: ModelSpec, folder: Path, device: Device, shared: Mapping[str, Any] | None = None) -> Runner:
        if shared:  # Rewriting would give the graph weights of its own.
            return self.load_as_it_is(spec, folder, device, shared)
        with _rewritten(spec, folder, to_fp16=False) as place:
            return self.load_as_it_is(spec, place, device)

    def load_reduced(self, spec: ModelSpec, folder: Path, device: Device) -> Runner:
        with _rewritten(spec, folder, to_fp16=True) as place:
            return self.load_as_it_is(spec.but(precision="fp16"), place, device)

    def load_as_it_is(
        self, spec: ModelSpec, folder: Path, device: Device, shared: Mapping[str, Any] | None = None
    ) -> Runner:
        if pixel_runner.can_feed(spec):
            return pixel_runner.PixelRunner(spec, folder, device)
        return OnnxRunner(spec, folder, device, shared)

    def open_decoder(self, device: Device) -> GpuDecoder:
        return open_decoder(device.arena_bytes)

    def share(self, weight: Array) -> Any:
        _load_libraries()
        # A session refuses a weight that owns its memory, as a copy on a GPU does. It takes a view of one.
        return ort.OrtValue.from_dlpack(ort.OrtValue.ortvalue_from_numpy(weight, self.memory))

    def check(self, device: Device) -> Callable[[], bool]:
        return cuda_check.check(device)

    def providers(self, device: Device, spec: ModelSpec | None) -> Providers:
        _load_libraries()
        # cuDNN's exhaustive search would run again for every new batch size.
        options = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC", "sdpa_kernel": _ATTENTION_KERNELS}
        if device.arena_bytes:
            options |= {"gpu_mem_limit": str(device.arena_bytes), "arena_extend_strategy": "kSameAsRequested"}
        return [(Cuda.provider, options), *super().providers(device, spec)]

    def input_check(self, graph: Path) -> Callable[[Tensors], None]:
        return Lookups(graph).check


@contextlib.contextmanager
def _rewritten(spec: ModelSpec, folder: Path, *, to_fp16: bool) -> Iterator[Path]:
    """A folder with the graph as CUDA runs it best. A stored version never changes."""
    fuses = spec.precision != "int8" and fusion.applies(onnxfile.outline(folder / spec.entry))
    if not fuses and not to_fp16:
        yield folder
        return
    with writing(), tempfile.TemporaryDirectory(prefix="inferq-") as place:
        model = onnxfile.load(folder / spec.entry)
        if fuses:
            fusion.fuse(model)
        weights.save(fp16.convert(model, spec.ref) if to_fp16 else model, Path(place, spec.entry))
        del model
        yield Path(place)


@cache
def _load_libraries() -> None:
    """Finds the CUDA and cuDNN libraries that pip installed."""
    if Cuda.provider in ort.get_available_providers():
        ort.preload_dlls()


BACKEND = Cuda()
