"""int8 for CPUs: weights are quantised per output channel, and activations as the model runs."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from inferq.errors import InferqError
from inferq.specs import ModelSpec, TensorSpec
from inferq.tensors import Array, Tensors
from inferq_models.formats import weights
from inferq_models.formats.declared import ENTRY
from inferq_models.formats.files import refuse
from inferq_models.formats.graph_index import CONTRIB, GraphIndex, drop_unused
from inferq_models.runtime.backend import Device
from inferq_models.runtime.runner import OnnxRunner

_STRENGTH = 0.5
"""The share of a channel's excess that moves from the activations to the weights."""


def to_int8(
    model: onnx.ModelProto, spec: ModelSpec, calibration: Sequence[Tensors], scratch: Path, device: Device
) -> None:
    """Changes `model` in place."""
    _gemms_to_matmuls(model.graph)
    index = GraphIndex(model.graph)
    linears = [node for node in model.graph.node if index.is_linear(node)]
    if not linears:
        raise refuse(f"int8 applies to matrix products with float32 weights, and {spec.name} has none. Keep fp32.")
    convolutions = [node for node in model.graph.node if node.op_type in ("Conv", "ConvTranspose")]
    if index.weight_count(convolutions) > 2 * index.weight_count(linears):
        raise refuse(f"int8 applies to matrix products, and {spec.name} is mostly convolutions. Keep fp32.")
    norms = {node.output[0]: node for node in model.graph.node if _can_absorb(index, node)}
    hidden = [node.input[0] for node in linears if _is_narrowing(index, node) and node.input[0] not in norms]
    peaks = _peaks(model, spec, [*norms, *hidden], calibration, scratch, device)
    for name in peaks.keys() & norms.keys():
        _move_outliers(index, norms[name], peaks[name])
    for position, node in reversed(list(enumerate(model.graph.node))):
        if index.is_linear(node) and node.input[0] in hidden and node.input[0] in peaks:
            model.graph.node.insert(position, _damp_outliers(index, node, peaks[node.input[0]]))

    index = GraphIndex(model.graph)
    for node in filter(index.is_linear, model.graph.node):
        name = node.input[1]
        if f"{name}.int8" not in index.constants:
            weight = index[name]
            scale = np.maximum(np.abs(weight).max(axis=0) / 127, np.float32(1e-30))
            index[f"{name}.int8"], index[f"{name}.scale"] = np.rint(weight / scale).astype(np.int8), scale
        node.op_type, node.domain = "DynamicQuantizeMatMul", CONTRIB
        node.input[1:] = [f"{name}.int8", f"{name}.scale"]
        _take_bias(index, node)
    drop_unused(model.graph)
    if all(each.domain != CONTRIB for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid(CONTRIB, 1))


def _gemms_to_matmuls(graph: onnx.GraphProto) -> None:
    index = GraphIndex(graph)
    for position, node in reversed(list(enumerate(graph.node))):
        if node.op_type != "Gemm" or not index.is_private(node.input[1]):
            continue
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if (given.get("alpha", 1), given.get("beta", 1), given.get("transA", 0)) != (1, 1, 0):
            continue
        if given.get("transB"):
            index[node.input[1]] = index[node.input[1]].T
        if any(node.input[2:]):
            product = f"{node.output[0]}.product"
            graph.node.insert(position + 1, helper.make_node("Add", [product, node.input[2]], list(node.output)))
            node.output[0] = product
        node.op_type = "MatMul"
        del node.input[2:], node.attribute[:]


def _can_absorb(index: GraphIndex, node: onnx.NodeProto) -> bool:
    """Whether `node` is a layer norm that feeds linear layers alone."""
    if node.op_type != "LayerNormalization" or not all(map(index.is_private, filter(None, node.input[1:]))):
        return False
    readers = index.readers[node.output[0]]
    return (
        len(index.constants[node.input[1]].dims) == 1
        and node.output[0] not in index.pinned
        and bool(readers)
        and all(index.is_linear(each) and index.is_private(each.input[1]) for each in readers)
    )


def _is_narrowing(index: GraphIndex, node: onnx.NodeProto) -> bool:
    """Whether the linear layer `node` looks like the second half of an MLP, and alone reads its input."""
    inputs, outputs = index.constants[node.input[1]].dims
    return inputs >= 2 * outputs and index.is_private(node.input[1]) and len(index.readers[node.input[0]]) == 1


def _peaks(
    model: onnx.ModelProto, spec: ModelSpec, names: list[str], inputs: Sequence[Tensors], folder: Path, device: Device
) -> dict[str, Array]:
    """The largest magnitude that each channel of the named values takes."""
    if not names:
        return {}
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    del probe.graph.output[:]
    probe.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in names)
    weights.save(probe, folder / ENTRY)
    del probe
    outputs = tuple(TensorSpec(name=name, datatype="FP32", shape=None) for name in names)
    runner = OnnxRunner(spec.but(outputs=outputs), folder, device)
    peaks: dict[str, Array] = {}
    for sample in inputs:
        with suppress(InferqError):
            for name, value in runner.run(sample, names).items():
                peak = np.abs(value).reshape(-1, value.shape[-1]).max(axis=0, initial=0)
                peaks[name] = np.maximum(peaks.get(name, 0), peak)
    return peaks


def _move_outliers(index: GraphIndex, norm: onnx.NodeProto, peaks: Array) -> None:
    """Shrinks loud channels in the norm and grows their weights to match, as one scale has to serve all channels."""
    names = [each.input[1] for each in index.readers[norm.output[0]]]
    weight_peaks = np.max([np.abs(index[name]).max(axis=1) for name in names], axis=0)
    factor = np.maximum(peaks, 1e-5) ** _STRENGTH / np.maximum(weight_peaks, 1e-5) ** (1 - _STRENGTH)
    factor = factor.astype(np.float32)
    for name in filter(None, norm.input[1:]):
        index[name] = index[name] / factor
    for name in names:
        index[name] = index[name] * factor[:, None]


def _damp_outliers(index: GraphIndex, node: onnx.NodeProto, peaks: Array) -> onnx.NodeProto:
    """The same after an activation, where it takes a node of its own, which is returned.

    Only the loudest tenth is touched: a neuron that the calibration left quiet may well fire on other inputs.
    """
    floor = max(float(np.quantile(peaks, 0.9)), 1e-5)
    factor = (np.maximum(peaks / floor, 1) ** _STRENGTH).astype(np.float32)
    name, weight = node.input
    index[weight], index[f"{name}.damping"] = index[weight] * factor[:, None], 1 / factor
    node.input[0] = f"{name}.damped"
    return helper.make_node("Mul", [name, f"{name}.damping"], [node.input[0]])


def _take_bias(index: GraphIndex, node: onnx.NodeProto) -> None:
    """Lets the product add its own bias, which saves a pass over the result."""
    readers = index.readers[node.output[0]]
    if len(readers) != 1 or readers[0].op_type != "Add" or node.output[0] in index.pinned:
        return
    (add,) = readers
    bias = next((name for name in add.input if name in index.constants), None)
    if bias and index.constants[bias].dims == index.constants[node.input[2]].dims:
        node.input.extend(["", bias])
        add.op_type = "Identity"
        add.input[:] = [node.output[0]]
