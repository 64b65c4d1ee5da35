"""Puts jobs in the queue. Jobs submitted at about the same time share messages and a round trip."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from inferq import messages, records
from inferq.coalescer import Coalescer
from inferq.errors import InferqError
from inferq.jobstore.jobs import JobStore
from inferq.jobstore.link import Link
from inferq.jobstore.watcher import Watcher
from inferq.settings import DEFAULT_POOL
from inferq.text import size

JOBS_PER_CALL = 512
_MESSAGE_BYTES = 1 << 20
_MESSAGE_SECONDS = 0.5  # of model time, so that a short list still spreads over the workers
_MESSAGE_JOBS = {"embed": 32, "infer": 256}


class Route(NamedTuple):
    """What the jobs of one message have in common. They are accepted only if `asked` still means `model`."""

    kind: messages.Kind
    model: str
    pool: str
    seconds: float = 0
    asked: str | None = None


class Draft(NamedTuple):
    """A job that is ready to be queued. One with a `digest` has an idempotency key, so it may exist already."""

    id: str
    route: Route
    request: bytes
    source: str | None = None
    digest: str | None = None
    callback: "Draft | None" = None


class Submitter:
    def __init__(self, link: Link, jobs: JobStore, watcher: Watcher) -> None:
        self._watcher = watcher
        self._link = link
        self._jobs = jobs
        self._send = Coalescer(self._send_together, limit=256)

    async def submit(self, drafts: Sequence[Draft]) -> None:
        """Raises the first refusal."""
        for refusal in filter(None, await self.submit_each(drafts)):
            raise refusal

    async def submit_each(self, drafts: Sequence[Draft]) -> list[Exception | None]:
        """Answers for each job why it was not queued, or None."""
        refusals: list[Exception | None] = []
        try:
            for piece in _pieces(drafts, JOBS_PER_CALL, 8 * _MESSAGE_BYTES):
                self._watcher.expect(draft.id for draft in piece)
                refusals += await self._send(piece)
        except Exception as error:
            refusals += [error] * (len(drafts) - len(refusals))
        return refusals

    async def withdraw(self, ids: Sequence[str]) -> None:
        """Takes back jobs whose ids the caller never got."""
        with contextlib.suppress(InferqError):
            for start in range(0, len(ids), JOBS_PER_CALL):
                piece = ids[start : start + JOBS_PER_CALL]
                await self._jobs.cancel(piece)
                await asyncio.gather(*map(self._jobs.forget, piece))

    async def _send_together(self, calls: list[list[Draft]]) -> list[list[InferqError | None]]:
        groups: dict[tuple[Route, str | None], list[Draft]] = defaultdict(list)
        for drafts in calls:
            for draft in drafts:
                groups[draft.route, draft.digest and f"{draft.id}{id(draft)}"].append(draft)
        shares = [
            share
            for (route, _), drafts in groups.items()
            for share in _pieces(drafts, _jobs_per_message(route), _MESSAGE_BYTES)
        ]
        settings = self._link.settings
        answers = await self._link.run(
            "submit",
            durable=True,
            messages=[_message(share) for share in shares],
            max_jobs=settings.max_queued_jobs,
            share=settings.max_redis_share,
        )
        full = {answer: await self._full(answer) for answer in (b"memory", b"jobs") if answer in answers}
        refused = {
            id(draft): error
            for share, answer in zip(shares, answers, strict=True)
            if (error := full.get(answer) or _refusal(share[0], answer))
            for draft in share
        }
        return [list(map(refused.get, map(id, drafts))) for drafts in calls]

    async def _full(self, limit: bytes) -> InferqError:
        settings, counts = self._link.settings, await self._jobs.counts()
        ended = sum(counts.ended.values())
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


def _refusal(draft: Draft, answer: bytes) -> InferqError | None:
    if answer == b"gone":
        return InferqError("unknown_model", f"{draft.route.model} has just been removed.")
    if answer != b"ok" and records.Record(answer).digest != draft.digest:
        return InferqError("conflict", f"That idempotency key belongs to job {draft.id}, which has another request.")
    return None


def _jobs_per_message(route: Route) -> int:
    return max(1, min(_MESSAGE_JOBS.get(route.kind, 1), int(_MESSAGE_SECONDS / max(route.seconds, 1e-6))))


def _pieces(drafts: Sequence[Draft], most: int, most_bytes: int) -> Iterator[list[Draft]]:
    piece: list[Draft] = []
    weight = 0
    for draft in drafts:
        if piece and (len(piece) == most or weight + len(draft.request) > most_bytes):
            yield piece
            piece, weight = [], 0
        piece.append(draft)
        weight += len(draft.request)
    if piece:
        yield piece


def _message(drafts: list[Draft]) -> dict[str, object]:
    route, ids = drafts[0].route, [draft.id for draft in drafts]
    pool = None if route.pool == DEFAULT_POOL else route.pool
    return {
        "pool": route.pool,
        "model": route.model,
        "asked": route.asked,
        "ids": ids,
        "tails": [records.tail(each.id, route.kind, route.model, pool, each.source, each.digest) for each in drafts],
        "callbacks": {each.id: _message([each.callback]) for each in drafts if each.callback},
        "text": messages.envelope(route.kind, route.model, [draft.request for draft in drafts], jobs=ids),
    }
