"""The HTTP application: its routes, its description, and what stands in front of them."""

import asyncio
import contextlib
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from inferq.errors import InferqError
from inferq_gateway import access, bodies, tensor_codec
from inferq_gateway.kserve import codec, http
from inferq_gateway.kserve.protocol import Protocol
from inferq_gateway.routes import docs, embeddings, health, jobs, models, predict, runs, submit, text
from inferq_gateway.web import OWNER, STOPPING, error_reply

_ABOUT = (
    "A durable queue in front of ONNX Runtime. Submit a job, get its id at once, and fetch the result when it suits."
)
_ERRORS: dict[int | str, dict[str, Any]] = {"4XX": {"description": "An error, with its cause and its remedy."}}


def make_app(kserves: Mapping[str, Protocol], tokens: access.Tokens | None) -> ASGIApp:
    """`kserves` has one for each caller."""
    api = FastAPI(
        title="inferq",
        summary=_ABOUT,
        version=version("inferq"),
        docs=docs.router,
        redirect_slashes=False,
        responses=_ERRORS,
    )
    api.mount(access.ASSETS, docs.assets)
    api.state.kserves, api.state.services = kserves, {caller: each.service for caller, each in kserves.items()}
    # predict comes before models, whose upload route would take NAME:predict for a name.
    for part in (text, submit, jobs, embeddings, runs, predict, models, http, health):
        api.include_router(part.router)
    for kind in (InferqError, RequestValidationError, HTTPException, ClientDisconnect):
        api.add_exception_handler(kind, _answer_error)
    if tokens:
        _describe_token(api)
    origins = kserves[OWNER].service.settings.cors_origins
    app = access.Guard(_answering_at_shutdown(http.InferShortcut(api, kserves)), tokens, origins)
    if not origins:
        return app
    exposed = ["Location", "Retry-After", "Content-Disposition", codec.HEADER_LENGTH]
    return CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed)


def _answering_at_shutdown(app: ASGIApp) -> ASGIApp:
    """uvicorn cancels the requests that are left, such as those that wait for the budget, and would answer 500."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except asyncio.CancelledError:
            with contextlib.suppress(RuntimeError, TimeoutError):  # A reply has begun, or its reader has stalled.
                async with asyncio.timeout(1):
                    await error_reply(scope["path"], InferqError("unavailable", STOPPING))(scope, receive, send)

    return call


async def _answer_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        reply = error_reply(
            path, tensor_codec.bad(f"{error.detail}. The routes are described at /docs."), error.status_code
        )
        reply.headers.update(error.headers or {})
        return reply
    if isinstance(error, RequestValidationError):
        error = bodies.invalid(error.errors()[0])
    return error_reply(path, error if isinstance(error, InferqError) else tensor_codec.bad("The body was cut short."))


def _describe_token(api: FastAPI) -> None:
    """Gives the pages their Authorize button. The guard, not FastAPI, checks the token."""
    schema = api.openapi()
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"token": []}]
    for path in access.OPEN_PATHS & schema["paths"].keys():
        schema["paths"][path]["get"]["security"] = []
