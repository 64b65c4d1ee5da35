"""The protocol over HTTP."""

import re
import zlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Depends
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from inferq.errors import InferqError
from inferq.tensors import DTYPES
from inferq.triton import config_fields
from inferq_gateway import bodies, tensor_codec
from inferq_gateway.kserve import codec, protocol
from inferq_gateway.kserve.protocol import Protocol
from inferq_gateway.web import CALLER, OWNER, OWNER_ONLY, Json, WhileConnected, error_reply, result_reply

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])

_INFER_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
_OBJECT = {"type": "object"}
TENSOR = {
    "type": "object",
    "required": ["name", "datatype", "shape"],
    "properties": {
        "name": {"type": "string"},
        "datatype": {"enum": list(DTYPES)},
        "shape": {"type": "array", "items": {"type": "integer", "minimum": 0}},
        "data": {"type": "array", "items": {}},
        "parameters": _OBJECT,
    },
}
_OUTPUT = {"type": "object", "required": ["name"], "properties": {"name": {"type": "string"}, "parameters": _OBJECT}}
_CALL = {
    "type": "object",
    "required": ["inputs"],
    "properties": {
        "id": {"type": "string"},
        "inputs": {"type": "array", "items": TENSOR},
        "outputs": {"type": "array", "items": _OUTPUT},
        "parameters": _OBJECT,
    },
}


async def _protocol(request: Request) -> Protocol:
    found: Protocol = request.app.state.kserves[request.scope[CALLER] or OWNER]
    return found


async def _version(request: Request) -> str | None:
    return request.path_params.get("version")


Kserve = Annotated[Protocol, Depends(_protocol)]
Version = Annotated[str | None, Depends(_version)]


def per_model[F: Callable[..., Any]](
    add: Callable[..., Callable[[F], F]], suffix: str, **extra: Any
) -> Callable[[F], F]:
    """Adds a route for a model's newest version, and one for a version by number."""
    version = {"parameters": [{"name": "version", "in": "path", "required": True, "schema": {"type": "string"}}]}
    newest = add("/models/{name}" + suffix, openapi_extra=extra)
    numbered = add("/models/{name}/versions/{version}" + suffix, openapi_extra=extra | version)
    return lambda endpoint: numbered(newest(endpoint))


@per_model(router.post, "/infer", **bodies.described({bodies.JSON: _CALL, bodies.BINARY: bodies.FILE}))
async def infer(kserve: Kserve, request: Request, name: str, version: Version) -> Response:
    """Runs the model and waits for its outputs."""
    service, json_length = kserve.service, request.headers.get(codec.HEADER_LENGTH)
    body = await bodies.read(service, request, service.settings.max_request_bytes, codec.body_format(json_length))
    ref = protocol.reference(name, version)
    if json_length == "0":
        call = await tensor_codec.sized(len(body), codec.decode_raw, body, await service.deployment.model(ref))
    else:
        call = await tensor_codec.sized(len(body), codec.decode, body, json_length)
    del body
    with WhileConnected(request.receive):
        inferred = await kserve.infer(ref, call)
    ran = name.partition(":")[0], inferred.ref.partition(":")[2]
    reply, length = await tensor_codec.sized(
        tensor_codec.weight(inferred.outputs), codec.encode, *ran, call, inferred.outputs
    )
    headers = {} if length is None else {codec.HEADER_LENGTH: str(length)}
    # HTTP libraries list several encodings by habit, and tensors barely shrink. One alone is a caller's choice.
    if (encoding := request.headers.get("accept-encoding", "")) in bodies.WINDOW_BITS:
        reply = await tensor_codec.sized(len(reply), zlib.compress, reply, 1, bodies.WINDOW_BITS[encoding])
        headers["content-encoding"] = encoding
    return result_reply(service.budget, reply, bodies.JSON if length is None else bodies.BINARY, headers)


class InferShortcut:
    """Takes infer calls straight to `infer`: FastAPI's routing and injection would cost a third of the rate."""

    def __init__(self, app: ASGIApp, kserves: Mapping[str, Protocol]) -> None:
        self._app = app
        self._kserves = kserves

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        found = scope["method"] == "POST" and _INFER_PATH.fullmatch(scope["path"])
        if not found:
            return await self._app(scope, receive, send)
        try:
            reply = await infer(self._kserves[scope[CALLER]], Request(scope, receive), found[1], found[2])
        except InferqError as error:
            reply = error_reply(scope["path"], error)
        except ClientDisconnect:
            return None
        return await reply(scope, receive, send)


@router.get("")
async def server_metadata() -> Response:
    return Json(protocol.server_metadata())


@router.get("/health/live")
async def server_live() -> Response:
    return Json({"live": True})


@router.get("/health/ready")
async def server_ready(kserve: Kserve) -> Response:
    ready = await kserve.is_ready()
    return Json({"ready": ready}, 200 if ready else 400)


@router.get("/models/stats")
async def all_statistics(kserve: Kserve) -> Response:
    return Json(await kserve.statistics(None))


@per_model(router.get, "")
async def model_metadata(kserve: Kserve, name: str, version: Version) -> Response:
    return Json(await kserve.metadata(protocol.reference(name, version)))


@per_model(router.get, "/ready")
async def model_ready(kserve: Kserve, name: str, version: Version) -> Response:
    ready = await kserve.is_model_ready(name, version)
    return Json({"name": name, "ready": ready}, 200 if ready else 400)


@per_model(router.get, "/config")
async def model_config(kserve: Kserve, name: str, version: Version) -> Response:
    return Json(config_fields(await kserve.config(protocol.reference(name, version))))


@per_model(router.get, "/stats")
async def model_statistics(kserve: Kserve, name: str, version: Version) -> Response:
    return Json(await kserve.statistics(protocol.reference(name, version)))


@router.post("/repository/index")
async def repository_index(kserve: Kserve, request: Request) -> Response:
    fields = bodies.checked(dict[str, Any], await bodies.read_json(request))
    return Json(await kserve.index(fields.get("ready") is True))


@router.post("/repository/models/{name}/load", dependencies=OWNER_ONLY)
async def load_model(kserve: Kserve, request: Request, name: str) -> Response:
    fields = bodies.checked(dict[str, dict[str, Any]], await bodies.read_json(request))
    await kserve.load(name, fields.get("parameters", {}))
    return Response()


@router.post("/repository/models/{name}/unload", dependencies=OWNER_ONLY)
async def unload_model(kserve: Kserve, name: str) -> Response:
    await kserve.unload(name)
    return Response()


@router.api_route("/{kind}sharedmemory/{rest:path}", methods=["GET", "POST"], include_in_schema=False)
async def shared_memory(rest: str) -> Response:
    # Clients clear all regions when they start, whether or not they go on to use any.
    if rest not in ("status", "unregister"):
        raise tensor_codec.bad(protocol.NO_SHARED_MEMORY)
    return Json([]) if rest == "status" else Response()


@router.api_route("/logging", methods=["GET", "POST"], include_in_schema=False)
@router.api_route("/trace/setting", methods=["GET", "POST"], include_in_schema=False)
@router.api_route("/models/{name}/trace/setting", methods=["GET", "POST"], include_in_schema=False)
async def settings() -> Response:
    raise tensor_codec.bad(protocol.NO_SETTINGS)
