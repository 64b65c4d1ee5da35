"""Health checks and metrics."""

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import PlainTextResponse, Response

from inferq_gateway import metrics
from inferq_gateway.web import OWNER_ONLY, Json, ServiceDep

router = APIRouter(tags=["Health"])


@router.get("/healthz")
async def alive() -> Response:
    """Whether this process serves."""
    return Json({"live": True})


@router.get("/readyz")
async def ready(service: ServiceDep) -> Response:
    """503 when Redis, S3 or all workers are gone."""
    checks = await service.readiness()
    return Json({"ready": all(checks.values()), **checks}, 200 if all(checks.values()) else 503)


@router.get("/metrics", response_class=PlainTextResponse, dependencies=OWNER_ONLY)
async def get_metrics(service: ServiceDep) -> Response:
    """The whole deployment's figures, for Prometheus."""
    return Response(await metrics.render(service.deployment), media_type=CONTENT_TYPE_LATEST)
