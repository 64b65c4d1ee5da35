"""The `link` job: passes a job's outcome on to the Celery tasks that were linked or chained to it."""

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import kombu.exceptions
import redis
from celery.app.task import Context as Request
from kombu.utils import json

from inferq.display import printable
from inferq.errors import InferqError, JobFailed, Unavailable
from inferq.messages import LinkRequest
from inferq_worker.celery_app import make_app
from inferq_worker.context import Context
from inferq_worker.work.item import Item

_thread = ThreadPoolExecutor(1, "link")  # Celery's result backend belongs to one thread.


async def run(context: Context, item: Item) -> list[dict[str, Any]]:
    request: LinkRequest = item.delivery.request(item.id)
    item.park()
    raw = await context.jobs.read(request.job)
    outcome: Any = InferqError("unknown_job", "The job's record was dropped before its result was passed on.")
    if raw is not None:
        record = json.loads(raw)
        outcome = record["result"] if record["status"] == "SUCCESS" else InferqError(*record["result"]["exc_message"])
    await item.delivery.check(item.id)
    await send(context, request.following, outcome)
    return [{}]


async def send(context: Context, following: str, outcome: object) -> None:
    """`outcome` is a result, or an InferqError."""
    try:
        await asyncio.get_running_loop().run_in_executor(_thread, _send, context, following, outcome)
    except (kombu.exceptions.OperationalError, redis.RedisError, OSError) as error:
        raise Unavailable(f"A linked task could not be sent: {type(error).__name__}.") from None
    except Exception as error:  # Celery raises whatever a malformed signature leads to.
        if not isinstance(outcome, InferqError):
            raise InferqError("bad_input", f"A linked task is malformed: {printable(repr(error), 200)}.") from None


def _send(context: Context, following: str, outcome: object) -> None:
    app, request = _app(context), Request(json.loads(following), delivery_info={})
    if isinstance(outcome, InferqError):
        error = JobFailed(outcome.code, outcome.message)
        # Storing it for the rest of a chain lets whoever waits for that hear of it. The job has its own record.
        app.backend.mark_as_failure(request.id, error, request=request, store_result=False)
        for each in request.chain or ():
            if task_id := each.get("options", {}).get("task_id"):
                app.backend.mark_as_failure(task_id, error)
        return
    family = {"parent_id": request.id, "root_id": request.root_id or request.id}
    for callback in request.callbacks or ():
        app.signature(callback).apply_async((outcome,), **family)
    if request.chain:
        app.signature(request.chain[-1]).apply_async((outcome,), chain=request.chain[:-1], **family)
    app.backend.mark_as_done(request.id, outcome, request, store_result=False)  # for a chord that it is part of


@functools.cache
def _app(context: Context) -> Any:
    app = make_app(context.settings)
    app.conf.task_default_queue = "celery"
    app.set_current()
    app.backend.on_task_call = lambda *_: None  # Nothing here waits for the tasks that it sends.
    return app
