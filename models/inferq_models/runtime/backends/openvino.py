"""OpenVINO on the cores, in bf16. This is the one place that imports it."""

import contextlib
import importlib
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from inferq.display import printable
from inferq.errors import InferqError
from inferq.specs import ModelSpec
from inferq.tensors import DTYPES, Tensors
from inferq_models.faults import raise_if_memory
from inferq_models.runtime.backend import Backend, Device, Runner

_CONVERTER = "openvino.tools.ovc"
_importing = threading.Lock()


@cache
def _core() -> Any:
    """Importing OpenVINO imports its converter, which reports that to Intel. Where that import fails, it goes on."""
    modules: dict[str, Any] = sys.modules
    with _importing:
        modules.setdefault(_CONVERTER, None)
        try:
            return importlib.import_module("openvino").Core()
        finally:
            if modules[_CONVERTER] is None:
                del modules[_CONVERTER]


class OpenVino(Backend):
    provider = "OpenVINO"

    def load(self, spec: ModelSpec, folder: Path, device: Device, shared: Mapping[str, Any] | None = None) -> Runner:
        return OpenVinoRunner(spec, folder, device)


class OpenVinoRunner(Runner):
    provider = OpenVino.provider
    precision = "bf16"

    def __init__(self, spec: ModelSpec, folder: Path, device: Device) -> None:
        self.device, self._spec = device, spec
        self._types = {each.name: DTYPES[each.datatype] for each in spec.outputs}
        self._requests = threading.local()
        if any(each.reshape is not None or each.optional for each in (*spec.inputs, *spec.outputs)):
            raise InferqError("model_failed", "OpenVINO is not used for a model with a reshape or an optional input.")
        # A graph whose shapes are all fixed is quicker, and on a CPU a batch gains next to nothing.
        self._by_row = bool(spec.max_batch) and all(each.shape and -1 not in each.shape[1:] for each in spec.inputs)
        self._lookups = None
        if any(each.datatype in ("INT32", "INT64") for each in spec.inputs):
            from inferq_models.runtime.index_check import Lookups  # It needs onnx, which an image model does without.

            self._lookups = Lookups(folder / spec.entry)
        options = {
            "INFERENCE_PRECISION_HINT": self.precision,
            "NUM_STREAMS": device.runs,
            "INFERENCE_NUM_THREADS": device.runs * device.threads,
            "ENABLE_CPU_PINNING": False,  # Every worker process would choose the same cores.
        }
        with self._explaining("does not load"):
            try:
                graph = _core().read_model(folder / spec.entry)
                if self._by_row:
                    graph.reshape({each.name: [1, *(each.shape or ())[1:]] for each in spec.inputs})
                self._compiled = _core().compile_model(graph, "CPU", options)
            except Exception as error:
                raise_if_memory(error, spec.ref, self.provider)
                raise

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        with self._explaining("failed on this input"):
            if self._lookups:
                self._lookups.check(inputs)
            rows = len(next(iter(inputs.values()))) if self._by_row else 1
            if rows == 1:
                return self._infer(inputs, outputs)
            each = [self._infer({name: a[row : row + 1] for name, a in inputs.items()}, outputs) for row in range(rows)]
            return {name: np.concatenate([results[name] for results in each]) for name in each[0]}

    def _infer(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        if not hasattr(self._requests, "own"):
            self._requests.own = self._compiled.create_infer_request()
        results = self._requests.own.infer(inputs)
        return {name: results[name].astype(self._types[name], copy=False) for name in outputs or self._types}

    @contextlib.contextmanager
    def _explaining(self, what: str) -> Iterator[None]:
        try:
            yield
        except InferqError:
            raise
        except Exception as error:
            reason = printable(" ".join(str(error).split())[-400:])
            raise InferqError("model_failed", f"{self._spec.ref} {what} in OpenVINO: {reason}") from None


BACKEND = OpenVino()
