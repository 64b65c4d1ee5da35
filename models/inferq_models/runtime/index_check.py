"""Checks the indices that a model looks up in its tables, such as token ids.

On a CPU, ONNX Runtime refuses one that is out of range. A GPU or OpenVINO would read zeros, and carry on.
"""

from pathlib import Path

from inferq.tensors import Tensors
from inferq_models.formats import onnxfile

_KEEP_VALUES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


class Lookups:
    """Covers the inputs that reach a table as they are, or only reshaped or cast."""

    def __init__(self, graph: Path) -> None:
        outline = onnxfile.outline(graph).graph
        tables = {each.name: each.dims for each in outline.initializer}
        origins = {each.name: each.name for each in outline.input}
        self._lengths: dict[str, int] = {}
        for node in outline.node:
            if node.op_type in _KEEP_VALUES and node.input[0] in origins:
                origins[node.output[0]] = origins[node.input[0]]
            elif node.op_type == "Gather" and node.input[0] in tables and node.input[1] in origins:
                axis = next((each.i for each in node.attribute if each.name == "axis"), 0)
                name, length = origins[node.input[1]], tables[node.input[0]][axis]
                self._lengths[name] = min(length, self._lengths.get(name, length))

    def check(self, inputs: Tensors) -> None:
        for name, length in self._lengths.items():
            indices = inputs.get(name)
            if indices is not None and indices.dtype.kind in "iu" and indices.size:
                for index in (int(indices.min()), int(indices.max())):
                    if not -length <= index < length:
                        raise ValueError(f"{name} holds {index}, out of data bounds for a table of {length} rows")
