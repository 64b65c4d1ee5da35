"""Runs an ONNX model on one device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from inferq.display import printable
from inferq.errors import InferqError, WorkerFault
from inferq.specs import ModelSpec, Shape
from inferq.tensors import Array, Tensors
from inferq_models.faults import raise_if_memory
from inferq_models.runtime import engines
from inferq_models.runtime.index_check import Lookups
from inferq_models.runtime.int8_probe import overflows
from inferq_models.runtime.ort import ort

_CPU, _CUDA, _TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
_FATAL_ONLY = 4
# Flash, memory-efficient and plain. cuDNN's is 4% faster on an H100, but takes 90 ms to plan each new shape.
_ATTENTION_KERNELS = str(1 | 2 | 16)
PROVIDERS = {"cpu": _CPU, "cuda": _CUDA, "tensorrt": _TENSORRT}


@dataclass(frozen=True)
class Device:
    """`arena_bytes` bounds a model's memory on a GPU, and `engines` is a folder for this GPU's TensorRT engines."""

    provider: Literal["cpu", "cuda", "tensorrt"] = "cpu"
    threads: int = 1
    arena_bytes: int = 0
    engines: Path | None = None
    after_failure: Callable[[], None] | None = None

    @property
    def memory(self) -> str:
        return "cpu" if self.provider == "cpu" else "cuda"


class OnnxRunner:
    """A loaded model. Any number of threads may call `run` at once."""

    takes_pixels = False

    def __init__(self, spec: ModelSpec, folder: Path, device: Device, shared: Mapping[str, Any] | None = None) -> None:
        """`shared` has the weights that other graphs use too, each from `on_device`."""
        self.device = device
        self.provider = PROVIDERS[device.provider]
        self._shared = shared or {}  # ONNX Runtime does not keep them alive.
        self._folder = folder
        self._ref = spec.ref if spec.version else spec.name
        self._inputs = {each.name: each for each in spec.inputs}
        self._outputs = {each.name: each for each in spec.outputs}
        self._engines = engines.folder_for(spec, device.engines) if device.provider == "tensorrt" else None
        try:
            self._session = self._open(str(folder / spec.entry), _providers(device, spec, self._engines))
        except InferqError as error:
            if not engines.discard_if_damaged(self._engines, error):
                raise
            self._session = self._open(str(folder / spec.entry), _providers(device, spec, self._engines))
        self._lookups = None if device.provider == "cpu" else Lookups(folder / spec.entry)

    def _open(self, model: str | bytes, providers: list[tuple[str, dict[str, str]]] | None = None) -> Any:
        device, providers = self.device, providers or _providers(self.device, None)
        try:
            session = ort.InferenceSession(
                model, _options(device, self._shared), providers=providers, enable_fallback=0
            )
        except Exception as error:
            raise_if_memory(error, self._ref, device.provider)
            raise self._failure(f"does not load on {device.provider}", error) from None
        # Where a provider's libraries are missing, ONNX Runtime only logs a line and carries on with the CPU.
        if providers[0][0] not in session.get_providers():
            raise InferqError(
                "model_failed",
                f"{self._ref} cannot run on {device.provider}: ONNX Runtime did not start {providers[0][0]}. "
                "Install inferq[gpu] and check the NVIDIA driver.",
            )
        return session

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        """The named outputs, or all if none is named."""
        names = list(dict.fromkeys(outputs or self._outputs))
        try:
            if self._lookups:
                self._lookups.check(inputs)
            results = self._compute(inputs, names)
            return {name: self._from_graph(name, array) for name, array in zip(names, results, strict=True)}
        except Exception as error:
            if engines.discard_if_damaged(self._engines, error):
                raise WorkerFault(
                    f"A TensorRT engine of {self._ref} in {self._engines} was damaged, and will be built again. "
                    "Check that the disk has room."
                ) from None
            raise self._failure("failed on this input", error) from None

    def _compute(self, inputs: Tensors, names: Sequence[str]) -> list[Any]:
        results: list[Any] = self._session.run(
            names, {name: self._to_graph(name, each) for name, each in inputs.items()}
        )
        return results

    def _failure(self, what: str, error: Exception) -> InferqError:
        if self.device.after_failure:
            self.device.after_failure()
        return InferqError("model_failed", f"{self._ref} {what}: {_reason(error).replace(f'{self._folder}/', '')}")

    def _to_graph(self, name: str, array: Array) -> Array:
        spec = self._inputs[name]
        if spec.datatype == "BYTES":
            # ONNX Runtime would take the repr of a bytes object.
            texts = [each.decode() if isinstance(each, bytes) else each for each in array.ravel().tolist()]
            array = np.array(texts, object).reshape(array.shape)
        return array if spec.reshape is None else reshape(array, spec.shape, spec.reshape)

    def _from_graph(self, name: str, array: Array | None) -> Array:
        if array is None:
            raise ValueError(f"it gave no value for its optional output {name}")
        spec = self._outputs[name]
        return array if spec.reshape is None else reshape(array, spec.reshape, spec.shape)


def reshape(array: Array, source: Shape | None, target: Shape | None) -> Array:
    """As in Triton, the free axes keep their lengths and their order."""
    free = iter([length for length, declared in zip(array.shape, source or (), strict=True) if declared == -1])
    return array.reshape([next(free) if length == -1 else length for length in target or ()])


def on_device(array: Array, device: Device) -> Any:
    if device.provider == "cpu":
        return ort.OrtValue.ortvalue_from_numpy(array)
    _load_cuda()
    # A session refuses a weight that owns its memory, as a copy on a GPU does. It takes a view of one.
    return ort.OrtValue.from_dlpack(ort.OrtValue.ortvalue_from_numpy(array, device.memory))


def _options(device: Device, shared: Mapping[str, Any]) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = device.threads
    options.inter_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY
    # A planned block for each input shape comes on top of the first run's memory, and gains nothing on a CPU.
    options.enable_mem_pattern = device.provider != "cpu"
    # Spinning threads would take the cores that decode images.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if overflows():  # The cure nearly halves the speed, even on a CPU that does not need it.
        options.add_session_config_entry("session.x64quantprecision", "1")
    for name, value in shared.items():
        options.add_initializer(name, value)
    if shared:
        # Repacking for matrix products, and the last level's layouts for convolutions, would copy them for each graph.
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    return options


def _providers(device: Device, spec: ModelSpec | None, folder: Path | None = None) -> list[tuple[str, dict[str, str]]]:
    """A graph with no `spec` is one of inferq's own small ones, which TensorRT would only be slow to build."""
    if device.provider == "cpu":
        return [(_CPU, {})]
    _load_cuda()
    # cuDNN's exhaustive search would run again for every new batch size.
    cuda = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC", "sdpa_kernel": _ATTENTION_KERNELS}
    if device.arena_bytes:
        cuda |= {"gpu_mem_limit": str(device.arena_bytes), "arena_extend_strategy": "kSameAsRequested"}
    if device.provider == "cuda" or spec is None:
        return [(_CUDA, cuda), (_CPU, {})]
    tensorrt = {"trt_fp16_enable": str(spec.precision == "fp16")}
    if folder:
        tensorrt |= {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(folder)}
    return [(_TENSORRT, tensorrt), (_CUDA, cuda), (_CPU, {})]


@cache
def _load_cuda() -> None:
    """Finds the CUDA and cuDNN libraries that pip installed."""
    if _CUDA in ort.get_available_providers():
        ort.preload_dlls()


def _reason(error: Exception) -> str:
    text = " ".join(str(error).split())
    return printable(text.split(" : ", 3)[-1] if text.startswith("[ONNXRuntimeError]") else text, 600)
