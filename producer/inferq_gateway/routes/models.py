"""Listing, uploading, downloading, aliasing and removing models."""

import shutil
import tempfile
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.types import Receive, Scope, Send

from inferq import models
from inferq.display import printable
from inferq.settings import POOL_PATTERN
from inferq.specs import Pooling, PrecisionChoice, check_name
from inferq.uploads import SOURCE_FOLDER, UploadOptions
from inferq_gateway import bodies, tensor_codec
from inferq_gateway.bodies import Body
from inferq_gateway.memory import spool
from inferq_gateway.routes.submit import Accepted
from inferq_gateway.web import OWNER_ONLY, Json, ServiceDep, accepted

router = APIRouter(prefix="/v1", tags=["Models"])

_TAR_MARK = slice(257, 262)


class Options(BaseModel):  # Not Frozen: its deferred build makes pydantic warn at the first upload.
    """The upload options that fit in a query."""

    version: int | None = None
    precision: PrecisionChoice | None = None
    max_batch: int | None = None
    embedding_output: str | None = None
    pooling: Pooling | None = None
    normalize: bool | None = None
    pool: str | None = Field(None, pattern=POOL_PATTERN)


class FromHub(Body):
    source: str = Field(pattern=r"^hf:.", max_length=300, examples=["hf:facebook/dinov2-small"])


class Alias(Body):
    target: str


@router.get("/models")
async def list_models(service: ServiceDep) -> Response:
    """Every version of every model, and each alias with its target."""
    specs, aliases = await service.deployment.catalog.contents()
    return Json({"models": [spec.model_dump(mode="json") for spec in specs], "aliases": aliases})


@router.get("/models/{name}")
async def get_model(service: ServiceDep, name: str) -> Response:
    """The version that a name, NAME:VERSION or an alias means now."""
    return Json((await service.q.models.get(name)).model_dump(mode="json"))


@router.post(
    "/models/{name}",
    status_code=202,
    dependencies=OWNER_ONLY,
    response_model=Accepted,
    openapi_extra=bodies.described({bodies.BINARY: bodies.FILE, bodies.JSON: FromHub.model_json_schema()}),
)
async def upload_model(
    service: ServiceDep, request: Request, name: str, given: Annotated[Options, Query()]
) -> Response:
    """Adds a version from an .onnx file, a .tar.gz archive or a hub repository. A worker checks it, as a job."""
    deployment, kind = service.deployment, bodies.media_type(request)
    options = bodies.checked(UploadOptions, given.model_dump())
    check_name(name)
    if kind.startswith("multipart/"):
        raise tensor_codec.bad("Send the file itself as the body, not a form. With curl: -X POST -T model.onnx.")
    if kind == bodies.JSON:
        source = bodies.checked(FromHub, await bodies.read_json(request)).source
        job_id = await models.submit_upload(
            deployment, name, {}, source.removeprefix("hf:"), options, printable(source)
        )
    else:
        with spool.disk_errors(), tempfile.NamedTemporaryFile(prefix="inferq-") as file:
            await bodies.save(request, service.settings.max_model_bytes, file)
            called = _file_name(file.read(_TAR_MARK.stop))
            files = {f"{SOURCE_FOLDER}/{called}": Path(file.name)}
            job_id = await models.submit_upload(deployment, name, files, None, options, called)
    return accepted({"id": job_id, "state": "queued"}, f"/v1/jobs/{job_id}")


def _file_name(start: bytes) -> str:
    if not start:
        raise tensor_codec.bad("The body is empty. Send an .onnx file or a .tar.gz archive.")
    if start.startswith(b"\x1f\x8b"):
        return "model.tar.gz"
    return "model.tar" if start[_TAR_MARK] == b"ustar" else "model.onnx"


class _PassingFile(FileResponse):
    """A file whose folder goes once it has been sent, or has failed to be."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            shutil.rmtree(Path(self.path).parent)


@router.get("/models/{name}/download", response_class=FileResponse, dependencies=OWNER_ONLY)
async def download_model(service: ServiceDep, name: str) -> Response:
    """The version as a .tar.gz of a Triton model folder."""
    with spool.disk_errors():
        folder = tempfile.mkdtemp(prefix="inferq-")
        try:
            path = await service.q.models.download(name, folder)
        except BaseException:
            shutil.rmtree(folder)
            raise
    return _PassingFile(path, media_type="application/gzip", filename=path.name)


@router.delete("/models/{name}", status_code=204, dependencies=OWNER_ONLY)
async def remove_model(service: ServiceDep, name: str) -> None:
    """Removes an alias, NAME:VERSION, or all versions of NAME. 409 while anything needs them."""
    await service.q.models.remove(name)


@router.put(
    "/aliases/{name}",
    status_code=204,
    dependencies=OWNER_ONLY,
    openapi_extra=bodies.described({bodies.JSON: Alias.model_json_schema()}),
)
async def set_alias(service: ServiceDep, request: Request, name: str) -> None:
    await service.q.models.alias(name, bodies.checked(Alias, await bodies.read_json(request)).target)
