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
from inferq_models.images import gpu_layout
from inferq_models.images.feed import DECODED, FILES, LAYOUTS, PIXELS
from inferq_models.runtime.backend import Device
from inferq_models.runtime.ort import ort
from inferq_models.runtime.runner import OnnxRunner

_WARMED_SECONDS = 40.0  # of the trial's CPU time for one batch, which is about what the batcher will ask of a GPU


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
    """Besides the model's own inputs, `run` takes a batch of pictures: as PIXELS or, with a `decoder`, as FILES."""

    takes_pixels = True

    def __init__(self, spec: ModelSpec, folder: Path, device: Device) -> None:
        super().__init__(spec, folder, device)
        assert spec.image
        assert spec.image.preprocess
        self._input, self._most, self._preprocess = spec.inputs[0], max(spec.max_batch, 1), spec.image.preprocess
        height, width = self._preprocess.fixed_size or (0, 0)
        self._pixels_shape = (height, width, 3)
        self._input_shape = self._pixels_shape if spec.image.channels_last else (3, height, width)
        self._front = self._open(front_graph(spec).SerializeToString())
        self._spare: dict[int, list[tuple[Any, Any]]] = defaultdict(list)
        self.decoder = device.decoder if self._preprocess.resample in gpu_layout.FILTERS else None

    def warm_up(self) -> None:
        """The first run of each size chooses kernels and grows the arena. A size that does not fit is never reached."""
        with contextlib.suppress(InferqError):
            for size in sorted({self._padded(1 << power) for power in range(self._most.bit_length() + 1)}):
                if size == 1 or size * self._spec.trial_seconds <= _WARMED_SECONDS:
                    self.run({PIXELS: np.zeros((size, *self._pixels_shape), np.uint8)}, [])

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        if PIXELS not in inputs and FILES not in inputs:
            return super().run(inputs, outputs)
        try:
            return self._run_pictures(inputs, list(dict.fromkeys(outputs or self._outputs)))
        except Exception as error:
            raise self._failure("failed on this input", error) from None

    def _padded(self, rows: int) -> int:
        return min(1 << (rows - 1).bit_length(), self._most)

    def _buffers(self, size: int) -> tuple[Any, Any]:
        """On the device: one for pixels, and one for the model's input."""
        with contextlib.suppress(IndexError):
            return self._spare[size].pop()
        allocate, memory = ort.OrtValue.ortvalue_from_shape_and_type, self.device.backend.memory
        pixels = allocate((size, *self._pixels_shape), np.uint8, memory)
        return pixels, allocate((size, *self._input_shape), DTYPES[self._input.datatype].type, memory)

    def _run_pictures(self, inputs: Tensors, names: Sequence[str]) -> Tensors:
        rows = len(next(iter(inputs.values())))
        pixels, normalised = buffers = self._buffers(size := self._padded(rows))
        front, main, results = self._front.io_binding(), self._session.io_binding(), {}
        if self.decoder and FILES in inputs:
            files, address = inputs[FILES].tolist(), pixels.data_ptr()
            results[DECODED] = self.decoder.decode(files, inputs[LAYOUTS], self._preprocess, address)
            front.bind_ortvalue_input(PIXELS, pixels)
        else:
            given = np.ascontiguousarray(inputs[PIXELS])
            if size > rows:
                given = np.concatenate([given, np.broadcast_to(given[:1], (size - rows, *self._pixels_shape))])
            front.bind_cpu_input(PIXELS, given)
        front.bind_ortvalue_output(self._input.name, normalised)
        self._front.run_with_iobinding(front)
        main.bind_ortvalue_input(self._input.name, normalised)
        for name in names:
            main.bind_output(name)
        self._session.run_with_iobinding(main)
        self._spare[size].append(buffers)
        arrays = (array[:rows] if size > rows else array for array in main.copy_outputs_to_cpu())
        return dict(zip(names, arrays, strict=True)) | results
