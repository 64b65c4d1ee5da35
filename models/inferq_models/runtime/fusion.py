"""Rewrites the transformers that inferq builds so that they pass over a GPU's memory less often.

The results are the same but for rounding. On a CPU these forms are slower.
"""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import NodeProto, helper

from inferq_models.formats.declared import PRODUCER
from inferq_models.formats.graph_index import CONTRIB, GraphIndex, drop_unused

_ATTENTION = "MultiHeadAttention"
_WITH_BIAS = {"Gelu": "BiasGelu", "FastGelu": "FastGelu"}


def applies(model: onnx.ModelProto) -> bool:
    """In these graphs all that is normalised after a sum is (batch, tokens, features), as the fused norm needs."""
    return model.producer_name == PRODUCER and any(node.op_type == _ATTENTION for node in model.graph.node)


def fuse(model: onnx.ModelProto) -> None:
    """Changes `model` in place."""
    for rule in (_separate_projections, _drop_attention_biases, _fuse_norm, _fuse_activation):
        _Graph(model.graph).apply(rule)
    drop_unused(model.graph)


class _Graph(GraphIndex):
    def __init__(self, graph: onnx.GraphProto) -> None:
        super().__init__(graph)
        self.makers = {name: node for node in graph.node for name in node.output}
        self._replacements: dict[str, list[NodeProto]] = {}

    def replace(self, node: NodeProto, *nodes: NodeProto) -> None:
        self._replacements[node.output[0]] = list(nodes)

    def apply(self, rule: Callable[[_Graph, NodeProto], None]) -> None:
        for node in self.graph.node:
            rule(self, node)
        nodes = [each for node in self.graph.node for each in self._replacements.get(node.output[0], [node])]
        copies = [NodeProto.FromString(node.SerializeToString()) for node in nodes]
        del self.graph.node[:]
        self.graph.node.extend(copies)

    def only_reader(self, name: str, operator: str) -> NodeProto | None:
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and readers[0].op_type == operator and name not in self.pinned else None

    def linear(self, name: str) -> tuple[NodeProto, NodeProto] | None:
        """The MatMul and the Add of the linear layer that makes `name`, if nothing else reads any part of it."""
        add = self.makers.get(name)
        if not add or add.op_type != "Add" or len(self.readers[name]) != 1 or name in self.pinned:
            return None
        product, bias = self.makers.get(add.input[0]), add.input[1]
        if not product or product.op_type != "MatMul" or not self.only_reader(add.input[0], "Add"):
            return None
        private = self.is_private(product.input[1]) and self.is_private(bias)
        return (product, add) if private and len(self.constants[bias].dims) == 1 else None


def _node(operator: str, inputs: list[str], *outputs: str, domain: str = "") -> NodeProto:
    return helper.make_node(operator, inputs, outputs, name=f"{outputs[0]}.{operator}", domain=domain)


def _separate_projections(graph: _Graph, split: NodeProto) -> None:
    """One product each for query, key and value saves splitting a large one."""
    if split.op_type != "Split" or not all(graph.only_reader(name, _ATTENTION) for name in split.output):
        return
    if linear := graph.linear(split.input[0]):
        product, add = linear
        weights, biases = (np.split(graph[node.input[1]], len(split.output), axis=-1) for node in linear)
        nodes = []
        for name, weight, bias in zip(split.output, weights, biases, strict=True):
            graph[f"{name}.weight"], graph[f"{name}.bias"] = weight, bias
            nodes.append(_node("MatMul", [product.input[0], f"{name}.weight"], f"{name}.product"))
            nodes.append(_node("Add", [f"{name}.product", f"{name}.bias"], name))
        graph.replace(product)
        graph.replace(add)
        graph.replace(split, *nodes)


def _drop_attention_biases(graph: _Graph, attention: NodeProto) -> None:
    """Softmax ignores the key's bias. Its weights add up to one, so the value's bias can join the next layer's."""
    if attention.op_type != _ATTENTION:
        return
    if key := graph.linear(attention.input[1]):
        attention.input[1] = key[0].output[0]
        graph.replace(key[1])
    value, product = graph.linear(attention.input[2]), graph.only_reader(attention.output[0], "MatMul")
    add = product and graph.only_reader(product.output[0], "Add")
    if value and product and add and graph.linear(add.output[0]):
        passed_on = graph[value[1].input[1]].astype(np.float64) @ graph[product.input[1]]
        bias = graph[add.input[1]]
        graph[add.input[1]] = (bias + passed_on).astype(bias.dtype)
        attention.input[2] = value[0].output[0]
        graph.replace(value[1])


def _fuse_norm(graph: _Graph, norm: NodeProto) -> None:
    """A bias, a residual sum and the norm after them become one operator, which also gives the sum."""
    total = graph.makers.get(norm.input[0]) if norm.op_type == "LayerNormalization" else None
    if not total or total.op_type != "Add" or not (linear := graph.linear(total.input[1])):
        return
    product, add = linear
    inputs = [product.output[0], total.input[0], *norm.input[1:], add.input[1]]
    is_kept = len(graph.readers[total.output[0]]) > 1 or total.output[0] in graph.pinned
    outputs = [norm.output[0], "", "", total.output[0]] if is_kept else [norm.output[0]]
    fused = _node("SkipLayerNormalization", inputs, *outputs, domain=CONTRIB)
    fused.attribute.extend(each for each in norm.attribute if each.name == "epsilon")
    graph.replace(add)
    graph.replace(total, fused)
    graph.replace(norm)


def _fuse_activation(graph: _Graph, activation: NodeProto) -> None:
    if activation.op_type in _WITH_BIAS and (linear := graph.linear(activation.input[0])):
        inputs = list(linear[1].input)
        graph.replace(linear[1])
        graph.replace(activation, _node(_WITH_BIAS[activation.op_type], inputs, *activation.output, domain=CONTRIB))
