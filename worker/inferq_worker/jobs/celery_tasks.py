"""Turns the tasks that stock Celery apps send into ordinary jobs, which keep the tasks' ids."""

import abc
import base64
import logging
import re
import time
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Any

from kombu.utils import json
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from inferq import messages, records
from inferq.deployment import Deployment, GivenId
from inferq.display import printable
from inferq.errors import InferqError
from inferq.jobstore.leases import Deferral, Dropped
from inferq.jobstore.submitter import NewJob, Route
from inferq.settings import APP_PATTERN, DEFAULT_POOL
from inferq.specs import DEFAULT_RERANKER, DEFAULT_TEXT_MODEL
from inferq.submission import submit, texts
from inferq.submission.images import check_image
from inferq_worker.context import Context
from inferq_worker.jobs import link
from inferq_worker.work.blame import Blame, blame, explained
from inferq_worker.work.delivery import Taken

log = logging.getLogger(__name__)

Jobs = AsyncIterator[list[NewJob]]

_ID = re.compile(r"\w[\w.:-]{0,127}", re.ASCII)
_FOR_LINKS = ("id", "root_id", "group", "group_index")


class _Call(BaseModel):
    """A task's arguments. Those without names fill the fields in their order."""

    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    app: str | None = Field(None, pattern=APP_PATTERN)

    @abc.abstractmethod
    def jobs(self, deployment: Deployment, job_id: GivenId) -> Jobs: ...


class _Embed(_Call):
    url: str | bytes
    model: str | None = None
    key: str | None = None
    output: str | None = None
    reuse: bool = True
    store: bool = True

    def jobs(self, deployment: Deployment, job_id: GivenId) -> Jobs:
        check_image(self.url)
        template = submit.embed_template(output=self.output, reuse=self.reuse, store=self.store)
        return submit.embed_jobs(deployment, [self.url], [self.key], self.model, template, job_id)


class _Text(_Call):
    text: str | list[Any]
    model: str | None = None
    prompt: str | None = None
    key: str | None = None
    reuse: bool = True
    store: bool = True

    def jobs(self, deployment: Deployment, job_id: GivenId) -> Jobs:
        request = texts.embedding(self.text, self.prompt, self.key, self.reuse, self.store)
        return texts.jobs(deployment, self.model or DEFAULT_TEXT_MODEL, request, job_id, None)


class _Rerank(_Call):
    query: str
    documents: list[Any]
    model: str | None = None

    def jobs(self, deployment: Deployment, job_id: GivenId) -> Jobs:
        request = texts.reranking(self.query, self.documents)
        return texts.jobs(deployment, self.model or DEFAULT_RERANKER, request, job_id, None)


class _Infer(_Call):
    model: str
    inputs: dict[str, Any]
    outputs: list[str] = []
    top_k: int = Field(0, ge=0)

    def jobs(self, deployment: Deployment, job_id: GivenId) -> Jobs:
        return submit.infer_jobs(deployment, self.model, [self.inputs], self.outputs, self.top_k, job_id)


_CALLS: dict[messages.Kind, type[_Call]] = {"embed": _Embed, "text": _Text, "rerank": _Rerank, "infer": _Infer}
_KINDS = {messages.task_name(kind): kind for kind in _CALLS}


async def adopt(context: Context, taken: Taken, text: bytes) -> None:
    """The task's message stays under its lease until its job is queued, so a kill repeats this and loses nothing."""
    ending: Deferral | Dropped = Dropped(taken.lease)
    try:
        if (task := _Task.of(text)) is None:
            log.error("Dropped a message that is neither inferq's nor a Celery task of protocol 2.")
        elif (seconds := task.time("eta") - taken.time) > 0:
            ending = Deferral(taken.lease, seconds, True, "eta", 0, "")
        else:
            await task.adopt(context, taken)
    except Exception as cause:
        error = explained(cause, taken.lease)
        ending = taken.deferral("deployment", error.message, context.settings.lease_seconds / 2)
    await context.leases.finish(ending)


class _Task:
    def __init__(self, message: dict[str, Any]) -> None:
        self._message = message
        self._headers: dict[str, Any] = message["headers"]
        self._id: str = self._headers["id"]
        self._kind = _KINDS.get(str(self._headers["task"]))
        self._links: dict[str, Any] = {}

    @classmethod
    def of(cls, text: bytes) -> _Task | None:
        try:
            task = cls(json.loads(text))
            return task if task._id.encode() else None
        except ValueError, LookupError, TypeError, AttributeError, RecursionError:
            return None

    def time(self, header: str) -> float:
        """0 if it has none."""
        try:
            return datetime.fromisoformat(self._headers[header]).timestamp()
        except ValueError, KeyError, TypeError:
            return 0

    async def adopt(self, context: Context, taken: Taken) -> None:
        """Raises only if it may work later."""
        try:
            call = self._call()
            if await context.jobs.was_revoked(self._id) or 0 < self.time("expires") < taken.time:
                raise InferqError("cancelled", "The task was revoked, or had expired.")
            deployment = context.view(call.app, pool=None if taken.pool == DEFAULT_POOL else taken.pool)
            ((job,),) = [chunk async for chunk in call.jobs(deployment, GivenId(self._id))]
            route = job.route._replace(is_accepted=True)
            await context.submitter.submit([job._replace(route=route, callback=self._link(deployment, route))])
        except Exception as cause:
            error = explained(cause, self._id)
            if blame(error) not in (Blame.ITEM, Blame.MODEL):
                raise error from None
            await self._refuse(context, error)

    def _call(self) -> _Call:
        try:
            if self._message["content-type"] != "application/json" or self._headers.get("compression"):
                raise ValueError
            args, kwargs, following = json.loads(base64.b64decode(self._message["body"]))
            self._links = {name: each for name, each in following.items() if each}
            kwargs = {"url" if name == "image" else name: value for name, value in kwargs.items()}
        except ValueError, LookupError, TypeError, AttributeError, RecursionError:
            raise InferqError("bad_input", "inferq takes tasks only as uncompressed JSON.") from None
        if self._kind is None:
            name = printable(str(self._headers["task"]), 80)
            raise InferqError("bad_input", f"The task {name} is none of inferq's: {', '.join(_KINDS)}.")
        if not _ID.fullmatch(self._id):
            raise InferqError("bad_input", "A task's id has up to 128 letters, digits, and any of _ . : -")
        form = _CALLS[self._kind]
        unnamed = [name for name in form.model_fields if name not in kwargs and name != "app"]
        try:
            return form.model_validate(dict(zip(unnamed, args, strict=False)) | kwargs)
        except ValidationError as error:
            problem = error.errors()[0]
            raise InferqError(
                "bad_input", f"The argument {printable(str(problem['loc'][0]), 80)} is wrong: {problem['msg']}."
            ) from None

    @property
    def _following(self) -> str:
        """What Celery's own worker would need to go on from this task."""
        return str(json.dumps(self._links | {name: self._headers.get(name) for name in _FOR_LINKS}))

    def _link(self, deployment: Deployment, route: Route) -> NewJob | None:
        if not self._links:
            return None
        request = messages.encode(messages.LinkRequest(self._id, self._following))
        return NewJob(deployment.new_id(), Route("link", "link", route.pool), request)

    async def _refuse(self, context: Context, error: InferqError) -> None:
        log.warning("Task %s failed with %s: %s", printable(self._id, 128), error.code, error)
        if error.code == "conflict":  # The id is another job's, whose record stays.
            return
        if self._links:
            await link.send(context, self._following, error)
        state, (head,) = records.final_heads(error, finished_at=time.time(), worker=context.name)
        await context.jobs.refuse(self._id, state, head, self._kind or "embed")
