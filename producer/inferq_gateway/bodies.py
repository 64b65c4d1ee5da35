"""Request bodies, decompressed, limited and charged, and the OpenAPI descriptions of those read by hand."""

import asyncio
import io
import zlib
from collections.abc import AsyncGenerator, Callable
from typing import IO, Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from starlette.requests import Request

from inferq.display import printable, size
from inferq.errors import InferqError
from inferq_gateway import tensor_codec
from inferq_gateway.memory import costs, spool
from inferq_gateway.memory.budget import FREE_BYTES
from inferq_gateway.memory.costs import Format
from inferq_gateway.service import Service
from inferq_gateway.web import OWNER

JSON = "application/json"
BINARY = "application/octet-stream"
FILE = {"type": "string", "format": "binary"}
WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}

_JSON_BYTES = 16_000_000  # for bodies that hold neither tensors nor files
_STEP_BYTES = 256 * 1024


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


async def chunks(request: Request, limit: int) -> AsyncGenerator[bytes]:
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding != "identity" and encoding not in WINDOW_BITS:
        raise tensor_codec.bad(f"The Content-Encoding {tensor_codec.shown(encoding)} is neither gzip nor deflate.")
    _check(int(request.headers.get("content-length", 0)), limit)
    count = 0
    async for chunk in request.stream() if encoding == "identity" else _inflated(request, encoding):
        count += len(chunk)
        _check(count, limit)
        yield chunk


async def _inflated(request: Request, encoding: str) -> AsyncGenerator[bytes]:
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
        raise tensor_codec.bad(f"The body is not valid {encoding}: {error}.") from None


def check_json(service: Service, count: int) -> None:
    if count > (limit := service.settings.max_json_bytes):
        raise InferqError(
            "too_large",
            f"The request's JSON is over the limit of {size(limit)} (INFERQ_MAX_JSON_BYTES). Send large tensors as "
            "binary data: tritonclient's set_data_from_numpy, protobuf to :predict, or an .npy file for an embedding.",
        )


async def save(request: Request, limit: int, file: IO[bytes], check: Callable[[int], None] = lambda _: None) -> int:
    """Writes the body to `file`, leaves that at its start, and answers its length. `check` sees the length grow."""
    count = 0
    async for chunk in chunks(request, limit):
        check(count := count + len(chunk))
        if isinstance(file, io.BytesIO):
            file.write(chunk)
        else:
            await tensor_codec.sized(len(chunk), file.write, chunk)
    file.seek(0)
    return count


async def read(service: Service, request: Request, limit: int, form: Format) -> bytes:
    """The whole body. If it is large, this task has a share of the budget for it from here on."""
    headers = request.headers
    length = None if "content-encoding" in headers else headers.get("content-length")
    if length and (count := int(length)) <= FREE_BYTES:
        _check(count, limit)
        return await request.body()
    held = [await _read_large(service, request, limit, form, int(length) if length else None)]
    if len(held[0]) > FREE_BYTES:
        await spool.admit(service.budget, held, form.cost)
    return held.pop()


async def _read_large(service: Service, request: Request, limit: int, form: Format, length: int | None) -> bytes:
    budget = service.budget

    def check(count: int) -> None:
        check_json(service, min(count, form.json_bytes))
        _check(count, limit)
        budget.check(count)

    async def take(count: int) -> None:
        if count > FREE_BYTES:
            await budget.take(min(count * form.rate, budget.largest))

    if length is None:
        with spool.temporary() as file:
            length = await save(request, limit, file, check)
            await take(length)
            return await tensor_codec.sized(length, file.read)
    check(length)
    await take(length)
    with io.BytesIO() as buffer:  # It gives up its bytes without a copy, where a join of the chunks would make one.
        await save(request, limit, buffer)
        return buffer.getvalue()


async def read_json(request: Request) -> Any:
    service: Service = request.app.state.services[OWNER]
    data = await read(service, request, min(_JSON_BYTES, service.settings.max_request_bytes), costs.JSON)
    return await tensor_codec.sized(len(data), tensor_codec.loads, data) if data else {}


def checked[T](kind: type[T] | TypeAdapter[T], value: object) -> T:
    try:
        return (kind if isinstance(kind, TypeAdapter) else TypeAdapter(kind)).validate_python(value)
    except ValidationError as error:
        raise invalid(error.errors()[0]) from None


def invalid(problem: Any) -> InferqError:
    """The error for one of pydantic's."""
    where = printable(".".join(map(str, problem["loc"])), 100) or "The body"
    return tensor_codec.bad(f"{where} is wrong: {problem['msg']}.")
