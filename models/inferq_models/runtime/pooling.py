"""Pooling and normalising, as ONNX nodes.

A model that takes tensors gets them appended to its graph. For an image model, which may be Python code and may have
several outputs to choose from, they run as a graph of their own.
"""

from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from inferq.errors import InferqError
from inferq.specs import EmbeddingSpec, ModelSpec, Pooling, Shape
from inferq.tensors import Array
from inferq_models.formats.declared import Head
from inferq_models.runtime.ort import small_session

if TYPE_CHECKING:
    import onnx


def pooled_shape(shape: Shape, pooling: str | None) -> Shape:
    """Of one row. Two axes are read as (tokens, features), and three as (features, rows, columns)."""
    if len(shape) == 2 and pooling != "none":
        return shape[1:]
    return shape[:1] if len(shape) == 3 and pooling == "mean" else shape


def append(graph: onnx.GraphProto, x: str, shape: Shape, head: Head, output: str, mask: str | None = None) -> None:
    """Makes `output` from `x`, whose rows have `shape`. Uses only operators that are the same in every opset."""
    from onnx import TensorProto, helper, numpy_helper

    def node(operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{output}.{len(graph.node)}"
        graph.node.append(helper.make_node(operator, inputs, [name], name=name, **attributes))
        return name

    def constant(value: ArrayLike) -> str:
        return node("Constant", value=numpy_helper.from_array(np.asarray(value)))

    counted = mask and node("Reshape", node("Cast", mask, to=TensorProto.FLOAT), constant([0, 1, -1]))
    if (pooled := pooled_shape(shape, head.pooling)) == shape:
        pass
    elif head.pooling == "cls":
        x = node("Gather", x, constant(0), axis=1)
    elif head.pooling == "mean" and counted:
        x = node("Flatten", node("MatMul", node("LpNormalization", counted, p=1, axis=2), x))
    else:
        x = node("Transpose", x, perm=[0, 2, 1]) if len(shape) == 2 else x
        if counted:
            x = node("Add", x, node("Mul", node("Sub", counted, constant(np.float32(1))), constant(np.float32(1e4))))
        x = node("Flatten", node("GlobalMaxPool" if head.pooling == "max" else "GlobalAveragePool", x))
    for weight, bias, activation in head.dense:
        x, pooled = node("Add", node("MatMul", x, constant(weight)), constant(bias)), (*pooled[:-1], len(bias))
        x = node(activation, x) if activation else x
    if head.normalize and pooled:  # In double precision, since the squares of large values overflow.
        x = node("LpNormalization", node("Cast", x, to=TensorProto.DOUBLE), axis=1 if len(pooled) == 3 else len(pooled))
    graph.node.append(helper.make_node("Cast", [x], [output], to=TensorProto.FLOAT))
    lengths = [None, *(None if each < 0 else each for each in pooled)]
    graph.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, lengths))


def extract(spec: ModelSpec, output: str, array: Array) -> Array:
    """One image's embedding."""
    settings = spec.embedding or EmbeddingSpec()
    # A copy, so that a kept embedding does not keep its whole batch.
    vector = np.array(array[0] if array.shape[:1] == (1,) else array, np.float32)
    if settings.normalize or pooled_shape(vector.shape, settings.pooling) != vector.shape:
        vector = _session(vector.ndim, settings.pooling, settings.normalize).run(None, {"x": vector[None]})[0][0]
    if not np.isfinite(vector).all():
        remedy = "Check the model and its preprocessing." if spec.precision == "fp32" else "Try it in fp32."
        raise InferqError("model_failed", f"Output {output} of {spec.ref} holds NaN or infinity. {remedy}")
    return vector[None] if settings.keep_batch_axis else vector


@cache
def _session(axes: int, pooling: Pooling, normalize: bool) -> Any:
    import onnx

    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 19]> pooling (float[] x) => () {}')
    append(model.graph, "x", (-1,) * axes, Head(pooling, normalize=normalize), "y")
    return small_session(model)
