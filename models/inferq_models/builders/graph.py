"""A small vocabulary for writing ONNX graphs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from inferq.tensors import Array
from inferq_models.formats.declared import PRODUCER
from inferq_models.formats.files import HUB_CONFIG, refuse
from inferq_models.formats.graph_index import CONTRIB
from inferq_models.formats.weights import WeightFile

Operand = str | Array | float | Sequence[int]
"""A value's name, or a constant. Python floats become float32, and integers int64."""


class Graph:
    def __init__(self, path: Path) -> None:
        self._weights = WeightFile(path)
        self._model = helper.make_model(
            helper.make_graph([], "inferq", [], []),
            opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(CONTRIB, 1)],
            ir_version=8,
            producer_name=PRODUCER,
        )
        self._graph = self._model.graph

    def input(self, name: str, shape: Sequence[int | str], kind: int = onnx.TensorProto.FLOAT) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str, value: str, shape: Sequence[int | str]) -> None:
        self._graph.node.append(helper.make_node("Identity", [value], [name], name=name))
        self._graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))

    def save(self) -> None:
        self._weights.save(self._model)

    def __call__(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        return self.many(1, operator, *operands, **attributes)[0]

    def many(self, count: int, operator: str, *operands: Operand, **attributes: Any) -> list[str]:
        """Adds a node that has `count` outputs."""
        name = f"{operator}_{len(self._graph.node)}"
        outputs = [f"{name}_{index}" for index in range(count)]
        inputs = [self.constant(each) for each in operands]
        self._graph.node.append(helper.make_node(operator, inputs, outputs, name=name, **attributes))
        return outputs

    def constant(self, value: Operand) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
        tensor = numpy_helper.from_array(array, f"constant_{len(self._graph.initializer)}")
        self._graph.initializer.append(self._weights.keep(tensor))
        return tensor.name

    def linear(self, x: str, weights: tuple[Array, Array]) -> str:
        return self("Add", self("MatMul", x, weights[0]), weights[1])

    def norm(self, x: str, weights: tuple[Array, Array], epsilon: float) -> str:
        return self("LayerNormalization", x, *weights, axis=-1, epsilon=float(epsilon))

    def reshape(self, x: str, *shape: int) -> str:
        return self("Reshape", x, shape)

    def transpose(self, x: str, *order: int) -> str:
        return self("Transpose", x, perm=order)

    def slice(self, x: str, axis: int, start: int, stop: int) -> str:
        return self("Slice", x, [start], [stop], [axis])

    def split(self, x: str, axis: int, parts: int) -> list[str]:
        return self.many(parts, "Split", x, axis=axis)

    def attention(self, query: str, key: str, value: str, heads: int, *masks: Operand, causal: bool = False) -> str:
        """`masks` are the keys' padding mask in int32, and then a bias on the scores."""
        options = {"num_heads": heads, "domain": CONTRIB, **({"unidirectional": 1} if causal else {})}
        return self("MultiHeadAttention", query, key, value, *(["", *masks] if masks else []), **options)

    def activation(self, x: str, name: str) -> str:
        """`name` is transformers' name for the function."""
        match name:
            case "gelu":
                return self("Gelu", x, domain=CONTRIB)
            case "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh":
                return self("FastGelu", x, domain=CONTRIB)
            case "quick_gelu":
                return self("QuickGelu", x, alpha=1.702, domain=CONTRIB)
            case "silu" | "swish":
                return self("QuickGelu", x, alpha=1.0, domain=CONTRIB)
            case "relu":
                return self("Relu", x)
        raise refuse(f"{HUB_CONFIG} sets hidden_act to {name!r}, which inferq does not build. Export it to ONNX.")
