"""ONNX Runtime on an NVIDIA GPU."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from inferq.specs import ModelSpec
from inferq.tensors import Array, Tensors
from inferq_models.runtime import cuda_check, pixel_runner
from inferq_models.runtime.backend import Device, Runner
from inferq_models.runtime.index_check import Lookups
from inferq_models.runtime.ort import ort
from inferq_models.runtime.runner import OnnxRunner, OrtBackend, Providers

# Flash, memory-efficient and plain. cuDNN's is 4% faster on an H100, but takes 90 ms to plan each new shape.
_ATTENTION_KERNELS = str(1 | 2 | 16)


class Cuda(OrtBackend):
    provider = "CUDAExecutionProvider"
    memory = "cuda"

    def load(self, spec: ModelSpec, folder: Path, device: Device, shared: Mapping[str, Any] | None = None) -> Runner:
        if pixel_runner.can_feed(spec):
            return pixel_runner.PixelRunner(spec, folder, device)
        return OnnxRunner(spec, folder, device, shared)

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


@cache
def _load_libraries() -> None:
    """Finds the CUDA and cuDNN libraries that pip installed."""
    if Cuda.provider in ort.get_available_providers():
        ort.preload_dlls()


BACKEND = Cuda()
