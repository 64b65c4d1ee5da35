"""Reads, lists, cancels and forgets jobs."""

import asyncio
import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

from inferq import records
from inferq.concurrency.coalescer import Coalescer
from inferq.display import printable
from inferq.errors import InferqError
from inferq.jobstore import keys
from inferq.jobstore.connection import RedisConnection
from inferq.messages import Kind
from inferq.records import JobStatus, Record, State
from inferq.settings import DEFAULT_POOL

_PAGE = 1000


@dataclass(frozen=True)
class QueueCounts:
    """`messages` counts what waits in each pool's queue; one message may hold several jobs."""

    open_jobs: int
    oldest_seconds: float
    ended: dict[State, int]
    messages: dict[str, int]
    redis_bytes: int
    redis_limit: int


def unknown_job(job_id: str) -> InferqError:
    return InferqError("unknown_job", f"There is no job {printable(job_id, 80)}. Its record may have expired.")


def key_digest(model: str, app: str | None, key: str) -> str:
    """Stands for a caller's key in all versions of a model."""
    return hashlib.blake2b(f"{model.partition(':')[0]} {app or ''} {key}".encode(), digest_size=12).hexdigest()


class JobStore:
    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis
        self._seconds = redis.settings.record_seconds
        self.read = Coalescer(self.read_many)
        self.forget = Coalescer(self._forget)

    async def read_many(self, ids: Sequence[str]) -> list[bytes | None]:
        found: list[bytes | None] = []
        for start in range(0, len(ids), _PAGE):
            names = [(keys.RECORD + each).encode(errors="replace") for each in ids[start : start + _PAGE]]
            found += await self._redis.do("MGET", *names)
        return found

    async def cancel(self, ids: Sequence[str]) -> None:
        state, heads = records.final_heads(InferqError("cancelled", "The job was cancelled."), finished_at=time.time())
        ending = {"state": state, "ids": ids, "heads": heads * len(ids)}
        await self._redis.run("cancel", durable=True, ending=ending, seconds=self._seconds)

    async def revoke(self, ids: Sequence[str]) -> None:
        """Cancels these jobs, and the tasks with these ids that have yet to become jobs."""
        for each in ids:
            await self._redis.do("SET", (keys.REVOKED + each).encode(errors="replace"), "", "EX", self._seconds)
        await self.cancel(ids)

    async def was_revoked(self, task_id: str) -> bool:
        return bool(await self._redis.do("EXISTS", keys.REVOKED + task_id))

    async def refuse(self, task_id: str, state: State, head: str, kind: Kind) -> None:
        """Records the end of a task that never became a job."""
        record = head + records.tail(task_id, kind, "", None, None, None, None) + "}"
        await self._redis.run("refuse", id=task_id, state=state, record=record, seconds=self._seconds)

    async def of_key(self, digest: str) -> set[str]:
        return {each.decode() for each in await self._redis.do("SMEMBERS", keys.KEYED + digest)}

    async def tally(self, key: str) -> dict[str, float]:
        """One of the hashes of numbers in `keys`."""
        return {field.decode(): float(value) for field, value in (await self._redis.do("HGETALL", key)).items()}

    async def _forget(self, ids: list[str]) -> list[bool]:
        return list(map(bool, await self._redis.run("forget", ids=ids)))

    async def purge(self, state: State, older_than: float) -> int:
        """Forgets the jobs that ended in a state at least so many seconds ago. Answers how many."""
        latest_expiry, count = await self.stamp() / 1e6 - older_than + self._seconds, 0
        # A worker may keep records for longer than this client would, and with no age given those go too.
        bound = latest_expiry if older_than else "+inf"
        for _ in range(0, await self._redis.do("ZCOUNT", keys.ENDED + state, "-inf", bound), _PAGE):
            ids = await self._redis.do("ZRANGEBYSCORE", keys.ENDED + state, "-inf", bound, "LIMIT", 0, _PAGE)
            count += sum(await self._forget([each.decode() for each in ids]))
        return count

    async def slim(self) -> None:
        """If Redis is filling up, drops records' copies of what is also in S3."""
        while await self._redis.run("slim", share=self._redis.settings.max_redis_share):
            await asyncio.sleep(0.01)

    async def request_of(self, job_id: str) -> bytes | None:
        request: bytes | None = await self._redis.do("GET", keys.REQUEST + job_id)
        return request

    async def stamp(self) -> int:
        """Microseconds by Redis's clock, which orders writes to one key among all clients."""
        seconds, microseconds = await self._redis.do("TIME")
        return int(seconds) * 1_000_000 + int(microseconds)

    async def note_staging(self, ids: Sequence[str], seconds: float | None) -> None:
        """Has these staging folders removed once their owner is gone, or after `seconds` if it never appears.

        With no `seconds`, strikes them off.
        """
        await self._redis.run("stage", ids=ids, seconds=seconds)

    async def stale_staging(self) -> list[str]:
        return [each.decode() for each in await self._redis.run("stale")]

    async def latest(self, state: State | None, limit: int) -> list[JobStatus]:
        """The newest jobs in a state, or in any."""
        ids: list[bytes] = []
        if state == "running":
            for lease in await self._redis.do("ZRANGE", keys.LEASES, 0, -1):
                ids += (await self._redis.do("HGET", keys.LEASE.encode() + lease, "jobs") or b"").split()
        if state in (None, "queued"):
            ids += await self._redis.do("ZREVRANGE", keys.OPEN, 0, limit - 1)
        for final in records.FINAL_STATES:
            if state in (None, final):
                ids += await self._redis.do("ZREVRANGE", keys.ENDED + final, 0, limit - 1)
        found = [Record(raw).status() for raw in await self.read_many([each.decode() for each in set(ids)]) if raw]
        found.sort(key=lambda status: status.submitted_at or 0, reverse=True)
        return [status for status in found if state in (None, status.state)][:limit]

    async def counts(self) -> QueueCounts:
        do = self._redis.do
        now = await self.stamp() / 1e6
        oldest = await do("ZRANGE", keys.OPEN, 0, 0)
        submitted = await do("ZSCORE", keys.OPEN, oldest[0]) if oldest else None
        memory = await do("INFO", "memory")
        pools = sorted({DEFAULT_POOL, *(pool.decode() for pool in await do("SMEMBERS", keys.POOLS))})
        return QueueCounts(
            open_jobs=await do("ZCARD", keys.OPEN),
            oldest_seconds=max(now - float(submitted or now), 0),
            ended={state: await do("ZCOUNT", keys.ENDED + state, now, "+inf") for state in records.FINAL_STATES},
            messages=dict(zip(pools, await self._redis.run("waiting", pools=pools), strict=True)),
            redis_bytes=memory["used_memory"],
            redis_limit=memory.get("maxmemory", 0),
        )
