"""Runs a graph with ONNX Runtime."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from inferq.display import printable
from inferq.errors import InferqError
from inferq.specs import ModelSpec
from inferq.tensors import Array, Tensors, reshape
from inferq_models.faults import raise_if_memory
from inferq_models.runtime import int8_probe
from inferq_models.runtime.backend import Backend, Device, Runner
from inferq_models.runtime.ort import ort

Providers = list[tuple[str, dict[str, str]]]

_FATAL_ONLY = 4
_OLDER = "Export it again with that one, or an older one."
_NEW_OPSET = re.compile(r"Opset (\d+) is under development.* domain (\S+) is till opset (\d+)")
_NEW_FORMAT = re.compile(r"Unsupported model IR version: (\d+), max supported IR version: (\d+)")


class OrtBackend(Backend):
    """ONNX Runtime's own kernels for the CPU. The back ends of its other providers build on this."""

    provider = "CPUExecutionProvider"

    def load(self, spec: ModelSpec, folder: Path, device: Device, shared: Mapping[str, Any] | None = None) -> Runner:
        return OnnxRunner(spec, folder, device, shared)

    def share(self, weight: Array) -> Any:
        return ort.OrtValue.ortvalue_from_numpy(weight)

    def providers(self, device: Device, spec: ModelSpec | None) -> Providers:
        """With their options, in order of preference. A graph with no `spec` is one of inferq's own small ones."""
        return [(OrtBackend.provider, {})]

    def input_check(self, graph: Path) -> Callable[[Tensors], None] | None:
        """A check that raises for inputs which the CPU would refuse, and this provider would not."""
        return None

    def raise_if_own(self, error: Exception, spec: ModelSpec, device: Device) -> None:
        """Raises WorkerFault if the back end itself is the cause of `error`."""


class OnnxRunner(Runner):
    def __init__(self, spec: ModelSpec, folder: Path, device: Device, shared: Mapping[str, Any] | None = None) -> None:
        self.device = device
        self._backend = cast(OrtBackend, device.backend)
        self.provider, self.precision = self._backend.provider, spec.precision
        self._shared = shared or {}  # ONNX Runtime does not keep them alive.
        self._spec, self._folder = spec, folder
        self._ref = spec.ref if spec.version else spec.name
        self._inputs = {each.name: each for each in spec.inputs}
        self._outputs = {each.name: each for each in spec.outputs}
        self._session = self._open(folder / spec.entry)
        self._check_inputs = self._backend.input_check(folder / spec.entry)

    def _open(self, graph: Path | bytes) -> Any:
        """The model's own file, or a small graph that goes with it."""
        device = self.device
        providers = self._backend.providers(device, self._spec if isinstance(graph, Path) else None)
        try:
            options = _options(device, self._shared)
            if isinstance(graph, Path) and int8_probe.would_overflow(graph):
                # The cure nearly halves the speed, even on a CPU that does not need it.
                options.add_session_config_entry("session.x64quantprecision", "1")
            session = ort.InferenceSession(graph, options, providers=providers, enable_fallback=0)
        except Exception as error:
            raise_if_memory(error, self._ref, device.name)
            raise self._failure(f"does not load on {device.name}", error) from None
        # Where a provider's libraries are missing, ONNX Runtime only logs a line and carries on with the CPU.
        if providers[0][0] not in session.get_providers():
            raise InferqError(
                "model_failed",
                f"{self._ref} cannot run on {device.name}: ONNX Runtime did not start {providers[0][0]}. "
                "Install inferq[gpu] and check the NVIDIA driver.",
            )
        return session

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        names = list(dict.fromkeys(outputs or self._outputs))
        try:
            if self._check_inputs:
                self._check_inputs(inputs)
            results = self._session.run(names, {name: self._to_graph(name, each) for name, each in inputs.items()})
            return {name: self._from_graph(name, array) for name, array in zip(names, results, strict=True)}
        except Exception as error:
            raise self._failure("failed on this input", error) from None

    def _failure(self, what: str, error: Exception) -> InferqError:
        self._backend.raise_if_own(error, self._spec, self.device)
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


def _options(device: Device, shared: Mapping[str, Any]) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = device.threads
    options.inter_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY
    # A planned block for each input shape comes on top of the first run's memory, and gains nothing on a CPU.
    options.enable_mem_pattern = device.is_accelerator
    # Spinning threads would take the cores that decode images.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for name, value in shared.items():
        options.add_initializer(name, value)
    if shared:
        # Repacking for matrix products, and the last level's layouts for convolutions, would copy them for each graph.
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    return options


def _reason(error: Exception) -> str:
    text = " ".join(str(error).split())
    if found := _NEW_OPSET.search(text):
        given, domain, newest = found.groups()
        return printable(f"it has opset {given} of {domain}, and ONNX Runtime runs up to {newest}. {_OLDER}")
    if found := _NEW_FORMAT.search(text):
        return f"it has IR version {found[1]}, and ONNX Runtime reads up to {found[2]}. {_OLDER}"
    return printable(text.split(" : ", 3)[-1] if text.startswith("[ONNXRuntimeError]") else text, 600)
