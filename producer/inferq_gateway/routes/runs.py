"""Starting and following bulk runs."""

import asyncio
import time
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from inferq.errors import InferqError
from inferq.runs import api
from inferq.runs.options import Options
from inferq.runs.output.folder import check_writable
from inferq_gateway import bodies
from inferq_gateway.bodies import Body
from inferq_gateway.service import Service
from inferq_gateway.web import OWNER_ONLY, Json, ServiceDep, Wait, WhileConnected, accepted

router = APIRouter(prefix="/v1/runs", tags=["Bulk runs"], dependencies=OWNER_ONLY)

_POLL_SECONDS = 0.25


class Start(Body, Options):
    sources: list[str] = Field(
        min_length=1, fail_fast=True, description="Image URLs, and s3:// prefixes, manifests and tars."
    )
    out: str | None = Field(None, description="An s3:// prefix. By default, a new one under runs/ in the bucket.")


@router.post("", status_code=202, openapi_extra=bodies.described({bodies.JSON: Start.model_json_schema()}))
async def start_run(service: ServiceDep, request: Request) -> Response:
    """Starts a run, or resumes the one in `out`. Its input is read and queued after the reply."""
    deployment, call = service.deployment, bodies.checked(Start, await bodies.read_json(request))
    out = call.out or deployment.layout.runs + deployment.new_id()
    await _check_out(service, out)
    run = await api.begin(lambda: deployment, call.sources, out, call, read_local=False)
    service.spawn(run.queue())
    return accepted((await run.progress()).as_json(), f"/v1/runs/{run.id}")


async def _check_out(service: Service, out: str) -> None:
    """Comes before anything is read there, which would be with the gateway's credentials."""
    if not out.startswith("s3://"):
        raise InferqError("forbidden", "The output must be an s3:// prefix.")
    theirs = (prefix for worker in await service.deployment.leases.workers() for prefix in worker.output_allow)
    check_writable(out, service.deployment.layout, tuple(dict.fromkeys((*service.settings.output_allow, *theirs))))


@router.get("")
async def list_runs(service: ServiceDep, limit: Annotated[int, Query(ge=1, le=1000)] = 100) -> Response:
    """The newest runs."""
    return Json([run.as_json() for run in await service.deployment.runs.latest(limit)])


@router.get("/{id}")
async def get_run(service: ServiceDep, request: Request, id: str, wait: Wait = 0) -> Response:
    """The run's state and counts."""
    deadline = time.monotonic() + wait
    with WhileConnected(request.receive):
        while (progress := await service.q.run(id).progress()).state == "running" and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
    return Json(progress.as_json())


@router.delete("/{id}")
async def cancel_run(service: ServiceDep, id: str) -> Response:
    """Stops the run and keeps its finished parts."""
    run = service.q.run(id)
    if (await run.progress()).out.startswith("s3://"):
        await run.cancel()
    else:
        # The folder is on the disk of the command that began the run, which puts it in order.
        await service.deployment.runs.stop(id, None, "cancelled")
    return Json((await run.progress()).as_json())
