"""Submitting jobs."""

from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query
from pydantic import BaseModel, Field, TypeAdapter
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response

from inferq import tensors
from inferq.jobstore.submitter import NewJob
from inferq.records import Record, State
from inferq.submission import callbacks, submit
from inferq.submission.images import check_image
from inferq_gateway import bodies, tensor_codec
from inferq_gateway.bodies import Body
from inferq_gateway.kserve import codec
from inferq_gateway.kserve.http import TENSOR
from inferq_gateway.memory import costs, spool
from inferq_gateway.memory.budget import FREE_BYTES
from inferq_gateway.service import Service
from inferq_gateway.web import ServiceDep, accepted

router = APIRouter(prefix="/v1/jobs", tags=["Jobs"])

_MOST_JOBS = 10_000
_MULTIPART = "multipart/form-data"
_FORM_BYTES = 64 * 1024

IdempotencyKey = Annotated[
    str | None, Header(min_length=1, description="A repeat of the request under this key answers with the same job.")
]


class Accepted(BaseModel):
    id: str
    state: State


class EmbedOptions(BaseModel):
    model: str | None = Field(None, description="NAME, NAME:VERSION or an alias. By default, dinov2-small.")
    key: str | None = Field(None, description="Also stores the embedding under this key.")
    output: str | None = Field(None, description="The output to read, for a model that has several.")
    reuse: bool = Field(True, description="Whether an earlier embedding of the same bytes will do.")
    store: bool = Field(True, description="Whether to keep the embedding in S3, besides in the job's result.")
    callback_url: str | None = Field(None, description="Gets a POST when the job ends.")


class EmbedUrl(Body, EmbedOptions):
    model_config = {"json_schema_extra": {"examples": [{"url": "https://example.org/cat.jpg"}]}}

    url: str


class Text(Body):
    text: str | list[Any] = Field(description="One text, or a list of them.")
    model: str | None = Field(None, description="By default, all-MiniLM-L6-v2.")
    prompt: str | None = None
    key: str | None = None
    reuse: bool = True
    store: bool = True
    callback_url: str | None = None


class Documents(Body):
    query: str
    documents: list[Any]
    model: str | None = Field(None, description="By default, ms-marco-MiniLM-L6-v2.")
    callback_url: str | None = None


class Infer(Body):
    model: str = Field(min_length=1)
    inputs: Any
    outputs: list[str] = Field([], fail_fast=True)
    top_k: int = Field(0, ge=0)
    callback_url: str | None = None


_EMBED_URLS = TypeAdapter[list[EmbedUrl]](Annotated[list[EmbedUrl], Field(max_length=_MOST_JOBS, fail_fast=True)])
_ONE, _FORM, _INFER = (each.model_json_schema() for each in (EmbedUrl, EmbedOptions, Infer))
_FORM["properties"]["file"] = bodies.FILE
_INFER["properties"]["inputs"] = {
    "description": "Nested lists by input name, or tensors as in the Open Inference Protocol.",
    "anyOf": [{"type": "object"}, {"type": "array", "items": TENSOR}],
}
_EMBED = {
    bodies.JSON: {"anyOf": [_ONE, {"type": "array", "items": _ONE, "maxItems": _MOST_JOBS}]},
    _MULTIPART: _FORM,
    bodies.BINARY: bodies.FILE,
}


@router.post(
    "/embed", status_code=202, response_model=Accepted | list[Accepted], openapi_extra=bodies.described(_EMBED)
)
async def embed(
    service: ServiceDep,
    request: Request,
    options: Annotated[EmbedOptions, Query()],
    idempotency_key: IdempotencyKey = None,
) -> Response:
    """Queues a URL, a list of them, or an uploaded image. The query gives the options that the body does not."""
    kind, limit = bodies.media_type(request), service.settings.max_image_bytes
    images: list[tuple[str | bytes, EmbedOptions]]
    several = False
    if kind == _MULTIPART:
        with spool.disk_errors():
            images = [await _read_form(service, request, limit)]
    elif kind == bodies.BINARY or kind.startswith("image/"):
        images = [(await bodies.read(service, request, limit, costs.IMAGE), options)]
    else:
        fields = await bodies.read_json(request)
        several = isinstance(fields, list)
        calls = bodies.checked(_EMBED_URLS, fields) if several else [bodies.checked(EmbedUrl, fields)]
        images = [(each.url, each) for each in calls]

    new_jobs: list[NewJob] = []
    for index, (image, own) in enumerate(images):
        key = f"{idempotency_key}\n{index}" if several and idempotency_key else idempotency_key
        new_jobs += await _new_jobs(service, image, options.model_copy(update=own.model_dump(exclude_unset=True)), key)
    if idempotency_key:
        # Nothing is withdrawn after a failure: the jobs may be an earlier request's, and a repeat completes the list.
        await service.deployment.submitter.submit(new_jobs)
    else:
        await submit.submit(service.deployment, _one_chunk(new_jobs))
    return await _accepted(service, [new_job.id for new_job in new_jobs], bool(idempotency_key), several)


async def _new_jobs(service: Service, image: str | bytes, options: EmbedOptions, key: str | None) -> list[NewJob]:
    check_image(image)
    template = submit.embed_template(output=options.output, reuse=options.reuse, store=options.store)
    chunks = submit.embed_jobs(service.deployment, [image], [options.key], options.model, template, key)
    chunks = callbacks.attached(service.deployment, chunks, options.callback_url)
    return [new_job async for chunk in chunks for new_job in chunk]


async def _one_chunk(new_jobs: list[NewJob]) -> AsyncIterator[list[NewJob]]:
    yield new_jobs


async def _read_form(service: Service, request: Request, limit: int) -> tuple[bytes, EmbedOptions]:
    parser = MultiPartParser(request.headers, bodies.chunks(request, limit + _FORM_BYTES), max_files=1, max_fields=16)
    parser.spool_max_size, parser.max_part_size = spool.IN_MEMORY_BYTES, _FORM_BYTES
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise tensor_codec.bad(f"The body is not a form with one image: {tensor_codec.shown(str(error))}.") from None
    try:
        file = next((each for each in form.values() if isinstance(each, UploadFile)), None)
        if file is None:
            raise tensor_codec.bad("The form has no file. With curl, send it as -F file=@cat.jpg.")
        fields = {name: value for name, value in form.items() if isinstance(value, str) and value}
        if file.size and file.size > FREE_BYTES:
            await service.budget.take(file.size)
        return await file.read(), bodies.checked(EmbedOptions, fields)
    finally:
        await form.close()


def _queues[F: Callable[..., Any]](path: str, schema: dict[str, Any]) -> Callable[[F], F]:
    return router.post(
        path, status_code=202, response_model=Accepted, openapi_extra=bodies.described({bodies.JSON: schema})
    )


@_queues("/infer", _INFER)
async def infer(service: ServiceDep, request: Request, idempotency_key: IdempotencyKey = None) -> Response:
    """Queues tensors for a model."""
    json_length = request.headers.get(codec.HEADER_LENGTH)
    body = await bodies.read(service, request, service.settings.max_request_bytes, codec.body_format(json_length))
    fields, data = await tensor_codec.sized(len(body), codec.split, body, json_length)
    call = bodies.checked(Infer, fields)
    if isinstance(call.inputs, dict):
        spec = await service.deployment.model(call.model)
        inputs = await tensor_codec.sized(len(body), tensors.check_inputs, spec, call.inputs)
    else:
        inputs = await tensor_codec.sized(len(body), codec.decode_inputs, call.inputs, data)
    job = await service.q.infer(
        call.model,
        inputs,
        outputs=call.outputs,
        top_k=call.top_k,
        idempotency_key=idempotency_key,
        callback_url=call.callback_url,
    )
    return await _accepted(service, [job.id], bool(idempotency_key), several=False)


@_queues("/text", Text.model_json_schema())
async def text(service: ServiceDep, request: Request, idempotency_key: IdempotencyKey = None) -> Response:
    """Queues one job that embeds a text, or a list of them."""
    call = bodies.checked(Text, await bodies.read_json(request))
    job = await service.q.embed_text(**dict(call), idempotency_key=idempotency_key)
    return await _accepted(service, [job.id], bool(idempotency_key), several=False)


@_queues("/rerank", Documents.model_json_schema())
async def rerank(service: ServiceDep, request: Request, idempotency_key: IdempotencyKey = None) -> Response:
    """Queues one job that scores documents against a query."""
    call = bodies.checked(Documents, await bodies.read_json(request))
    job = await service.q.rerank(**dict(call), idempotency_key=idempotency_key)
    return await _accepted(service, [job.id], bool(idempotency_key), several=False)


async def _accepted(service: Service, ids: list[str], may_be_old: bool, several: bool) -> Response:
    records = await service.deployment.jobs.read_many(ids) if may_be_old else [None] * len(ids)
    jobs = [
        {"id": each, "state": Record(raw).state if raw else "queued"} for each, raw in zip(ids, records, strict=True)
    ]
    return accepted(jobs, None) if several else accepted(jobs[0], f"/v1/jobs/{ids[0]}")
