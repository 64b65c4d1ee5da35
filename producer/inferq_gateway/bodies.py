"""Request bodies, decompressed and held to a limit, and the OpenAPI descriptions of those read by hand."""

import asyncio
import tempfile
import zlib
from collections.abc import AsyncGenerator
from typing import IO, Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from starlette.requests import Request

from inferq.errors import InferqError
from inferq.text import printable, size
from inferq_gateway import wire

T = TypeVar("T")

JSON = "application/json"
BINARY = "application/octet-stream"
FILE = {"type": "string", "format": "binary"}
WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}

_JSON_BYTES = 16_000_000  # for bodies that hold neither tensors nor files
_IN_MEMORY_BYTES = 4 << 20
_STEP_BYTES = 1 << 20


class Body(BaseModel):
    """A misspelt field is an error, rather than a job that quietly does something else."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


def described(content: dict[str, Any]) -> dict[str, Any]:
    """The `openapi_extra` for a body with these schemas, by media type."""
    return {"requestBody": {"required": True, "content": {kind: {"schema": each} for kind, each in content.items()}}}


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _check(count: int, limit: int) -> None:
    if count > limit:
        raise InferqError("too_large", f"The request's body is over the limit of {size(limit)}.")


async def chunks(request: Request, limit: int) -> AsyncGenerator[bytes, None]:
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding != "identity" and encoding not in WINDOW_BITS:
        raise wire.bad(f"The Content-Encoding {wire.shown(encoding)} is neither gzip nor deflate.")
    _check(int(request.headers.get("content-length", 0)), limit)
    count = 0
    async for chunk in request.stream() if encoding == "identity" else _inflated(request, encoding):
        count += len(chunk)
        _check(count, limit)
        yield chunk


async def _inflated(request: Request, encoding: str) -> AsyncGenerator[bytes, None]:
    inflater = zlib.decompressobj(WINDOW_BITS[encoding])
    try:
        async for chunk in request.stream():
            while piece := inflater.decompress(inflater.unconsumed_tail + chunk, _STEP_BYTES):
                chunk = b""
                yield piece
                await asyncio.sleep(0)
            if inflater.unused_data:
                raise zlib.error("there is more after its end")
        if not inflater.eof:
            raise zlib.error("it is cut short")
    except zlib.error as error:
        raise wire.bad(f"The body is not valid {encoding}: {error}.") from None


async def save(request: Request, limit: int, file: IO[bytes]) -> None:
    """Writes the body to `file`, and leaves that at its start."""
    try:
        async for chunk in chunks(request, limit):
            await wire.sized(len(chunk), file.write, chunk)
        file.seek(0)
    except OSError as error:
        raise InferqError("unavailable", f"The gateway cannot keep the request's body: {error.strerror}.") from None


async def read(request: Request, limit: int) -> bytes:
    headers = request.headers
    if "content-length" in headers and "content-encoding" not in headers:
        _check(int(headers["content-length"]), limit)
        return await request.body()
    # The size is known only at the end, and what may yet be refused waits on disk.
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
        await save(request, limit, file)
        return await asyncio.to_thread(file.read)


async def read_json(request: Request) -> Any:
    data = await read(request, min(_JSON_BYTES, request.app.state.service.settings.max_request_bytes))
    return await wire.sized(len(data), wire.loads, data) if data else {}


def checked(kind: type[T] | TypeAdapter[T], value: object) -> T:
    try:
        return (kind if isinstance(kind, TypeAdapter) else TypeAdapter(kind)).validate_python(value)
    except ValidationError as error:
        raise invalid(error.errors()[0]) from None


def invalid(problem: Any) -> InferqError:
    """The error for one of pydantic's."""
    where = printable(".".join(map(str, problem["loc"])), 100) or "The body"
    return wire.bad(f"{where} is wrong: {problem['msg']}.")
