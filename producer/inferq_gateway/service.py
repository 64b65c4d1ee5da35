"""What every transport asks of the deployment. Nothing here outlives a request but the connections."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from inferq.aio import AsyncClient
from inferq.concurrency.background import Background
from inferq.concurrency.coalescer import Coalescer, settle
from inferq.jobs import AsyncJob
from inferq.jobstore.jobs import unknown_job
from inferq.jobstore.submitter import NewJob
from inferq.messages import EmbedRequest, TextRequest
from inferq.records import JobStatus, Record
from inferq.specs import ModelSpec
from inferq.submission import submit, texts
from inferq.submission.images import check_image
from inferq.tensors import Array, Tensors, to_npz
from inferq_gateway.grouping import RequestGrouper
from inferq_gateway.memory import costs
from inferq_gateway.memory.budget import FREE_BYTES, Budget

_CHECK_SECONDS = 2
_CLOSE_SECONDS = 2
_FORGET_SECONDS = 0.05


class Inferred(NamedTuple):
    """`ref` is the NAME:VERSION that ran."""

    ref: str
    outputs: Tensors


def _stored_at(record: bytes | None) -> str | None:
    result = Record(record).result() if record else {}
    return result.get("copy") or result.get("uri")


async def _emptying[T](inputs: Tensors, work: Awaitable[T]) -> T:
    try:
        return await work
    finally:
        inputs.clear()


class Service:
    """For one caller: an app, or the owner. It must be made on the event loop that serves."""

    def __init__(self, q: AsyncClient, budget: Budget) -> None:
        self.q = q
        self.settings = q.settings
        self.deployment = q.deployment
        self.budget = budget
        self._connect = lambda: self.deployment
        self.spawn = Background()
        self._grouper: RequestGrouper[list[NewJob], bytes] = RequestGrouper(
            lambda group: self.spawn(self._submit_group(group))
        )
        self._delivered: list[str] = []
        self._withdrawals = Coalescer(self._withdraw_together)

    async def job(self, job_id: str) -> AsyncJob[Any]:
        """To an app, others' jobs do not exist."""
        if app := self.deployment.app:
            raw = await self.deployment.jobs.read(job_id)
            if raw is None or Record(raw).status().app != app:
                raise unknown_job(job_id)
        return self.q.job(job_id)

    async def infer(
        self,
        model: str,
        inputs: Tensors,
        outputs: Sequence[str],
        form: costs.Form,
        after: Awaitable[None] | None = None,
        about: tuple[str, str] = ("", ""),
    ) -> Inferred:
        """Runs a job for a caller who waits. Inputs that have a share are emptied, and it ends, before the wait.

        Stored outputs are read, as `fetch` says, once `after` is done. `about` is as in an InferRequest.
        """

        async def new_job(cached_spec: ModelSpec | None) -> list[NewJob]:
            spec = cached_spec or await self.deployment.model(model)
            maker = submit.InferJobMaker(self.deployment, model, spec, bool(cached_spec), outputs, 0)
            return [await maker.new_job(inputs, about=about)]

        async def run(held: list[NewJob]) -> Inferred:
            ref, job_id = held[0].route.model, held[0].id
            try:
                job: AsyncJob[Tensors] = AsyncJob(self._connect, job_id, final := await self._grouper.join(held))
                return Inferred(
                    ref, job.result_at_hand() or await self.fetch(_stored_at(final), job.result, form, after)
                )
            finally:
                self._forget(job_id)

        async def attempt(cached_spec: ModelSpec | None) -> Inferred:
            return await run(await new_job(cached_spec))

        if not self.budget.has_share:
            return await submit.with_cached_spec(self.deployment, model, attempt)
        # A cached spec that is out of date would need the inputs again.
        return await run(await self.budget.spend(_emptying(inputs, new_job(None))))

    async def fetch[V: Array | Tensors](
        self, uri: str | None, load: Callable[[], Awaitable[V]], form: costs.Form, after: Awaitable[None] | None = None
    ) -> V:
        """What `load` reads from `uri`. If that is large, this task has a share for it and for its reply in `form`."""
        stored = await self.deployment.storage.head(uri) if uri else None
        if stored is None or stored.size <= FREE_BYTES:
            self.budget.check(costs.of_result(value := await load(), form), "The reply")
            return value
        if after:
            await after
        needed = costs.RESULT_RATE * stored.size
        while True:
            self.budget.check(needed, "The reply")
            await self.budget.take(needed)
            value = await load()
            if self.budget.resize(needed := await asyncio.to_thread(costs.of_result, value, form)):
                return value
            del value

    async def result[V: Array | Tensors](self, job: AsyncJob[V], form: costs.Form) -> V:
        """The output of a job that succeeded."""
        if (value := job.result_at_hand()) is not None:
            return value
        return await self.fetch(_stored_at(await self.deployment.jobs.read(job.id)), job.result, form)

    async def embed(self, model: str | None, url: str) -> str:
        """Runs a job for a caller who waits, and answers a signed link to the embedding."""

        check_image(url)
        chunks = submit.embed_jobs(self.deployment, [url], None, model, EmbedRequest())
        (held,) = [chunk async for chunk in chunks]
        job_id = held[0].id
        try:
            return await self.deployment.storage.link(Record(await self._grouper.join(held)).result()["uri"])
        finally:
            self._forget(job_id)

    async def text(self, ref: str, request: TextRequest) -> tuple[Array, JobStatus]:
        """Runs a job for a caller who waits."""

        async def attempt(cached_spec: ModelSpec | None) -> tuple[Array, JobStatus]:
            (held,) = [chunk async for chunk in texts.jobs(self.deployment, ref, request, None, cached_spec)]
            job_id = held[0].id
            try:
                job: AsyncJob[Array] = AsyncJob(self._connect, job_id, final := await self._grouper.join(held))
                if (array := job.result_at_hand()) is None:
                    array = await self.fetch(_stored_at(final), job.result, "json")
                return array, await job.status()
            finally:
                self._forget(job_id)

        return await submit.with_cached_spec(self.deployment, ref, attempt)

    async def link_outputs(self, job: AsyncJob[Tensors]) -> str:
        """A signed link to a finished job's tensors. Workers write no .npz, so it is made when first asked for."""
        deployment = self.deployment
        uri = deployment.layout.staging(job.id) + "outputs.npz"
        if not await deployment.storage.head(uri):
            data = await asyncio.to_thread(to_npz, await self.result(job, "npz"))
            await deployment.jobs.note_staging([job.id], 60)
            await deployment.storage.put(uri, data)
        return await deployment.storage.link(uri)

    def _forget(self, job_id: str) -> None:
        """The job of a caller who waits lasts only as long as they do. It is cancelled if they leave."""
        if not self._delivered:
            self.spawn(self._forget_soon())
        self._delivered.append(job_id)

    async def _submit_group(self, group: list[tuple[list[NewJob], asyncio.Future[bytes]]]) -> None:
        """Submits the jobs, and gives each caller the final record of theirs.

        Each job is taken out of its list, so that no caller keeps its bytes while it waits.
        """
        waiting = {held[0].id: ended for held, ended in group}
        refusals = await self.deployment.submitter.submit_each([held.pop() for held, _ in group])
        for job_id, refusal in zip(list(waiting), refusals, strict=True):
            # Only now: a submit that is under way cannot be recalled.
            waiting[job_id].add_done_callback(functools.partial(self._withdraw_if_left, job_id))
            if refusal:
                settle(waiting.pop(job_id), refusal)
        with self.deployment.watcher.watching(list(waiting)) as endings:
            while waiting:
                for job_id, raw in await endings.next():
                    settle(waiting.pop(job_id), raw or unknown_job(job_id))

    def _withdraw_if_left(self, job_id: str, ended: asyncio.Future[bytes]) -> None:
        if ended.cancelled():
            self.spawn(self._withdrawals(job_id))

    async def _forget_soon(self) -> None:
        """Many at a time, since each write may cost Redis an fsync that the next caller would wait for."""
        await asyncio.sleep(_FORGET_SECONDS)
        ids, self._delivered = self._delivered, []
        await asyncio.gather(*map(self.deployment.jobs.forget, ids))

    async def _withdraw_together(self, ids: list[str]) -> list[None]:
        await self.deployment.submitter.withdraw(ids)
        return [None] * len(ids)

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
                while self.spawn.tasks:
                    await asyncio.gather(*self.spawn.tasks, return_exceptions=True)
