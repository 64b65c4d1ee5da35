"""Following, cancelling and reading jobs."""

import contextlib
import dataclasses
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from inferq.errors import Code, InferqError, WaitTimeout
from inferq.jobs import AsyncJob
from inferq.messages import Kind
from inferq.records import JobStatus, State
from inferq.submission import callbacks
from inferq_gateway.routes import arrays
from inferq_gateway.web import Json, ServiceDep, Wait, WhileConnected, error_reply

router = APIRouter(prefix="/v1/jobs", tags=["Jobs"])


class Problem(BaseModel):
    code: Code
    message: str


class Job(BaseModel):
    """It also has the job's times, its worker and its seconds per stage."""

    model_config = ConfigDict(extra="allow")

    id: str
    kind: Kind
    state: State
    model: str
    error: Problem | None
    link: str | None = Field(description="A signed link to the .npy or .npz of a job that succeeded.")
    link_expires_at: int | None = Field(description="In an hour, or sooner with the credentials of a role.")
    note: str | None = Field(description="Why a queued job is not moving.")


async def _status(job: AsyncJob[Any], request: Request, wait: float) -> JobStatus:
    if wait:
        with contextlib.suppress(WaitTimeout), WhileConnected(request.receive):
            return await job.wait(wait)
    return await job.status()


@router.get("/{id}", response_model=Job)
async def get_job(service: ServiceDep, request: Request, id: str, wait: Wait = 0) -> Response:
    """Where the job stands."""
    job = await service.job(id)
    status = await _status(job, request, wait)
    described = await callbacks.describe(service.deployment, status)
    if status.kind == "infer" and status.state == "succeeded":
        with contextlib.suppress(InferqError):  # The state is worth having even while S3 is away.
            described |= callbacks.linked(service.deployment, await service.link_outputs(job))
    return Json(described)


@router.delete("/{id}", response_model=Job)
async def cancel_job(service: ServiceDep, id: str) -> Response:
    """Cancels the job unless it has ended. The answer's `state` says which."""
    job = await service.job(id)
    await job.cancel()
    return Json(await callbacks.describe(service.deployment, await job.status()))


@router.get("/{id}/result", responses=arrays.RESPONSES)
async def get_result(
    service: ServiceDep, request: Request, id: str, as_json: arrays.WantsJson, wait: Wait = 0
) -> Response:
    """An embedding as .npy or a model's outputs as .npz, or either as JSON. 409 unless the job has succeeded."""
    job = await service.job(id)
    status = await _status(job, request, wait)
    if status.state != "succeeded":
        unfinished = InferqError("conflict", f"Job {id} is still {status.state}. Add ?wait=SECONDS to wait for it.")
        return error_reply(request.scope["path"], status.error or unfinished, 409)
    if status.kind in ("callback", "link"):
        return Json({})
    if status.kind == "upload":
        return Json(dataclasses.asdict(await job.result()))
    return await arrays.reply(service.budget, await service.result(job, "json" if as_json else "npz"), as_json)
