"""Feeds an image model on a GPU: uint8 pixels cross the bus, in batches of a few sizes, into buffers that are kept."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from inferq.errors import InferqError
from inferq.specs import ModelSpec
from inferq.tensors import DTYPES, Tensors
from inferq_models.images.feed import PIXELS
from inferq_models.runtime.backend import Device
from inferq_models.runtime.ort import ort
from inferq_models.runtime.runner import OnnxRunner

_WARMED_SECONDS = 4.0  # of the trial's CPU time for one batch, which is about what the batcher will ask of a GPU


def can_feed(spec: ModelSpec) -> bool:
    preprocess = spec.image and spec.image.preprocess
    if not preprocess or not preprocess.fixed_size or preprocess.pad or len(spec.inputs) > 1:
        return False
    plain = all(each.reshape is None and each.datatype != "BYTES" for each in (*spec.inputs, *spec.outputs))
    return plain and len(spec.inputs[0].shape or ()) == 4


def front_graph(spec: ModelSpec) -> onnx.ModelProto:
    """From uint8 pixels, channels last, to the model's input: what `feed.feed` does, for a device."""
    assert spec.image
    assert spec.image.preprocess
    preprocess, dtype = spec.image.preprocess, DTYPES[spec.inputs[0].datatype]
    steps: list[tuple[str, list[str], dict[str, Any]]] = [("Cast", [], {"to": onnx.TensorProto.FLOAT})]
    constants = {}
    if dtype != np.uint8:
        constants = {"scale": preprocess.scale, "offset": preprocess.offset}
        steps += [("Mul", ["scale"], {}), ("Add", ["offset"], {})]
    if not spec.image.channels_last:
        steps.append(("Transpose", [], {"perm": [0, 3, 1, 2]}))
    steps.append(("Cast", [], {"to": helper.np_dtype_to_tensor_dtype(dtype)}))
    names = [PIXELS, *(f"step{index}" for index in range(1, len(steps))), spec.image.name]
    graph = helper.make_graph(
        [helper.make_node(op, [names[n], *more], [names[n + 1]], **given) for n, (op, more, given) in enumerate(steps)],
        "front",
        [helper.make_tensor_value_info(PIXELS, onnx.TensorProto.UINT8, [None, None, None, 3])],
        [helper.make_tensor_value_info(spec.image.name, helper.np_dtype_to_tensor_dtype(dtype), None)],
        [numpy_helper.from_array(np.array(values, np.float32), name) for name, values in constants.items()],
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])


class PixelRunner(OnnxRunner):
    """Besides the model's own inputs, `run` takes a batch of pictures under the name PIXELS."""

    takes_pixels = True

    def __init__(self, spec: ModelSpec, folder: Path, device: Device) -> None:
        super().__init__(spec, folder, device)
        assert spec.image
        assert spec.image.preprocess
        self._input, self._most = spec.inputs[0], max(spec.max_batch, 1)
        height, width = spec.image.preprocess.fixed_size or (0, 0)
        self._shape = (height, width, 3) if spec.image.channels_last else (3, height, width)
        self._front = self._open(front_graph(spec).SerializeToString())
        self._spare: dict[int, list[Any]] = defaultdict(list)
        # The first run of each size chooses kernels and grows the arena. A size that does not fit is never reached.
        with contextlib.suppress(InferqError):
            for size in sorted({self._padded(1 << power) for power in range(self._most.bit_length() + 1)}):
                if size == 1 or size * spec.trial_seconds <= _WARMED_SECONDS:
                    self.run({PIXELS: np.zeros((size, height, width, 3), np.uint8)}, [])

    def _padded(self, rows: int) -> int:
        return min(1 << (rows - 1).bit_length(), self._most)

    def _compute(self, inputs: Tensors, names: Sequence[str]) -> list[Any]:
        if PIXELS not in inputs:
            return super()._compute(inputs, names)
        pixels = inputs[PIXELS]
        rows, size = len(pixels), self._padded(len(pixels))
        if size > rows:
            pixels = np.concatenate([pixels, np.broadcast_to(pixels[:1], (size - rows, *pixels.shape[1:]))])
        try:
            buffer = self._spare[size].pop()
        except IndexError:
            dtype = DTYPES[self._input.datatype].type
            buffer = ort.OrtValue.ortvalue_from_shape_and_type((size, *self._shape), dtype, self.device.backend.memory)
        front, main = self._front.io_binding(), self._session.io_binding()
        front.bind_cpu_input(PIXELS, np.ascontiguousarray(pixels))
        front.bind_ortvalue_output(self._input.name, buffer)
        self._front.run_with_iobinding(front)
        main.bind_ortvalue_input(self._input.name, buffer)
        for name in names:
            main.bind_output(name)
        self._session.run_with_iobinding(main)
        self._spare[size].append(buffer)
        return [array[:rows] if size > rows else array for array in main.copy_outputs_to_cpu()]
