"""What every transport asks of the deployment. Nothing here outlives a request but the connections."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, NamedTuple, TypeVar

from inferq import drafting
from inferq.aio import AsyncClient
from inferq.coalescer import Coalescer, settle
from inferq.errors import InferqError
from inferq.jobs import AsyncJob
from inferq.jobstore.jobs import unknown_job
from inferq.jobstore.submitter import Draft
from inferq.messages import EmbedRequest
from inferq.specs import ModelSpec
from inferq.tensors import Tensors, to_npz
from inferq_gateway.convoy import Convoy

T = TypeVar("T")
log = logging.getLogger(__name__)

_CHECK_SECONDS = 2
_CLOSE_SECONDS = 2
_FORGET_SECONDS = 0.05


class Inferred(NamedTuple):
    """`ref` is the NAME:VERSION that ran."""

    ref: str
    outputs: Tensors


class Service:
    """Must be made on the event loop that serves."""

    def __init__(self, q: AsyncClient) -> None:
        self.q = q
        self.settings = q.settings
        self.deployment = q.deployment
        self._connect = lambda: self.deployment
        self._background: set[asyncio.Future[Any]] = set()
        self._convoy: Convoy[Draft, bytes] = Convoy(lambda group: self.spawn(self._escort(group)))
        self._delivered: list[str] = []
        self._withdrawals = Coalescer(self._withdraw_together)

    async def infer(self, model: str, inputs: Tensors, outputs: Sequence[str]) -> Inferred:
        """Runs a job for a caller who waits."""

        async def attempt(hoped: ModelSpec | None) -> Inferred:
            spec = hoped or await self.deployment.model(model)
            draft = await drafting.InferDrafter(self.deployment, model, spec, bool(hoped), outputs, 0).draft(inputs)
            return Inferred(draft.route.model, await self._attend(draft, AsyncJob.result))

        return await drafting.hoping(self.deployment, model, attempt)

    async def embed(self, model: str | None, url: str) -> str:
        """Runs a job for a caller who waits, and answers a signed link to the embedding."""

        async def link(job: AsyncJob[Any]) -> str:
            status = await job.wait()
            if status.error:
                raise status.error
            return await self.deployment.storage.link(status.uri or "")

        drafting.check_image(url)
        chunks = drafting.embed_drafts(self.deployment, [url], None, model, EmbedRequest())
        ((draft,),) = [chunk async for chunk in chunks]
        return await self._attend(draft, link)

    async def link_outputs(self, job: AsyncJob[Tensors]) -> str:
        """A signed link to a finished job's tensors. Workers write no .npz, so it is made when first asked for."""
        deployment = self.deployment
        uri = deployment.layout.staging(job.id) + "outputs.npz"
        if not await deployment.storage.head(uri):
            data = await asyncio.to_thread(to_npz, await job.result())
            await deployment.jobs.note_staging([job.id], 60)
            await deployment.storage.put(uri, data)
        return await deployment.storage.link(uri)

    async def _attend(self, draft: Draft, read: Callable[[AsyncJob[Any]], Awaitable[T]]) -> T:
        """The job lasts only as long as its caller: it is forgotten once read, and cancelled if they leave."""
        try:
            return await read(AsyncJob(self._connect, draft.id, await self._convoy.join(draft)))
        finally:
            if not self._delivered:
                self.spawn(self._forget_soon())
            self._delivered.append(draft.id)

    async def _escort(self, group: list[tuple[Draft, asyncio.Future[bytes]]]) -> None:
        """Submits the jobs, and gives each caller the final record of theirs."""
        refusals = await self.deployment.submitter.submit_each([draft for draft, _ in group])
        waiting = {draft.id: ended for draft, ended in group}
        for ended, refusal in zip(waiting.values(), refusals, strict=True):
            if refusal:
                settle(ended, refusal)
        over = asyncio.Event()

        def leave(job_id: str, ended: asyncio.Future[bytes]) -> None:
            if ended.cancelled():
                self.spawn(self._withdraw(job_id))
            del waiting[job_id]
            if not waiting:
                over.set()

        def listen(job_id: str, raw: bytes | None) -> None:
            if job_id in waiting:
                settle(waiting[job_id], raw or unknown_job(job_id))

        # Only now: a submit that is under way cannot be recalled.
        for job_id, ended in waiting.items():
            ended.add_done_callback(functools.partial(leave, job_id))
        with self.deployment.watcher.watching(list(waiting), listen):
            await over.wait()

    async def _forget_soon(self) -> None:
        """Many at a time, since each write may cost Redis an fsync that the next caller would wait for."""
        await asyncio.sleep(_FORGET_SECONDS)
        ids, self._delivered = self._delivered, []
        await asyncio.gather(*map(self.deployment.jobs.forget, ids))

    async def _withdraw(self, job_id: str) -> None:
        await self._withdrawals(job_id)

    async def _withdraw_together(self, ids: list[str]) -> list[None]:
        await self.deployment.submitter.withdraw(ids)
        return [None] * len(ids)

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        """Goes on with `work` after the reply."""
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._done)

    def _done(self, future: asyncio.Future[Any]) -> None:
        self._background.discard(future)
        if not future.cancelled() and (error := future.exception()):
            log.warning("%s", error, exc_info=None if isinstance(error, InferqError) else error)

    async def readiness(self) -> dict[str, bool]:
        """Which of the things that a job needs are there."""
        workers, bucket = await asyncio.gather(
            asyncio.wait_for(self.deployment.leases.workers(), _CHECK_SECONDS),
            asyncio.wait_for(self.deployment.storage.check_bucket(), _CHECK_SECONDS),
            return_exceptions=True,
        )
        return {
            "redis": isinstance(workers, list),
            "s3": not isinstance(bucket, BaseException),
            "workers": isinstance(workers, list) and any(worker.health == "ok" for worker in workers),
        }

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                while self._background:
                    await asyncio.gather(*self._background, return_exceptions=True)
