"""The .onnx files of a Python model's version, which its code calls by name."""

import math
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from inferq.specs import ModelSpec
from inferq.tensors import DTYPES, Tensors, check_inputs, check_outputs
from inferq_models.faults import raise_if_memory
from inferq_models.formats import onnxfile, signature
from inferq_models.formats.declared import Declared
from inferq_models.formats.files import inside, list_files
from inferq_models.runtime.backend import Device, Runner

SUFFIX = ".onnx"


class _Weight(NamedTuple):
    """Where a tensor lies in a weights file."""

    file: Path
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Graphs:
    """A graph is loaded at its first call, since the model's code may prefer to open the file itself."""

    def __init__(self, spec: ModelSpec, home: Path, device: Device) -> None:
        self._owner, self._home, self._device = spec, home, device
        self._outlines = {name: onnxfile.outline(home / name) for name in list_files(home) if name.endswith(SUFFIX)}
        self._weights = {name: dict(_external(each, home / name)) for name, each in self._outlines.items()}
        self._users = Counter(weight for each in self._weights.values() for weight in set(each.values()))
        self._shared: dict[_Weight, Any] = {}
        self._loaded: dict[str, tuple[ModelSpec, Runner]] = {}
        self._lock = threading.Lock()

    def find(self, name: str) -> str | None:
        """The file that `name` means, with or without its suffix."""
        return next((each for each in (name + SUFFIX, name) if each in self._outlines), None)

    def run(self, file: str, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        spec, runner = self._loaded.get(file) or self._load(file)
        check_outputs(spec, outputs, 0)
        return runner.run(check_inputs(spec, inputs), outputs)

    def _load(self, file: str) -> tuple[ModelSpec, Runner]:
        with self._lock:
            if file not in self._loaded:
                inputs, outputs = signature.read(self._outlines[file], Declared())
                name = f"{file} of {self._owner.name}"
                spec = ModelSpec(name=name, version=self._owner.version, inputs=inputs, outputs=outputs, entry=file)
                shared = {key: self._hold(each) for key, each in self._weights[file].items() if self._users[each] > 1}
                self._loaded[file] = spec, self._device.backend.load(spec, self._home, self._device, shared)
            return self._loaded[file]

    def _hold(self, weight: _Weight) -> Any:
        if weight not in self._shared:
            try:
                values = np.fromfile(weight.file, weight.dtype, math.prod(weight.shape), offset=weight.offset)
                self._shared[weight] = self._device.backend.share(values.reshape(weight.shape))
            except Exception as error:
                raise_if_memory(error, self._owner.name, self._device.name)
                raise
        return self._shared[weight]


def _external(model: onnx.ModelProto, path: Path) -> Iterable[tuple[str, _Weight]]:
    for tensor in model.graph.initializer:
        where = {entry.key: entry.value for entry in tensor.external_data}
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if "location" in where and dtype in DTYPES.values():
            file = path.parent / inside(where["location"], path.name)
            yield tensor.name, _Weight(file, int(where.get("offset", 0)), dtype, tuple(tensor.dims))
