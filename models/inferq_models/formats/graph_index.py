"""Looks up a graph's constants and readers by name, for those who rewrite it."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod

import onnx
from onnx import numpy_helper

from inferq.tensors import Array

CONTRIB = "com.microsoft"
"""The domain of ONNX Runtime's own operators."""


class GraphIndex:
    """`pinned` values are read from outside the graph's own nodes. It does not follow changes to the nodes."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        overridable = {each.name for each in graph.input}
        self.constants = {each.name: each for each in graph.initializer if each.name not in overridable}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self.pinned = {each.name for each in graph.output}
        for node in graph.node:
            for name in node.input:
                self.readers[name].append(node)
            self.pinned |= _read_in_subgraphs(node)

    def __getitem__(self, name: str) -> Array:
        return numpy_helper.to_array(self.constants[name])

    def __setitem__(self, name: str, array: Array) -> None:
        if name not in self.constants:
            self.constants[name] = self.graph.initializer.add()
        self.constants[name].CopyFrom(numpy_helper.from_array(array, name))

    def weight_count(self, nodes: Sequence[onnx.NodeProto]) -> int:
        return sum(prod(self.constants[each.input[1]].dims) for each in nodes if each.input[1] in self.constants)

    def is_private(self, name: str) -> bool:
        return name in self.constants and len(self.readers[name]) == 1 and name not in self.pinned

    def is_linear(self, node: onnx.NodeProto) -> bool:
        weight = self.constants.get(node.input[1]) if node.op_type == "MatMul" else None
        return weight is not None and len(weight.dims) == 2 and weight.data_type == onnx.TensorProto.FLOAT


def drop_unused(graph: onnx.GraphProto) -> None:
    index = GraphIndex(graph)
    for position, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.name in index.constants and not index.readers[tensor.name] and tensor.name not in index.pinned:
            del graph.initializer[position]
    # Exporters record the shapes of weights too, and some of those have changed.
    del graph.value_info[:]


def _read_in_subgraphs(node: onnx.NodeProto) -> set[str]:
    names: set[str] = set()
    for attribute in node.attribute:
        for graph in (attribute.g, *attribute.graphs):
            names.update(each.name for each in graph.output)
            for inner in graph.node:
                names.update(inner.input, _read_in_subgraphs(inner))
    return names


def rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    """Gives a value another name, in subgraphs too."""
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        if value.name == old:
            value.name = new
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
        for attribute in node.attribute:
            for inner in (attribute.g, *attribute.graphs):
                rename(inner, old, new)
