"""The protocol over gRPC."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2 as pb

from inferq.display import size
from inferq.errors import InferqError
from inferq.tensors import Tensors, datatype_of
from inferq_gateway import access, tensor_codec
from inferq_gateway.kserve import protocol
from inferq_gateway.kserve.intake import Intake
from inferq_gateway.kserve.protocol import Call, Protocol
from inferq_gateway.memory.budget import FREE_BYTES
from inferq_gateway.service import Inferred
from inferq_gateway.web import NOT_FOR_APPS, OWNER, STATUSES, triton_message

_SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_OPEN = ("ServerLive", "ServerReady")
_OWNER_ONLY = ("RepositoryModelLoad", "RepositoryModelUnload")
_STREAM_WINDOW = 256
_UNTIMED = contextlib.nullcontext()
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
        raise tensor_codec.bad(f"The request is not a {kind.DESCRIPTOR.name}.") from None


def _decode(request: Any) -> Call:
    # Each read of a field makes an object, so none is read twice.
    given, asked, raw = request.inputs[:], request.outputs[:], request.raw_input_contents[:]
    protocol.check_parameters(parameters := _values(request.parameters))
    for each in (*given, *asked):
        protocol.check_parameters(each.parameters)
    if raw and len(raw) != len(given):
        raise tensor_codec.bad(f"There are {len(given)} inputs, but {len(raw)} raw_input_contents.")
    inputs: Tensors = {}
    for index, each in enumerate(given):
        about = each.name, each.datatype, each.shape[:]
        if raw:
            array = tensor_codec.from_bytes(*about, raw[index])
        else:
            array = tensor_codec.from_values(
                *about, [value for _, field in each.contents.ListFields() for value in field]
            )
        tensor_codec.add_input(inputs, about[0], array)
    outputs = [protocol.wanted(each.name, _values(each.parameters).get("classification", 0), True) for each in asked]
    return Call(request.id, inputs, tuple(outputs), True, protocol.own_parameters(parameters))


def _values(parameters: Any) -> dict[str, object]:
    return {name: value for name in parameters for _, value in parameters[name].ListFields()} if parameters else {}


def _encode(model: str, call: Call, inferred: Inferred, streamed: bool) -> bytes:
    reply = pb.ModelInferResponse(model_name=model, model_version=inferred.ref.partition(":")[2], id=call.id)
    described, contents = reply.outputs, reply.raw_output_contents
    for name in dict.fromkeys([each.name for each in call.outputs]) or inferred.outputs:
        array = inferred.outputs[name]
        described.add(name=name, datatype=datatype_of(array), shape=array.shape)
        contents.append(tensor_codec.to_bytes(array))
    encoded: bytes = (pb.ModelStreamInferResponse(infer_response=reply) if streamed else reply).SerializeToString()
    return encoded


def _failure(error: InferqError, call_id: str) -> bytes:
    reply = pb.ModelStreamInferResponse(error_message=triton_message(error), infer_response={"id": call_id})
    return bytes(reply.SerializeToString())


def _unary(answer: Callable[[Any], Awaitable[bytes]]) -> Any:
    """To a client it is unary. A unary handler would be called only once grpc had read the whole message."""

    async def handle(_: object, context: Any) -> Any:
        try:
            return await answer(context)
        except InferqError as error:
            await context.abort(_CODES[STATUSES[error.code]], triton_message(error))

    return grpc.stream_unary_rpc_method_handler(handle)


def _refusing(code: Any, message: str) -> Any:
    """As a streaming handler, it is called before any message has been read."""

    async def refuse(_: object, context: Any) -> None:
        await context.abort(code, message)

    return grpc.stream_stream_rpc_method_handler(refuse)


class _Guard(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, handlers: Mapping[str, Handlers], tokens: access.Tokens | None) -> None:
        self._handlers, self._tokens = handlers, tokens
        self._unauthenticated = _refusing(grpc.StatusCode.UNAUTHENTICATED, access.NEEDS_TOKEN)
        self._open = {f"/{_SERVICE.full_name}/{name}" for name in _OPEN}

    def service(self, call: Any) -> Any:
        caller: str | None = OWNER
        if self._tokens and call.method not in self._open:
            given = dict(call.invocation_metadata or ()).get("authorization", "")
            caller = self._tokens.caller(given.encode(errors="replace"))
        return self._unauthenticated if caller is None else self._handlers[caller].by_method.get(call.method)


class Handlers:
    """Those of one caller."""

    def __init__(self, kserve: Protocol, intake: Intake, *, is_app: bool) -> None:
        self._kserve, self._intake, self._budget = kserve, intake, kserve.service.budget
        no_memory = _refusing(grpc.StatusCode.UNIMPLEMENTED, protocol.NO_SHARED_MEMORY)
        no_settings = _refusing(grpc.StatusCode.UNIMPLEMENTED, protocol.NO_SETTINGS)
        handlers = {
            "ModelInfer": _unary(self._call),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream),
            "SystemSharedMemoryRegister": no_memory,
            "CudaSharedMemoryRegister": no_memory,
            "TraceSetting": no_settings,
            "LogSettings": no_settings,
        }
        for method in _SERVICE.methods:
            handlers.setdefault(method.name, self._plain(method))
        if is_app:
            handlers |= dict.fromkeys(_OWNER_ONLY, _refusing(grpc.StatusCode.PERMISSION_DENIED, NOT_FOR_APPS))
        self.by_method = {f"/{_SERVICE.full_name}/{name}": handler for name, handler in handlers.items()}

    def _plain(self, method: Any) -> Any:
        async def answer(context: Any) -> bytes:
            # Those that need no token have no fields, so what a stranger sends is never read.
            data = b"" if method.name in _OPEN else await self._intake.read(context)
            if len(data) > FREE_BYTES:
                raise InferqError("too_large", f"A {method.name} request is over the limit of {size(FREE_BYTES)}.")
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

    async def _call(self, context: Any) -> bytes:
        reply = await self._infer(await self._intake.receive(context))
        if len(reply) > FREE_BYTES:
            self._intake.limit_task()  # grpc goes on to send the reply in this task.
        return reply

    async def _infer(self, held: list[bytes], streamed: bool = False, after: Awaitable[None] | None = None) -> bytes:
        """Takes the message out of `held`, so that it is not kept while the job runs."""
        count, call_id = len(held[0]), ""
        try:
            request = await tensor_codec.sized(count, _parse, pb.ModelInferRequest, held.pop())
            call_id, name, version = request.id, request.model_name, request.model_version
            call = await tensor_codec.sized(count, _decode, request)
            del request
            inferred = await self._kserve.infer(protocol.reference(name, version), call, after)
        except InferqError as error:
            if not streamed:
                raise
            self._budget.release()
            return _failure(error, call_id)
        reply = await tensor_codec.sized(tensor_codec.weight(inferred.outputs), _encode, name, call, inferred, streamed)
        if len(reply) > FREE_BYTES:
            self._budget.resize(2 * len(reply))  # grpc sends a copy.
        return reply

    async def _stream(self, _: object, context: Any) -> None:
        """Runs the requests side by side, so that they batch, and answers them in order.

        A reply takes its share only when it is next, since it might otherwise keep an earlier one from having any.
        """
        window = asyncio.Semaphore(_STREAM_WINDOW)

        async def answer(given: list[bytes] | bytes, after: asyncio.Task[None] | None) -> None:
            reply = given if isinstance(given, bytes) else await self._infer(given, True, after)
            if after:
                await after
            async with asyncio.timeout(self._intake.message_seconds) if len(reply) > FREE_BYTES else _UNTIMED:
                await context.write(reply)
            window.release()

        async def receive() -> list[bytes] | bytes:
            """A request, or the reply that refuses it."""
            try:
                return await self._intake.receive(context, streamed=True)
            except InferqError as error:
                self._budget.release()
                return _failure(error, "")

        # Left to a first write that times out, this would be sent again with the status, which grpc refuses.
        await context.send_initial_metadata(())
        last = None
        try:
            async with asyncio.TaskGroup() as tasks:
                while given := await receive():
                    self._budget.pass_to(last := tasks.create_task(answer(given, last)))
                    await window.acquire()
        except* TimeoutError:
            context.set_code(grpc.StatusCode.DEADLINE_EXCEEDED)
            context.set_details("A reply was not read in 4 x INFERQ_GATEWAY_STALL_SECONDS. Read replies as they come.")


def make_server(kserves: Mapping[str, Protocol], intake: Intake, tokens: access.Tokens | None) -> Any:
    options = {
        **intake.options(),
        # By default a second gateway would share the port, and a burst of calls would be partly cancelled.
        "grpc.so_reuseport": 0,
        "grpc.server.max_pending_requests": 100_000,
        "grpc.server.max_pending_requests_hard_limit": 100_000,
    }
    handlers = {caller: Handlers(each, intake, is_app=caller != OWNER) for caller, each in kserves.items()}
    return grpc.aio.server(handlers=[_Guard(handlers, tokens)], options=[(k, int(v)) for k, v in options.items()])
