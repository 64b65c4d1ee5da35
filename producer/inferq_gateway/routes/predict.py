"""The `:predict` protocol of ONNX Runtime Server."""

import functools
from typing import Any

import numpy as np
from fastapi import APIRouter
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper
from starlette.requests import Request
from starlette.responses import Response

from inferq.tensors import DTYPES, Array, Tensors, datatype_of
from inferq_gateway import bodies, tensor_codec
from inferq_gateway.kserve.http import Version, per_model
from inferq_gateway.kserve.protocol import reference
from inferq_gateway.memory import costs
from inferq_gateway.web import ServiceDep, WhileConnected, result_reply

router = APIRouter(prefix="/v1", tags=["ONNX Runtime Server"])

_PROTOBUF = "application/x-protobuf"
_BINARY_TYPES = (_PROTOBUF, "application/vnd.google.protobuf", bodies.BINARY)
_NUMBERS = {name: helper.np_dtype_to_tensor_dtype(dtype) for name, dtype in DTYPES.items()}
_DATATYPES: dict[int, str] = {number: name for name, number in _NUMBERS.items()}
_FIELDS = {4: costs.FP32_RATE, 6: costs.STRING_RATE, 9: costs.RAW_RATE, 10: costs.FP64_RATE}  # of a TensorProto
_AS_PROTOBUF = costs.Format(costs.RAW_RATE, lambda body: costs.of_protobuf(body, {2: {2: _FIELDS}}))
_AS_JSON = costs.JSON._replace(cost=lambda body: 2 * costs.of_json(body))  # It is parsed, and then made a message.


@functools.cache
def message_types() -> tuple[Any, Any]:
    """PredictRequest and PredictResponse, in a pool of their own."""
    field, onnx_file = descriptor_pb2.FieldDescriptorProto, TensorProto.DESCRIPTOR.file
    file = descriptor_pb2.FileDescriptorProto(
        name="predict.proto", package="onnxruntime.server", syntax="proto3", dependency=[onnx_file.name]
    )
    for name, tensors, number in (("PredictRequest", "inputs", 2), ("PredictResponse", "outputs", 1)):
        message = file.message_type.add(name=name)
        entry = message.nested_type.add(name=f"{tensors.title()}Entry", options={"map_entry": True})
        entry.field.add(name="key", number=1, type=field.TYPE_STRING)
        entry.field.add(name="value", number=2, type_name=".onnx.TensorProto")
        message.field.add(name=tensors, number=number, label=field.LABEL_REPEATED, type_name=entry.name)
    file.message_type[0].field.add(name="output_filter", number=3, label=field.LABEL_REPEATED, type=field.TYPE_STRING)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(onnx_file.serialized_pb)
    types = pool.AddSerializedFile(file.SerializeToString()).message_types_by_name
    request, response = (message_factory.GetMessageClass(types[each.name]) for each in file.message_type)
    return request, response


def _decode(body: bytes, is_json: bool) -> tuple[Tensors, list[str]]:
    request = message_types()[0]()
    try:
        json_format.Parse(body, request, ignore_unknown_fields=True) if is_json else request.ParseFromString(body)
    except (DecodeError, json_format.ParseError, ValueError) as error:
        raise tensor_codec.bad(f"The body is not a PredictRequest: {tensor_codec.shown(str(error))}.") from None
    return {name: _array(name, tensor) for name, tensor in request.inputs.items()}, list(request.output_filter)


def _array(name: str, tensor: Any) -> Array:
    """onnx's own `to_array` is not used, since it would follow `external_data` to this machine's files."""
    if tensor.data_location == TensorProto.EXTERNAL:
        raise tensor_codec.bad(
            f"Input {tensor_codec.shown(name)} refers to external data. Send its values in the request."
        )
    if (datatype := _DATATYPES.get(tensor.data_type)) is None:
        raise tensor_codec.bad(
            f"Input {tensor_codec.shown(name)} has the data_type {tensor.data_type}, which inferq does not take."
        )
    shape = list(tensor.dims)
    if datatype != "BYTES" and (raw := tensor.raw_data):
        return tensor_codec.from_bytes(name, datatype, shape, raw)
    values = list(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
    # Both of these travel in int32_data, FP16 as its bits.
    if datatype == "FP16":
        return tensor_codec.from_values(name, "UINT16", shape, values).view(np.float16)
    return tensor_codec.from_values(name, datatype, shape, list(map(bool, values)) if datatype == "BOOL" else values)


def _encode(outputs: Tensors, as_json: bool) -> bytes:
    response = message_types()[1]()
    for name, array in outputs.items():
        tensor = response.outputs[name]
        tensor.data_type = _NUMBERS[datatype_of(array)]
        tensor.dims.extend(array.shape)
        if array.dtype == object:
            tensor.string_data.extend(tensor_codec.strings(array))
        else:
            tensor.raw_data = array.tobytes()
    return tensor_codec.dumps(json_format.MessageToDict(response)) if as_json else bytes(response.SerializeToString())


@per_model(router.post, ":predict", **bodies.described({_PROTOBUF: bodies.FILE, bodies.JSON: {"type": "object"}}))
async def predict(service: ServiceDep, request: Request, name: str, version: Version) -> Response:
    """Takes a PredictRequest and waits for its PredictResponse, which is binary unless `Accept` asks for JSON."""
    given, accept = bodies.media_type(request), request.headers.get("accept", "")
    if given not in (*_BINARY_TYPES, bodies.JSON):
        raise tensor_codec.bad(f"The Content-Type must be one of {', '.join(_BINARY_TYPES)} and {bodies.JSON}.")
    form = _AS_JSON if given == bodies.JSON else _AS_PROTOBUF
    body = await bodies.read(service, request, service.settings.max_request_bytes, form)
    inputs, wanted = await tensor_codec.sized(len(body), _decode, body, given == bodies.JSON)
    del body
    answer = next((each for each in (*_BINARY_TYPES, bodies.JSON) if each in accept), bodies.BINARY)
    as_json = answer == bodies.JSON
    with WhileConnected(request.receive):
        _, outputs = await service.infer(reference(name, version), inputs, wanted, "json" if as_json else "binary")
    return result_reply(
        service.budget, await tensor_codec.sized(tensor_codec.weight(outputs), _encode, outputs, as_json), answer
    )
