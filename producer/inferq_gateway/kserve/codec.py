"""The body of an infer call over HTTP: JSON, perhaps followed by the bytes of some of its tensors."""

import functools
import math
from typing import Any

import numpy as np

from inferq.specs import ModelSpec
from inferq.tensors import DTYPES, Array, Tensors, datatype_of
from inferq_gateway import tensor_codec
from inferq_gateway.kserve import protocol
from inferq_gateway.kserve.protocol import Call
from inferq_gateway.memory import costs
from inferq_gateway.tensor_codec import bad, shown

HEADER_LENGTH = "inference-header-content-length"


@functools.lru_cache(maxsize=256)
def body_format(header_length: str | None) -> costs.Format:
    return costs.json_then_binary(int(header_length)) if header_length and _is_count(header_length) else costs.JSON


def _is_count(text: str) -> bool:
    return text.isdecimal() and len(text) <= 18


def split(body: bytes, header_length: str | None) -> tuple[dict[str, Any], memoryview]:
    """The JSON object at the start of the body, and the bytes after it."""
    view, end = memoryview(body), len(body)
    if header_length is not None:
        if not _is_count(header_length) or int(header_length) > end:
            raise bad(f"Inference-Header-Content-Length is {shown(header_length)}, but the body has {end:,} bytes.")
        end = int(header_length)
    fields = tensor_codec.loads(view[:end])
    if not isinstance(fields, dict):
        raise bad("The body is not a JSON object.")
    return fields, view[end:]


def decode(body: bytes, header_length: str | None) -> Call:
    fields, data = split(body, header_length)
    parameters = _parameters(fields)
    binary = parameters.get("binary_data_output") is True
    outputs = []
    for each in _named(fields.get("outputs") or [], "outputs"):
        options = _parameters(each)
        as_bytes = options.get("binary_data", binary) is True
        outputs.append(protocol.wanted(each["name"], options.get("classification", 0), as_bytes))
    if not isinstance(call_id := fields.get("id") or "", str):
        raise bad(f"The id is a string; given: {shown(call_id)}.")
    inputs = decode_inputs(fields.get("inputs"), data)
    return Call(call_id, inputs, tuple(outputs), binary, protocol.own_parameters(parameters))


def decode_raw(body: bytes, model: ModelSpec) -> Call:
    """A body with no JSON is the model's one input, as a batch of one."""
    if len(model.inputs) != 1:
        raise bad(f"A raw binary request suits a model with one input, and {model.ref} has {len(model.inputs)}.")
    (spec,) = model.inputs
    shape = [-1] if spec.shape is None else [1, *spec.shape[1:]] if model.max_batch else list(spec.shape)
    if spec.datatype == "BYTES" and set(shape) <= {1}:
        return Call("", {spec.name: np.array(body, object).reshape(shape)}, ())
    if spec.datatype == "BYTES" or shape.count(-1) > 1:
        raise bad(f"A raw binary request does not say the shape of {spec.name}, which is {spec.datatype} {shape}.")
    free = len(body) // max(abs(math.prod(shape)) * DTYPES[spec.datatype].itemsize, 1)
    shape = [free if length == -1 else length for length in shape]
    return Call("", {spec.name: tensor_codec.from_bytes(spec.name, spec.datatype, shape, body)}, ())


def decode_inputs(entries: object, data: memoryview) -> Tensors:
    inputs: Tensors = {}
    for each in _named(entries, "inputs"):
        name, datatype, shape = each["name"], each.get("datatype"), each.get("shape")
        length = _parameters(each).get("binary_data_size")
        if length is None:
            array = tensor_codec.from_values(name, datatype, shape, each.get("data"))
        elif type(length) is int and 0 <= length <= len(data):
            array, data = tensor_codec.from_bytes(name, datatype, shape, data[:length]), data[length:]
        else:
            raise bad(f"Input {shown(name)} has the binary_data_size {shown(length)}; {len(data):,} bytes are left.")
        tensor_codec.add_input(inputs, name, array)
    if data:
        raise bad(f"The body has {len(data):,} bytes more than the inputs' binary_data_size add up to.")
    return inputs


def _named(entries: object, what: str) -> list[dict[str, Any]]:
    if isinstance(entries, list) and all(isinstance(each, dict) and type(each.get("name")) is str for each in entries):
        return entries
    raise bad(f"`{what}` must be a list of objects, each with a name.")


def _parameters(owner: dict[str, Any]) -> dict[str, Any]:
    parameters = owner.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise bad(f"`parameters` must be an object; given: {shown(parameters)}.")
    protocol.check_parameters(parameters)
    return parameters


def describe(name: str, array: Array) -> dict[str, Any]:
    return {"name": name, "datatype": datatype_of(array), "shape": array.shape}


def encode(name: str, version: str, call: Call, outputs: Tensors) -> tuple[bytes, int | None]:
    """The reply's body and, if bytes follow its JSON, the length of that."""
    as_bytes = {each.name: each.binary for each in call.outputs} or dict.fromkeys(outputs, call.binary)
    entries, blobs = [], []
    for output, binary in as_bytes.items():
        entries.append(entry := describe(output, outputs[output]))
        if binary:
            blobs.append(tensor_codec.to_bytes(outputs[output]))
            entry["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            entry["data"] = tensor_codec.to_values(outputs[output])
    fields = {"model_name": name, "model_version": version, "outputs": entries}
    head = tensor_codec.dumps({"id": call.id, **fields} if call.id else fields)
    return (b"".join((head, *blobs)), len(head)) if blobs else (head, None)
