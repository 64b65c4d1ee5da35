"""The protocol over gRPC."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2 as pb

from inferq.errors import InferqError
from inferq.tensors import Tensors, datatype_of
from inferq_gateway import access, wire
from inferq_gateway.kserve import protocol
from inferq_gateway.kserve.protocol import Call, Protocol
from inferq_gateway.service import Inferred
from inferq_gateway.web import STATUSES

_SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_OPEN = ("ServerLive", "ServerReady")
_STREAM_WINDOW = 256
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    409: grpc.StatusCode.ABORTED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}


def _parse(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise wire.bad(f"The request is not a {kind.DESCRIPTOR.name}.") from None


def _decode(request: Any) -> Call:
    # Each read of a field makes an object, so none is read twice.
    given, asked, raw = request.inputs[:], request.outputs[:], request.raw_input_contents[:]
    for each in (request, *given, *asked):
        protocol.check_parameters(each.parameters)
    if raw and len(raw) != len(given):
        raise wire.bad(f"There are {len(given)} inputs, but {len(raw)} raw_input_contents.")
    inputs: Tensors = {}
    for index, each in enumerate(given):
        about = each.name, each.datatype, each.shape[:]
        if raw:
            array = wire.from_bytes(*about, raw[index])
        else:
            array = wire.from_values(*about, [value for _, field in each.contents.ListFields() for value in field])
        wire.add_input(inputs, about[0], array)
    outputs = [protocol.wanted(each.name, _class_count(each.parameters), True) for each in asked]
    return Call(request.id, inputs, tuple(outputs))


def _class_count(parameters: Any) -> object:
    fields = parameters["classification"].ListFields() if "classification" in parameters else ()
    return fields[0][1] if fields else 0


def _encode(model: str, call: Call, inferred: Inferred, streamed: bool) -> bytes:
    reply = pb.ModelInferResponse(model_name=model, model_version=inferred.ref.partition(":")[2], id=call.id)
    described, contents = reply.outputs, reply.raw_output_contents
    for name in dict.fromkeys([each.name for each in call.outputs]) or inferred.outputs:
        array = inferred.outputs[name]
        described.add(name=name, datatype=datatype_of(array), shape=array.shape)
        contents.append(wire.to_bytes(array))
    encoded: bytes = (pb.ModelStreamInferResponse(infer_response=reply) if streamed else reply).SerializeToString()
    return encoded


def _unary(answer: Callable[[bytes], Awaitable[bytes]]) -> Any:
    async def handle(data: bytes, context: Any) -> Any:
        try:
            return await answer(data)
        except InferqError as error:
            await context.abort(_CODES[STATUSES[error.code]], error.message)

    return grpc.unary_unary_rpc_method_handler(handle)


def _refusing(code: Any, message: str) -> Any:
    """As a streaming handler, it is called before any message has been read."""

    async def refuse(_: object, context: Any) -> None:
        await context.abort(code, message)

    return grpc.stream_stream_rpc_method_handler(refuse)


class Handlers(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, kserve: Protocol, token: str | None) -> None:
        self._kserve = kserve
        self._token = token.encode() if token else None
        self._unauthenticated = _refusing(grpc.StatusCode.UNAUTHENTICATED, access.NEEDS_TOKEN)
        no_memory = _refusing(grpc.StatusCode.UNIMPLEMENTED, protocol.NO_SHARED_MEMORY)
        no_settings = _refusing(grpc.StatusCode.UNIMPLEMENTED, protocol.NO_SETTINGS)
        handlers = {
            "ModelInfer": _unary(self._infer),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream),
            "SystemSharedMemoryRegister": no_memory,
            "CudaSharedMemoryRegister": no_memory,
            "TraceSetting": no_settings,
            "LogSettings": no_settings,
        }
        for method in _SERVICE.methods:
            handlers.setdefault(method.name, self._plain(method))
        self._handlers = {f"/{_SERVICE.full_name}/{name}": handler for name, handler in handlers.items()}
        self._open = {f"/{_SERVICE.full_name}/{name}" for name in _OPEN}

    def service(self, call: Any) -> Any:
        if self._token and call.method not in self._open:
            given = dict(call.invocation_metadata or ()).get("authorization", "")
            if not access.bears(given.encode(errors="replace"), self._token):
                return self._unauthenticated
        return self._handlers.get(call.method)

    def _plain(self, method: Any) -> Any:
        async def answer(data: bytes) -> bytes:
            fields = await self._fields(method.name, _parse(getattr(pb, method.input_type.name), data))
            encoded: bytes = getattr(pb, method.output_type.name)(**fields).SerializeToString()
            return encoded

        return _unary(answer)

    async def _fields(self, method: str, request: Any) -> dict[str, Any]:
        kserve = self._kserve
        match method:
            case "ServerLive":
                return {"live": True}
            case "ServerReady":
                return {"ready": await kserve.is_ready()}
            case "ServerMetadata":
                return protocol.server_metadata()
            case "ModelReady":
                return {"ready": await kserve.is_model_ready(request.name, request.version)}
            case "ModelMetadata":
                return await kserve.metadata(protocol.reference(request.name, request.version))
            case "ModelConfig":
                return {"config": await kserve.config(protocol.reference(request.name, request.version))}
            case "ModelStatistics":
                return await kserve.statistics(request.name and protocol.reference(request.name, request.version))
            case "RepositoryIndex":
                return {"models": await kserve.index(request.ready)}
            case "RepositoryModelLoad":
                await kserve.load(request.model_name, request.parameters)
            case "RepositoryModelUnload":
                await kserve.unload(request.model_name)
        # What is left lists or clears shared memory regions, of which there are none.
        return {}

    async def _infer(self, data: bytes, streamed: bool = False) -> bytes:
        request = None
        try:
            request = await wire.sized(len(data), _parse, pb.ModelInferRequest, data)
            call = await wire.sized(len(data), _decode, request)
            inferred = await self._kserve.infer(protocol.reference(request.model_name, request.model_version), call)
        except InferqError as error:
            if not streamed:
                raise
            about = {"id": request.id if request else ""}
            failed: bytes = pb.ModelStreamInferResponse(
                error_message=error.message, infer_response=about
            ).SerializeToString()
            return failed
        return await wire.sized(wire.weight(inferred.outputs), _encode, request.model_name, call, inferred, streamed)

    async def _stream(self, requests: AsyncIterator[bytes], context: Any) -> None:
        """Runs the requests side by side, so that they batch, and answers them in order."""
        pending: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue(_STREAM_WINDOW)

        async def reply() -> None:
            while task := await pending.get():
                await context.write(await task)

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(reply())
            async for data in requests:
                await pending.put(tasks.create_task(self._infer(data, streamed=True)))
            await pending.put(None)


def make_server(kserve: Protocol, token: str | None) -> Any:
    options = {
        "grpc.max_receive_message_length": min(kserve.service.settings.max_request_bytes, 2**31 - 1),
        # By default a second gateway would share the port, and a burst of calls would be partly cancelled.
        "grpc.so_reuseport": 0,
        "grpc.server.max_pending_requests": 100_000,
        "grpc.server.max_pending_requests_hard_limit": 100_000,
    }
    return grpc.aio.server(handlers=[Handlers(kserve, token)], options=[(k, int(v)) for k, v in options.items()])
