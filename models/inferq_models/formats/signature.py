"""A model's inputs and outputs: read from its graph, and checked against what its config declares."""

from collections.abc import Sequence
from math import prod

import onnx

from inferq.specs import ImageInput, Preprocess, Shape, TensorSpec
from inferq.tensors import DTYPES, agree, show_shape
from inferq_models.formats.declared import Declared
from inferq_models.formats.files import refuse
from inferq_models.images.feed import PIXEL_MASK

Specs = tuple[TensorSpec, ...]

_DATATYPES: dict[int, str] = {onnx.helper.np_dtype_to_tensor_dtype(dtype): name for name, dtype in DTYPES.items()}
_MOST_DEFAULTS = 8


def read(model: onnx.ModelProto, declared: Declared) -> tuple[Specs, Specs]:
    weights = {each.name for each in model.graph.initializer}
    # An input with an initializer is optional, but old exporters list every weight so.
    defaults = [each for each in model.graph.input if each.name in weights and model.ir_version >= 4]
    named = {each.name for each in declared.inputs}
    if declared.inputs or declared.max_batch or len(defaults) > _MOST_DEFAULTS:
        defaults = [each for each in defaults if each.name in named]
    inputs = [_from_graph(each, "Input") for each in model.graph.input if each.name not in weights]
    inputs += [_from_graph(each, "Input").but(optional=True) for each in defaults]
    if declared.inputs and (missing := [each.name for each in inputs if each.name not in named and not each.optional]):
        raise refuse(
            f"The graph needs the input {', '.join(missing)}, and the config has only {', '.join(sorted(named))}. "
            "List every input in the config, or none."
        )

    wanted = {each.name for each in declared.outputs}
    outputs = [
        _from_graph(each, "Output").but(optional=False)
        for each in model.graph.output
        if not wanted or each.name in wanted
    ]
    return (
        _reconcile("input", declared.inputs, inputs, [each.name for each in inputs]),
        _reconcile("output", declared.outputs, outputs, [each.name for each in model.graph.output]),
    )


def batch_obstacle(inputs: Specs, outputs: Specs, max_batch: int) -> str | None:
    """Why the first axis cannot be a batch axis, if the shapes alone show that."""
    if not inputs:
        return "it has no inputs"
    for tensor in inputs:
        if not tensor.shape or tensor.shape[0] not in ((-1, 1) if max_batch == 1 else (-1,)):
            return f"input {tensor.name} has {show_shape(tensor.shape)}, with no free first axis"
    for tensor in outputs:
        if tensor.shape is not None and tensor.shape[:1] not in ((-1,), (1,)):
            return f"output {tensor.name} has {show_shape(tensor.shape)}, with no free first axis"
    for tensor in (*inputs, *outputs):
        if tensor.shape and tensor.reshape is not None and tensor.reshape[:1] != tensor.shape[:1]:
            return f"the reshape of {tensor.name} does not keep the first axis"
    return None


def with_batch_axis(tensors: Specs) -> Specs:
    return tuple(
        each.but(shape=each.shape and (-1, *each.shape[1:]), reshape=each.reshape and (-1, *each.reshape[1:]))
        for each in tensors
    )


def image_input(inputs: Specs, preprocess: Preprocess, name: str | None) -> ImageInput:
    required = [each for each in inputs if not each.optional and each.name != PIXEL_MASK]
    if len(required) != 1 or name not in (None, required[0].name):
        raise refuse(
            f"An image model has one input, for the pixels, and this one needs {_names(required) or 'none'}. "
            "Export the image part alone, or add the model without a preprocessor config and call it with infer."
        )
    (tensor,) = required
    if tensor.datatype not in ("UINT8", "FP16", "FP32", "FP64"):
        raise refuse(f"Input {tensor.name} is {tensor.datatype}, and pixels need a float type or UINT8.")
    shape = tensor.shape or (-1, 3, -1, -1)
    if len(shape) not in (3, 4) or shape[:-3] not in ((), (-1,), (1,)) or not {3, -1} & {shape[-3], shape[-1]}:
        raise refuse(
            f"Input {tensor.name} has {show_shape(shape)}, and one RGB image needs [1, 3, height, width] or "
            "[1, height, width, 3]. Export the model with three channels and a free first axis."
        )
    channels_last = shape[-3] != 3 and (shape[-1] == 3 or shape[-3] != -1)
    sides = shape[-3:-1] if channels_last else shape[-2:]
    size = preprocess.fixed_size
    varies = size is None and (preprocess.shortest_edge or preprocess.longest_edge) and -1 not in sides
    if varies or (size and not agree(sides, size)):
        gives = f"{size[0]} x {size[1]}" if size else "a size that depends on the picture"
        raise refuse(
            f"Input {tensor.name} takes images of {sides[0]} x {sides[1]}, and the preprocessor config gives {gives}. "
            "Set its size or crop_size to match."
        )
    return ImageInput(name=tensor.name, preprocess=preprocess, channels_last=channels_last)


def check_lengths(what: str, tensor: TensorSpec) -> None:
    if any(length < -1 for length in (*(tensor.shape or ()), *(tensor.reshape or ()))):
        raise refuse(f"{what} has a length below -1. Use -1 for an axis of any length.")
    if tensor.reshape is not None and _volume(tensor.shape or ()) != _volume(tensor.reshape):
        raise refuse(
            f"{what} has {show_shape(tensor.shape)} and a reshape to {show_shape(tensor.reshape)}. "
            "Give both the same number of elements and of free axes."
        )


def _from_graph(value: onnx.ValueInfoProto, role: str) -> TensorSpec:
    optional = value.type.HasField("optional_type")
    kind = value.type.optional_type.elem_type if optional else value.type
    tensor = kind.tensor_type
    if tensor.elem_type not in _DATATYPES:
        what = (kind.WhichOneof("value") or "unknown").removesuffix("_type")
        what = onnx.TensorProto.DataType.Name(tensor.elem_type) if what == "tensor" else what
        remedy = "Export it as a plain tensor (for scikit-learn, with zipmap=False)"
        raise refuse(
            f"{role} {value.name} has the type {what}, which inferq does not support. "
            + (f"{remedy}, or list only the other outputs in a config." if role == "Output" else "Export it again.")
        )
    lengths = tuple(max(each.dim_value, -1) if each.HasField("dim_value") else -1 for each in tensor.shape.dim)
    shape = lengths if tensor.HasField("shape") else None
    return TensorSpec(name=value.name, datatype=_DATATYPES[tensor.elem_type], shape=shape, optional=optional)


def _reconcile(role: str, declared: Specs, found: Sequence[TensorSpec], choices: Sequence[str]) -> Specs:
    graph = {each.name: each for each in found}
    result: dict[str, TensorSpec] = {}
    for tensor in declared:
        what = f"The config's {role} {tensor.name}"
        if tensor.name in result:
            raise refuse(f"{what} is listed twice. Remove one.")
        if tensor.name not in graph:
            raise refuse(f"{what} is not in the graph, whose {role}s are {', '.join(choices)}.")
        result[tensor.name] = _merge(what, tensor, graph[tensor.name])
    return tuple(result.values() or found)


def _merge(what: str, tensor: TensorSpec, actual: TensorSpec) -> TensorSpec:
    if tensor.datatype not in ("", actual.datatype):
        raise refuse(f"{what} is {tensor.datatype}, and the graph's is {actual.datatype}. Correct the config.")
    if tensor.optional and not actual.optional:
        raise refuse(f"{what} is optional, and the graph cannot do without it. Correct the config.")
    tensor = tensor.but(datatype=actual.datatype)
    if tensor.shape is None:
        return tensor.but(shape=actual.shape)
    check_lengths(what, tensor)
    inner = tensor.shape if tensor.reshape is None else tensor.reshape
    if actual.shape is None:
        return tensor
    if not agree(inner, actual.shape):
        raise refuse(
            f"{what} has {show_shape(inner)}, and the graph's has {show_shape(actual.shape)}. "
            "Correct the config: dims leave out the first axis if, and only if, max_batch_size is above 0."
        )
    if tensor.reshape is not None:
        return tensor
    # Where the graph fixes a length that the config leaves free, other lengths are refused at submit.
    return tensor.but(shape=tuple(map(max, inner, actual.shape, strict=False)))


def _volume(shape: Shape) -> tuple[int, int]:
    return abs(prod(shape)), shape.count(-1)


def _names(tensors: Sequence[TensorSpec]) -> str:
    return ", ".join(each.name for each in tensors)
