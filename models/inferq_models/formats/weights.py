"""Writes a model's weights: inside the .onnx file at first, and beside it once they are many."""

from pathlib import Path

import onnx

INLINE_BYTES = 512 * 2**20
"""An .onnx file cannot pass 2 GB, and whatever is inside it has to be held in memory to be written."""
_SMALL = 4096
_ALIGNMENT = 4096


class WeightFile:
    def __init__(self, graph: Path) -> None:
        graph.parent.mkdir(parents=True, exist_ok=True)
        self._graph = graph
        self._data = graph.with_name(f"{graph.name}.data")
        self._inline = 0

    def keep(self, tensor: onnx.TensorProto) -> onnx.TensorProto:
        """The tensor itself, or one that points into the data file."""
        content = tensor.raw_data
        if len(content) < _SMALL or self._inline + len(content) <= INLINE_BYTES:
            self._inline += len(content)
            return tensor
        with self._data.open("ab") as file:
            # Aligned data can be mapped into memory as it lies.
            file.write(bytes(-file.tell() % _ALIGNMENT))
            where = {"location": self._data.name, "offset": file.tell(), "length": len(content)}
            file.write(content)
        return onnx.TensorProto(
            name=tensor.name,
            data_type=tensor.data_type,
            dims=tensor.dims,
            data_location=onnx.TensorProto.EXTERNAL,
            external_data=[onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in where.items()],
        )

    def save(self, model: onnx.ModelProto) -> None:
        self._graph.write_bytes(model.SerializeToString(deterministic=True))


def save(model: onnx.ModelProto, path: Path) -> None:
    """Writes a model that is wholly in memory."""
    weights = WeightFile(path)
    for tensor in model.graph.initializer:
        if (kept := weights.keep(tensor)) is not tensor:
            tensor.CopyFrom(kept)
    weights.save(model)
