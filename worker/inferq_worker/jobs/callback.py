"""The `callback` job: tells a URL how another job ended."""

import asyncio
import hmac
import json
import time
from typing import Any

import aiohttp
from yarl import URL

from inferq.concurrency.backoff import Backoff
from inferq.display import redact
from inferq.errors import InferqError
from inferq.messages import CallbackRequest
from inferq.records import Record
from inferq.submission.callbacks import describe
from inferq_worker.context import Context
from inferq_worker.fetching.downloads import as_given, explain, may_pass, retry_after
from inferq_worker.work.errors import OriginFault
from inferq_worker.work.item import Item

_ANSWER_SECONDS = 15
_LONGEST_WAIT = 300


async def run(context: Context, item: Item) -> list[dict[str, Any]]:
    request: CallbackRequest = item.delivery.request(item.id)
    item.park()
    raw = await context.jobs.read(request.job)
    if raw is None:  # The job was forgotten, so its owner has read it or never had its id.
        return [{}]
    url, name, status = as_given(request.url), f"The callback {redact(request.url)}", Record(raw).status()

    async def attempt() -> None:
        await item.delivery.check(item.id)
        await _post(context, url, name, json.dumps(await describe(context, status)).encode(), request.key)

    await Backoff(1, _LONGEST_WAIT, tries=context.settings.callback_tries).retry(attempt)
    return [{}]


async def _post(context: Context, url: URL, name: str, body: bytes, key: bytes | None) -> None:
    headers = {"Content-Type": "application/json", "Accept": "*/*"}
    if key:
        now = int(time.time())
        headers["Inferq-Signature"] = f"t={now},v1={hmac.digest(key, b'%d.%s' % (now, body), 'sha256').hex()}"
    try:
        async with (
            asyncio.timeout(_ANSWER_SECONDS),
            context.fetcher.connections.request("POST", url, headers, data=body) as response,
        ):
            status, wait = response.status, retry_after(response.headers.get("Retry-After", ""))
    except TimeoutError:
        raise OriginFault("timeout", f"{name} did not answer within {_ANSWER_SECONDS} s.") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise explain(error, url, name) from None
    if may_pass(status):
        fault = OriginFault("fetch_failed", f"{name} answered {status}.")
        fault.wait = wait
        raise fault
    if status >= 300:
        raise InferqError("fetch_failed", f"{name} answered {status}. It must answer 2xx, and may not redirect.")
