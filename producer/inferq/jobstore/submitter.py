"""Puts jobs in the queue. Jobs submitted at about the same time share messages and a round trip."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from inferq import messages, records
from inferq.concurrency.coalescer import Coalescer
from inferq.display import size
from inferq.errors import InferqError
from inferq.jobstore.connection import RedisConnection
from inferq.jobstore.jobs import JobStore, key_digest
from inferq.jobstore.watcher import Watcher
from inferq.settings import DEFAULT_POOL

JOBS_PER_CALL = 512
_MESSAGE_BYTES = 1 << 20
_MESSAGE_SECONDS = 0.5  # of model time, so that a short list still spreads over the workers
_MESSAGE_JOBS = {"embed": 32, "text": 64, "rerank": 16, "infer": 256}


class Route(NamedTuple):
    """What the jobs of one message have in common. They are accepted only if `asked` still means `model`.

    The limits do not hold for jobs made from what `is_accepted` already: a stock Celery app's tasks.
    """

    kind: messages.Kind
    model: str
    pool: str
    seconds: float = 0
    asked: str | None = None
    tower: bool = False
    app: str | None = None
    is_accepted: bool = False


class NewJob(NamedTuple):
    """A job that is ready to be queued. One with a `digest` has an idempotency key, so it may exist already."""

    id: str
    route: Route
    request: bytes
    source: str | None = None
    digest: str | None = None
    callback: NewJob | None = None
    key: str | None = None


class Submitter:
    def __init__(self, redis: RedisConnection, jobs: JobStore, watcher: Watcher) -> None:
        self._watcher = watcher
        self._redis = redis
        self._jobs = jobs
        self._send = Coalescer(self._send_together, limit=256)

    async def submit(self, new_jobs: Sequence[NewJob]) -> None:
        """Raises the first refusal."""
        for refusal in filter(None, await self.submit_each(new_jobs)):
            raise refusal

    async def submit_each(self, new_jobs: Sequence[NewJob]) -> list[Exception | None]:
        """Answers for each job why it was not queued, or None."""
        refusals: list[Exception | None] = []
        try:
            for piece in _pieces(new_jobs, JOBS_PER_CALL, 8 * _MESSAGE_BYTES):
                self._watcher.expect(new_job.id for new_job in piece)
                refusals += await self._send(piece)
        except Exception as error:
            refusals += [error] * (len(new_jobs) - len(refusals))
        return refusals

    async def withdraw(self, ids: Sequence[str]) -> None:
        """Takes back jobs whose ids the caller never got."""
        with contextlib.suppress(InferqError):
            for start in range(0, len(ids), JOBS_PER_CALL):
                piece = ids[start : start + JOBS_PER_CALL]
                await self._jobs.cancel(piece)
                await asyncio.gather(*map(self._jobs.forget, piece))

    async def _send_together(self, calls: list[list[NewJob]]) -> list[list[InferqError | None]]:
        groups: dict[tuple[Route, str | None], list[NewJob]] = defaultdict(list)
        for new_jobs in calls:
            for new_job in new_jobs:
                groups[new_job.route, new_job.digest and f"{new_job.id}{id(new_job)}"].append(new_job)
        shares = [
            share
            for (route, _), new_jobs in groups.items()
            for share in _pieces(new_jobs, _jobs_per_message(route), _MESSAGE_BYTES)
        ]
        settings = self._redis.settings
        answers = await self._redis.run(
            "submit",
            durable=True,
            messages=[_message(share) for share in shares],
            max_jobs=settings.max_queued_jobs,
            max_app_jobs=settings.max_app_jobs,
            seconds=settings.record_seconds,
            share=settings.max_redis_share,
        )
        full = {answer: await self._full(answer) for answer in (b"memory", b"jobs", b"app") if answer in answers}
        refused = {
            id(new_job): error
            for share, answer in zip(shares, answers, strict=True)
            if (error := full.get(answer) or _refusal(share[0], answer))
            for new_job in share
        }
        return [list(map(refused.get, map(id, new_jobs))) for new_jobs in calls]

    async def _full(self, limit: bytes) -> InferqError:
        settings, counts = self._redis.settings, await self._jobs.counts()
        ended = sum(counts.ended.values())
        if limit == b"app":
            return InferqError(
                "queue_full",
                f"This app may have {settings.max_app_jobs:,} unfinished jobs, its share of INFERQ_MAX_QUEUED_JOBS. "
                "Submit again later.",
            )
        if limit == b"jobs":
            return InferqError(
                "queue_full",
                f"The queue holds {counts.open_jobs:,} unfinished jobs and takes {settings.max_queued_jobs:,} "
                "(INFERQ_MAX_QUEUED_JOBS). Add workers, or submit again later.",
            )
        if counts.open_jobs + ended < 100:
            remedy = "Most of it is other programs' data: remove that"
        elif ended > counts.open_jobs:
            remedy = "Run `inferq jobs purge`, lower INFERQ_RECORD_SECONDS"
        else:
            remedy = "Add workers, submit again later"
        return InferqError(
            "queue_full",
            f"Redis uses {size(counts.redis_bytes)} of its {size(counts.redis_limit)}, with {counts.open_jobs:,} "
            f"unfinished jobs and {ended:,} records of finished ones. {remedy}, or raise Redis's maxmemory.",
        )


def _refusal(new_job: NewJob, answer: bytes) -> InferqError | None:
    if answer == b"gone":
        return InferqError("unknown_model", f"{new_job.route.model} has just been removed.")
    if answer != b"ok" and records.Record(answer).digest != new_job.digest:
        return InferqError("conflict", f"That idempotency key belongs to job {new_job.id}, which has another request.")
    return None


def _jobs_per_message(route: Route) -> int:
    return max(1, min(_MESSAGE_JOBS.get(route.kind, 1), int(_MESSAGE_SECONDS / max(route.seconds, 1e-6))))


def _pieces(new_jobs: Sequence[NewJob], most: int, most_bytes: int) -> Iterator[list[NewJob]]:
    piece: list[NewJob] = []
    weight = 0
    for new_job in new_jobs:
        if piece and (len(piece) == most or weight + len(new_job.request) > most_bytes):
            yield piece
            piece, weight = [], 0
        piece.append(new_job)
        weight += len(new_job.request)
    if piece:
        yield piece


def _message(new_jobs: list[NewJob]) -> dict[str, object]:
    route, ids = new_jobs[0].route, [new_job.id for new_job in new_jobs]
    pool = None if route.pool == DEFAULT_POOL else route.pool
    return {
        "pool": route.pool,
        "model": route.model,
        "asked": route.asked,
        "app": route.app,
        "is_accepted": route.is_accepted,
        "keyed": {each.id: key_digest(route.model, route.app, each.key) for each in new_jobs if each.key},
        "ids": ids,
        "tails": [
            records.tail(each.id, route.kind, route.model, pool, route.app, each.source, each.digest)
            for each in new_jobs
        ],
        "callbacks": {each.id: _message([each.callback]) for each in new_jobs if each.callback},
        "text": messages.envelope(
            route.kind,
            route.model,
            [new_job.request for new_job in new_jobs],
            jobs=ids,
            tower=route.tower,
            app=route.app,
        ),
    }
