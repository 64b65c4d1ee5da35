"""Callbacks: each is a job of its own, made with the job that it reports on and queued when that one ends."""

import hashlib
import hmac
import re
from collections.abc import AsyncIterator
from typing import Any

from inferq import messages
from inferq.deployment import Deployment
from inferq.errors import InferqError
from inferq.jobstore.submitter import Draft, Route
from inferq.records import JobStatus
from inferq.text import redact

_URL = re.compile(r"https?://[^\s/?#\ud800-\udfff][^\s\ud800-\udfff]{0,8000}", re.IGNORECASE)


def route(pool: str) -> Route:
    return Route("callback", "callback", pool)


async def attached(
    deployment: Deployment, chunks: AsyncIterator[list[Draft]], url: str | None
) -> AsyncIterator[list[Draft]]:
    """The same jobs, each with a callback to `url` if there is one."""
    if url is not None and not _URL.fullmatch(url):
        raise InferqError("bad_input", f"The callback {redact(url)!r} is not an http(s) URL.")
    async for drafts in chunks:
        yield [_attach(deployment, draft, url) for draft in drafts] if url else drafts


def _attach(deployment: Deployment, draft: Draft, url: str) -> Draft:
    secret = deployment.settings.callback_secret or deployment.settings.token
    # Redis and the workers get a key that is good for this job alone, never the secret.
    key = hmac.digest(secret.encode(), draft.id.encode(), "sha256") if secret else None
    request = messages.encode(messages.CallbackRequest(draft.id, url, key))
    callback = Draft(deployment.new_id(), route(draft.route.pool), request, redact(url))
    digest = draft.digest and hashlib.sha256(f"{draft.digest}{url}".encode()).hexdigest()[:24]
    return draft._replace(callback=callback, digest=digest)


async def describe(deployment: Deployment, status: JobStatus) -> dict[str, Any]:
    """A job as the gateway and callbacks report it. Only an embedding lies in S3 in a form that callers read."""
    uri = status.uri if status.kind == "embed" else None
    return status.as_json() | {"uri": uri, "link": uri and await deployment.storage.link(uri)}
