"""Callbacks: each is a job of its own, made with the job that it reports on and queued when that one ends."""

import hashlib
import hmac
import re
from collections.abc import AsyncIterator
from typing import Any

from inferq import messages
from inferq.deployment import Deployment
from inferq.display import redact
from inferq.errors import InferqError
from inferq.jobstore.submitter import NewJob, Route
from inferq.records import JobStatus

_URL = re.compile(r"https?://[^\s/?#\ud800-\udfff][^\s\ud800-\udfff]{0,8000}", re.IGNORECASE)


async def attached(
    deployment: Deployment, chunks: AsyncIterator[list[NewJob]], url: str | None
) -> AsyncIterator[list[NewJob]]:
    """The same jobs, each with a callback to `url` if there is one."""
    if url is not None and not _URL.fullmatch(url):
        raise InferqError("bad_input", f"The callback {redact(url)!r} is not an http(s) URL.")
    async for new_jobs in chunks:
        yield [_attach(deployment, new_job, url) for new_job in new_jobs] if url else new_jobs


def _attach(deployment: Deployment, new_job: NewJob, url: str) -> NewJob:
    secret = deployment.settings.callback_secret or deployment.settings.token
    # Redis and the workers get a key that is good for this job alone, never the secret.
    key = hmac.digest(secret.encode(), new_job.id.encode(), "sha256") if secret else None
    request = messages.encode(messages.CallbackRequest(new_job.id, url, key))
    callback = NewJob(deployment.new_id(), Route("callback", "callback", new_job.route.pool), request, redact(url))
    digest = new_job.digest and hashlib.sha256(f"{new_job.digest}{url}".encode()).hexdigest()[:24]
    return new_job._replace(callback=callback, digest=digest)


async def describe(deployment: Deployment, status: JobStatus) -> dict[str, Any]:
    """A job as the gateway and callbacks report it. Only an embedding lies in S3 in a form that callers read."""
    uri = status.uri if status.kind in ("embed", "text") else None
    return status.as_json() | {"uri": uri} | linked(deployment, uri and await deployment.storage.link(uri))


def linked(deployment: Deployment, link: str | None) -> dict[str, Any]:
    return {"link": link, "link_expires_at": link and round(deployment.storage.links_expire_at())}
