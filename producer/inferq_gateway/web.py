"""What the HTTP routes share: the service, the form of errors, and noticing a caller who has left."""

import asyncio
from typing import Annotated, Any

from fastapi import Depends, Query
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from inferq.display import storable
from inferq.errors import Code, InferqError
from inferq_gateway import tensor_codec
from inferq_gateway.memory.budget import FREE_BYTES, Budget
from inferq_gateway.service import Service

CALLER, OWNER = "inferq.caller", ""
"""The key in a request's scope that has its app's name, and the name for the gateway's own token."""
NOT_FOR_APPS = "An app's token may submit jobs and call models. This needs the gateway's INFERQ_TOKEN."
STATUSES: dict[Code, int] = {
    "bad_input": 400,
    "bad_image": 400,
    "bad_model": 400,
    "fetch_failed": 400,
    "fetch_denied": 403,
    "forbidden": 403,
    "unknown_job": 404,
    "unknown_model": 404,
    "unknown_key": 404,
    "cancelled": 409,
    "conflict": 409,
    "too_large": 413,
    "queue_full": 429,
    "model_failed": 500,
    "worker_crashed": 500,
    "unavailable": 503,
    "timeout": 504,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}, 503: {"Retry-After": "5"}}
_UNWATCHED_SECONDS = 0.05
STOPPING = "The gateway is stopping. Send the request again."
_SLICE_BYTES = 256 * 1024


async def _service(request: Request) -> Service:
    service: Service = request.app.state.services[request.scope[CALLER] or OWNER]
    return service


async def _owner_only(request: Request) -> None:
    if request.scope[CALLER] != OWNER:
        raise InferqError("forbidden", NOT_FOR_APPS)


ServiceDep = Annotated[Service, Depends(_service)]
OWNER_ONLY = [Depends(_owner_only)]
Wait = Annotated[float, Query(ge=0, le=3600, description="Seconds to wait for the end before answering.")]


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return tensor_codec.dumps(content)


class _Sliced(Response):
    """Goes out as fast as the client reads, so that its task, and with it its share, lasts as long as its bytes."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for start in range(0, len(self.body), _SLICE_BYTES):
            piece = self.body[start : start + _SLICE_BYTES]
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})


def result_reply(budget: Budget, body: bytes, media_type: str, headers: dict[str, str] | None = None) -> Response:
    """Return it at once: the task's share shrinks to the size of `body`."""
    if len(body) <= FREE_BYTES:
        return Response(body, 200, headers, media_type)
    budget.resize(len(body))
    return _Sliced(body, 200, headers, media_type)


def accepted(content: object, location: str | None) -> Response:
    return Json(content, 202, {"Location": location} if location else None)


def triton_message(error: InferqError) -> str:
    """Triton's clients know an unknown model by these words."""
    return "Request for unknown model: " * (error.code == "unknown_model") + error.message


def error_reply(path: str, error: InferqError, status: int | None = None) -> Response:
    """The error in the form that the protocol at `path` gives it."""
    status = status or STATUSES[error.code]
    message = storable(error.message)
    content: dict[str, object]
    if path == "/v1/embeddings":
        kind = "invalid_request_error" if status < 500 else "server_error"
        content = {"error": {"message": message, "type": kind, "param": None, "code": error.code}}
    elif path in ("/v1/rerank", "/v2/rerank"):  # Cohere's clients read the first, and Jina's the second.
        content = {"message": message, "detail": message, "code": error.code}
    elif path == "/v2" or path.startswith("/v2/"):
        content = {"error": storable(triton_message(error))}
    elif path.startswith("/v1/models/") and path.endswith(":predict"):
        content = {"error_code": status, "error_message": message}
    elif path == "/embedding":
        content = {"detail": message}
    else:
        content = {"error": {"code": error.code, "message": message}}
    return Json(content, status, _HEADERS.get(status))


class WhileConnected:
    """Cancels the block if the caller disconnects. The body must have been read."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive

    def __enter__(self) -> None:
        self._task = asyncio.current_task()
        # Most waits are over before it is worth a task to watch them.
        self._watch: asyncio.TimerHandle | asyncio.Task[None]
        self._watch = asyncio.get_running_loop().call_later(_UNWATCHED_SECONDS, self._begin)

    def _begin(self) -> None:
        self._watch = asyncio.create_task(self._cancel_when_gone())

    async def _cancel_when_gone(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if self._task:
            self._task.cancel()

    def __exit__(self, kind: object, *_: object) -> None:
        self._watch.cancel()
        if kind is asyncio.CancelledError and self._task:
            self._task.uncancel()
            # A caller who is still there to read this was cancelled by the server's shutdown.
            raise InferqError("unavailable", STOPPING) from None
