"""Records what became of a message's work: it succeeded, it failed, or it must wait."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

from inferq import records
from inferq.errors import InferqError
from inferq.jobstore.leases import Deferral, Ending, Wait
from inferq_worker.context import Context
from inferq_worker.jobs.flower_events import Events
from inferq_worker.stages import isolation
from inferq_worker.work.blame import Blame, blame
from inferq_worker.work.delivery import Delivery, Taken
from inferq_worker.work.errors import HostPaused, OriginFault
from inferq_worker.work.item import Item

log = logging.getLogger(__name__)

_STATES = {Blame.WORKER: "unhealthy", Blame.SERVICE: "waiting"}


class Outcomes:
    def __init__(self, context: Context, events: Events) -> None:
        self._context = context
        self._events = events

    async def succeed(self, item: Item, results: Sequence[Mapping[str, Any]]) -> None:
        item.delivery.progressed = True
        self._context.health.succeed(item.delivery.model)
        await self._end(item, results)

    async def fail(self, item: Item, error: InferqError) -> None:
        """Its request is kept, for a retry."""
        if await self._end(item, error, item.delivery.requests[item.id]):
            log.warning("Job %s failed with %s: %s", item.id, error.code, error, extra={"job": item.id})
            self._events.failed(item.delivery, item.id, error)

    def _end(
        self, item: Item, outcomes: Sequence[Mapping[str, Any]] | InferqError, request: bytes | None = None
    ) -> asyncio.Future[bool]:
        context, delivery = self._context, item.delivery
        state, heads = records.final_heads(
            outcomes,
            started_at=delivery.taken.time,
            finished_at=round(delivery.now(), 6),
            timings={stage: round(seconds / len(item.ids), 6) for stage, seconds in item.timings.items()},
            attempts=isolation.attempts(item),
            reused=item.reused,
            batch_size=item.batch_size if item.provider else None,
            worker=context.name,
            device=context.assignment.device,
            provider=item.provider or context.models.provider,
            precision=item.precision,
            tokens=item.tokens,
            truncated=item.truncated,
        )
        counted = context.leases.finish(Ending(delivery.lease, state, item.ids, heads, request))
        delivery.unended.difference_update(item.ids)
        if not delivery.unended:  # In the same script, which saves Redis an fsync.
            context.leases.finish(delivery.lease)
        return counted

    def wait(self, delivery: Delivery, jobs: Sequence[str], error: InferqError) -> None:
        """The message will be deferred once its other jobs are done."""
        whose = blame(error)
        if whose in _STATES:
            self._context.health.fail(_STATES[whose], error.message, delivery.model)
        if delivery.obstacle is None or whose is not Blame.ORIGIN:
            delivery.obstacle = error
        if jobs:
            self._context.leases.finish(Wait(delivery.lease, jobs, self._note(error)))

    def hand_back(self, delivery: Delivery) -> None:
        """Ends the lease on a message that may have work left."""
        if isinstance(error := delivery.obstacle, OriginFault):
            deferral: Deferral | None = self._origin_deferral(delivery, error)
        else:
            deferral = self._deferral(delivery.taken, error) if error else None
        if deferral:
            self._events.deferred(delivery, deferral.note)
        self._context.leases.finish(deferral or delivery.lease)

    async def fail_run(self, taken: Taken, error: InferqError) -> None:
        context, attempt = self._context, taken.part.partition("/")[0]
        if await context.leases.check_lease(taken.lease, taken.part):
            for run in await context.runs.active():
                if run.attempt == attempt:
                    log.error("Run %s failed with %s: %s", run.id, error.code, error)
                    await context.runs.stop(run.id, attempt, "failed", error)

    async def refuse(self, taken: Taken, error: InferqError) -> None:
        """Fails all that is in a message which cannot be read, unless a later release could read it."""
        leases = self._context.leases
        if blame(error) is Blame.RELEASE:
            leases.finish(Wait(taken.lease, taken.open_jobs, self._note(error)))
            await leases.finish(self._deferral(taken, error))
            return
        log.error("Refused a message with the jobs [%s]: %s", " ".join(taken.open_jobs), error)
        state, heads = records.final_heads(error, finished_at=time.time(), worker=self._context.name)
        await leases.finish(Ending(taken.lease, state, taken.open_jobs, heads * len(taken.open_jobs)))
        if taken.part:
            await self.fail_run(taken, error)
        await leases.finish(taken.lease)

    def _note(self, error: InferqError) -> str:
        whose, name = blame(error), self._context.name
        if whose is Blame.WORKER:
            return f"Handed back by {name}. {error}"
        return f"Left by {name} for a newer worker. {error}" if whose is Blame.RELEASE else error.message

    def _deferral(self, taken: Taken, error: InferqError) -> Deferral:
        if blame(error) is Blame.RELEASE and not taken.waited("deployment"):
            log.warning("Leaving a message for a newer worker: %s", error)
        return taken.deferral("deployment", self._note(error), taken.waited("deployment"))

    def _origin_deferral(self, delivery: Delivery, error: OriginFault) -> Deferral:
        trying = min(time.monotonic() - delivery.began, self._context.settings.download_seconds)
        waited = 0 if delivery.progressed else delivery.waited_for_origin + trying
        # A part that lacks a few rows should not stay open until its run ends. One for a dead host makes way.
        ahead = not isinstance(error, HostPaused)
        return delivery.taken.deferral("origin", error.message, waited, error.wait or 0, ahead=ahead)
