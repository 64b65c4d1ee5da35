"""The handle on one job."""

import asyncio
import dataclasses
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from inferq import messages, records, tensors
from inferq.deployment import Connect
from inferq.errors import InferqError, WaitTimeout
from inferq.jobstore.jobs import unknown_job
from inferq.jobstore.leases import unserved
from inferq.jobstore.submitter import NewJob, Route
from inferq.records import JobStatus, Record

_READ_AHEAD = 256


@dataclass(frozen=True)
class Uploaded:
    """The result of an upload. `models` has every NAME:VERSION that it added, this one first."""

    name: str
    version: int
    models: tuple[str, ...]

    @property
    def ref(self) -> str:
        return f"{self.name}:{self.version}"


class AsyncJob[T]:
    """A job by its id. It holds no connection, and any process can make one with `q.job(id)`."""

    __slots__ = ("_connect", "_final", "_next", "id")

    def __init__(self, connect: Connect, job_id: str, final: bytes | None = None) -> None:
        self.id = job_id
        self._connect = connect
        self._final = final
        self._next: AsyncJob[Any] | None = None

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    @classmethod
    def series(cls, connect: Connect, ids: Sequence[str]) -> list[AsyncJob[T]]:
        """Jobs that will likely be read in order, so that one round trip can fetch many of their records."""
        jobs = [cls(connect, each) for each in ids]
        for index in range(1, len(jobs)):
            if index % _READ_AHEAD:
                jobs[index - 1]._next = jobs[index]
        return jobs

    async def _read(self) -> bytes:
        raw = self._final or await self._connect().jobs.read(self.id)
        if raw is None:
            raise unknown_job(self.id)
        if records.is_final(raw):
            self._final = raw
        return raw

    async def status(self) -> JobStatus:
        """Where the job stands now."""
        status = Record(await self._read()).status()
        leases = self._connect().leases
        if status.state == "running":
            worker = await leases.worker(status.worker or "")
            return dataclasses.replace(status, note=worker.problem) if worker and worker.health == "waiting" else status
        if status.state == "queued" and (note := unserved(status.pool, await leases.workers())):
            return dataclasses.replace(status, note=note)
        return status

    async def wait(self, timeout: float | None = None) -> JobStatus:
        """The final status, whatever it is. Raises WaitTimeout if the job has not ended in time."""
        return (await self._ended(timeout)).status()

    async def _ended(self, timeout: float | None) -> Record:
        if self._final is None:
            ahead, job = {self.id: self}, self._next
            while job is not None and job._final is None:
                ahead[job.id], job = job, job._next
            try:
                with self._connect().watcher.watching(list(ahead)) as endings:
                    async with asyncio.timeout(timeout):
                        while self.id in ahead:
                            for job_id, raw in await endings.next():
                                ahead.pop(job_id)._final = raw
            except TimeoutError:
                status = await self.status()
                if not status.done:
                    message = f"Job {self.id} is still {status.state} after {timeout:g} s. {status.note or ''}"
                    raise WaitTimeout("timeout", message.strip()) from None
        if self._final is None:
            raise unknown_job(self.id)
        return Record(self._final)

    async def result(self, timeout: float | None = None) -> T:
        """The job's output. Raises JobFailed if it failed or was cancelled, and WaitTimeout if it has not ended."""
        record = await self._ended(timeout)
        value: T | None = _inline_value(record)
        if value is not None:
            return value
        result = record.result()
        uri = result.get("copy") or result["uri"]
        data = await self._connect().storage.get(uri)
        if data is None:
            raise InferqError("unknown_key", f"The output of job {self.id} has been removed from {uri}.")
        stored: T = await asyncio.to_thread(_stored_value, record, data)
        return stored

    def result_at_hand(self) -> T | None:
        """The output, if having it takes no waiting."""
        return None if self._final is None else _inline_value(Record(self._final))

    async def cancel(self) -> bool:
        """Ends the job as `cancelled`. Answers False if it had already ended otherwise."""
        await self._read()
        await self._connect().jobs.cancel([self.id])
        return Record(await self._read()).state == "cancelled"

    async def forget(self) -> None:
        """Drops a finished job's record now, not when it expires. Embeddings in S3 stay."""
        if not await self._connect().jobs.forget(self.id):
            raise InferqError("conflict", f"Job {self.id} has not ended. Cancel it, or wait for it, first.")
        self._final = None

    async def retry(self) -> AsyncJob[T]:
        """Submits a failed job's request again, as a new job with the same model version."""
        deployment, status = self._connect(), await self.status()
        request = await deployment.jobs.request_of(self.id)
        if status.state != "failed" or request is None:
            raise InferqError("conflict", f"Job {self.id} is {status.state}; only a job that failed can be retried.")
        if status.kind == "upload":
            route = deployment.upload_route(status.model)
        elif status.kind in ("callback", "link"):
            route = Route(status.kind, status.kind, status.pool)
        else:
            spec = await deployment.model(status.model)
            route = deployment.route(status.kind, spec)._replace(tower=status.kind == "text" and bool(spec.tower))
        key = getattr(messages.decode(status.kind, request), "key", None) if status.kind in ("embed", "text") else None
        new_job = NewJob(deployment.new_id(), route._replace(app=status.app), request, status.source, key=key)
        before, after = map(deployment.layout.staging, (self.id, new_job.id))
        if staged := [each.uri async for each in deployment.storage.objects(before)]:
            await deployment.jobs.note_staging([new_job.id], deployment.settings.record_seconds + 3600)
            await asyncio.gather(*(deployment.storage.copy(uri, after + uri.removeprefix(before)) for uri in staged))
        await deployment.submitter.submit([new_job])
        return AsyncJob(self._connect, new_job.id)


def _inline_value(record: Record) -> Any:
    result = record.result()
    if "npy" in result:
        return tensors.from_npy(records.untag(result["npy"]))
    if "outputs" in result:
        return {
            name: tensors.unpack((each["datatype"], each["shape"], records.untag(each["data"])))
            for name, each in result["outputs"].items()
        }
    return Uploaded(result["name"], result["version"], tuple(result["models"])) if record.kind == "upload" else None


def _stored_value(record: Record, data: bytes) -> Any:
    return tensors.from_staged(data) if record.kind == "infer" else tensors.from_npy(data)


async def ending[J: AsyncJob[Any]](
    connect: Connect, jobs: Iterable[J], timeout: float | None
) -> AsyncIterator[list[J]]:
    """The jobs as they end, a few at a time."""
    waiting: dict[str, list[J]] = defaultdict(list)
    ready: list[J] = []
    for job in jobs:
        (ready if job._final else waiting[job.id]).append(job)
    deadline = None if timeout is None else asyncio.get_running_loop().time() + timeout
    with connect().watcher.watching(list(waiting)) as endings:
        if ready:
            yield ready
        while waiting:
            try:
                async with asyncio.timeout_at(deadline):
                    ended = await endings.next()
            except TimeoutError:
                raise WaitTimeout("timeout", f"{len(waiting):,} jobs have not ended after {timeout:g} s.") from None
            for job_id, raw in ended:
                for job in waiting[job_id]:
                    job._final = raw
            yield [job for job_id, _ in ended for job in waiting.pop(job_id)]
