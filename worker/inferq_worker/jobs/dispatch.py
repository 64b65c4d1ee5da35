"""Takes each delivery through its work, records how its jobs ended, and gives up its lease."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

from inferq import messages, records
from inferq.errors import InferqError, TooNew
from inferq.jobstore.leases import Deferral, Ending, Wait
from inferq.messages import CallbackRequest, EmbedRequest, InferRequest, ShardRequest, UploadRequest
from inferq_worker.context import Context
from inferq_worker.fetching.downloads import OriginFault
from inferq_worker.fetching.hosts import HostPaused
from inferq_worker.jobs import callback, embed, infer, infer_group
from inferq_worker.jobs.flower_events import Events
from inferq_worker.stages import isolation
from inferq_worker.work.blame import Blame, blame, explained, may_wait
from inferq_worker.work.delivery import Delivery, Item, Taken, WorkLost

log = logging.getLogger(__name__)

_STATES = {Blame.WORKER: "unhealthy", Blame.SERVICE: "waiting"}


class Dispatcher:
    """All methods run on the event loop."""

    def __init__(self, context: Context, events: Events) -> None:
        self._context = context
        self._events = events
        self.tasks: dict[Delivery, asyncio.Task[None]] = {}
        self.left_to_blame: set[Delivery] = set()

    def start(self, delivery: Delivery) -> None:
        self.tasks[delivery] = task = asyncio.create_task(self._handle(delivery))
        task.add_done_callback(lambda _: self._finish(delivery))

    def _finish(self, delivery: Delivery) -> None:
        del self.tasks[delivery]
        delivery.close()
        if (delivery.unended or not delivery.requests) and delivery not in self.left_to_blame:
            deferral = delivery.obstacle and _deferral(delivery, delivery.obstacle)
            if deferral:
                self._events.deferred(delivery, deferral.note)
            self._context.leases.finish(deferral or delivery.lease)

    async def _await_model(self, delivery: Delivery) -> bool:
        """Loads the model while other models' jobs go on. Answers False if the message had better go back.

        During a slow load a worker takes all that is waiting for that model, which is far more than its share.
        """
        context, models = self._context, self._context.models
        if delivery.taken.edition != models.edition and delivery.kind in ("embed", "infer", "shard"):
            await models.check_against_catalog(delivery.taken.edition)
        # A message that has cost workers their lives loads its model in isolation, so that the blame finds it.
        if delivery.kind not in ("embed", "infer") or delivery.redelivered or delivery.model in models.loaded:
            return True
        with delivery.parked():
            async with models.using(delivery.model):
                return context.backlog.wants_jobs

    async def _handle(self, delivery: Delivery) -> None:
        try:
            if delivery.requests and await self._await_model(delivery):
                self._events.started(delivery)
                self._events.ended(delivery, await (self._shard if delivery.bulk else self._jobs)(delivery))
        except WorkLost:
            pass
        except Exception as cause:
            error = explained(cause, delivery.id)
            if may_wait(delivery, error):
                self._wait(delivery, list(delivery.unended), error)
            elif delivery.bulk:
                log.error("Part %s stops its run with %s: %s", delivery.part, error.code, error)
                self._events.failed(delivery, delivery.id, error)
                await self._fail_run(delivery.taken, error)
            else:
                self._events.started(delivery)
                items = [Item(delivery, job, counted=False) for job in delivery.unended]
                for item in items:
                    self._context.stats.count(item, error.code)
                await asyncio.gather(*(self.end(item, error) for item in items))
                self._events.ended(delivery, len(items))

    def _wait(self, delivery: Delivery, jobs: Sequence[str], error: InferqError) -> None:
        """The message will be deferred once its other jobs are done."""
        context, whose = self._context, blame(error)
        if whose in _STATES:
            context.health.fail(_STATES[whose], error.message, delivery.model)
        elif whose is Blame.RELEASE and not delivery.obstacle and not delivery.taken.waits_since("deployment"):
            log.warning("Leaving a message for a newer worker: %s", error)
        if delivery.obstacle is None or whose is not Blame.ORIGIN:
            delivery.obstacle = error
        if not delivery.bulk:
            context.leases.finish(Wait(delivery.lease, jobs, _note(context.name, error)))

    async def _jobs(self, delivery: Delivery) -> int:
        """Answers how many failed."""
        if len(delivery.requests) == 1:
            return await self._job(delivery.item(*delivery.requests))
        groups = infer_group.groups(self._context, delivery)
        grouped = {job for group in groups for job in group.jobs}
        work = [self._job(delivery.item(each)) for each in delivery.requests if each not in grouped]
        return sum(await asyncio.gather(*work, *(self._group(delivery, group) for group in groups)))

    async def _group(self, delivery: Delivery, group: infer_group.Group) -> int:
        """Answers how many of its jobs failed."""
        answers = await infer_group.run(self._context, delivery, group)
        if answers is None:
            return sum(await asyncio.gather(*(self._job(delivery.item(each)) for each in group.jobs)))
        state, head = self._head(answers.item, answers.result)
        delivery.release(len(group.jobs))
        await self._settle(delivery, Ending(delivery.lease, state, group.jobs, records.filled(head, answers.data)))
        return 0

    async def _job(self, item: Item) -> int:
        """Answers 1 if the job failed."""
        try:
            result = await self._context.pipeline.process(item, lambda: self._work(item))
        except WorkLost:
            return 0
        except InferqError as error:
            if may_wait(item.delivery, error):
                self._wait(item.delivery, [item.id], error)
                return 0
            await self.end(item, error)
            return 1
        await self.end(item, result)
        if item.delivery.kind == "callback":  # Only one that failed is worth a record.
            await self._context.jobs.forget(item.id)
        return 0

    async def _work(self, item: Item) -> Mapping[str, Any]:
        context, request = self._context, _decode(item.delivery, item.id)
        if isinstance(request, EmbedRequest):
            return await embed.run(context, item, request)
        if isinstance(request, InferRequest):
            return await infer.run(context, item, request)
        if isinstance(request, CallbackRequest):
            return await callback.run(context, item, request)
        assert isinstance(request, UploadRequest)
        return await context.uploader.run(item, request)

    async def end(self, item: Item, outcome: Mapping[str, Any] | InferqError) -> None:
        delivery, (state, head) = item.delivery, self._head(item, outcome)
        failed = outcome if isinstance(outcome, InferqError) else None
        request = delivery.requests[item.id] if failed else None
        if await self._settle(delivery, Ending(delivery.lease, state, [item.id], [head], request)) and failed:
            log.warning("Job %s failed with %s: %s", item.id, failed.code, failed, extra={"job": item.id})
            self._events.failed(delivery, item.id, failed)

    def _head(self, item: Item, outcome: Mapping[str, Any] | InferqError) -> tuple[records.State, str]:
        context, delivery = self._context, item.delivery
        return records.final_head(
            outcome,
            started_at=delivery.taken.time,
            finished_at=round(delivery.now(), 6),
            timings={stage: round(seconds, 6) for stage, seconds in item.timings.items()},
            attempts=isolation.attempts(item),
            reused=item.reused,
            batch_size=item.batch_size if item.provider else None,
            worker=context.name,
            device=context.assignment.device,
            provider=item.provider or context.assignment.provider_name,
        )

    def _settle(self, delivery: Delivery, ending: Ending) -> asyncio.Future[bool]:
        if ending.state == "succeeded":
            delivery.progressed = True
            self._context.health.succeed(delivery.model)
        counted = self._context.leases.finish(ending)
        delivery.unended.difference_update(ending.ids)
        if not delivery.unended:  # In the same script, which saves Redis an fsync.
            self._context.leases.finish(delivery.lease)
        return counted

    async def _shard(self, delivery: Delivery) -> int:
        # Imported here, since a worker that sees no bulk run can do without pyarrow.
        shard = await asyncio.to_thread(_import_shards)
        request = _decode(delivery, delivery.part)
        assert isinstance(request, ShardRequest)
        await shard.run(self._context, delivery, request)
        self._context.health.succeed(delivery.model)
        return 0

    async def _fail_run(self, taken: Taken, error: InferqError) -> None:
        context, attempt = self._context, taken.part.partition("/")[0]
        if await context.leases.check_lease(taken.lease, taken.part):
            for run in await context.runs.active():
                if run.attempt == attempt:
                    await context.runs.stop(run.id, attempt, "failed", error)

    async def refuse(self, taken: Taken, error: InferqError) -> None:
        """Fails all that is in a message which cannot be read, unless a later release could read it."""
        leases = self._context.leases
        if blame(error) is Blame.RELEASE:
            if not taken.waits_since("deployment"):
                log.warning("Leaving a message for a newer worker: %s", error)
            note = _note(self._context.name, error)
            leases.finish(Wait(taken.lease, taken.open_jobs, note))
            await leases.finish(taken.deferral("deployment", note, taken.time))
            return
        log.error("Refused a message with the jobs [%s]: %s", " ".join(taken.open_jobs), error)
        state, head = records.final_head(error, finished_at=time.time(), worker=self._context.name)
        await leases.finish(Ending(taken.lease, state, taken.open_jobs, [head] * len(taken.open_jobs)))
        if taken.part:
            await self._fail_run(taken, error)
        await leases.finish(taken.lease)

    async def cancel(self, deliveries: list[Delivery], seconds: float) -> None:
        """Stops work on these, giving them `seconds` to save what they can."""
        tasks = [self.tasks[delivery] for delivery in deliveries if delivery in self.tasks]
        for task in tasks:
            task.cancel()
        with contextlib.suppress(ValueError):
            await asyncio.wait(tasks, timeout=seconds)


def _import_shards() -> Any:
    from inferq_worker.jobs import shard

    return shard


def _decode(delivery: Delivery, name: str) -> messages.Request:
    try:
        return messages.decode(delivery.kind, delivery.requests[name])
    except TooNew:
        raise
    except Exception as error:
        raise malformed(error) from None


def malformed(cause: Exception) -> InferqError:
    return InferqError("bad_input", f"The job's message is malformed ({type(cause).__name__}). Submit it again.")


def _note(worker: str, error: InferqError) -> str:
    whose = blame(error)
    if whose is Blame.WORKER:
        return f"Handed back by {worker}. {error}"
    return f"Left by {worker} for a newer worker. {error}" if whose is Blame.RELEASE else error.message


def _deferral(delivery: Delivery, error: InferqError) -> Deferral:
    taken, note = delivery.taken, _note(delivery.lease.partition("/")[0], error)
    if not isinstance(error, OriginFault):
        return taken.deferral("deployment", note, delivery.now())
    # A part that lacks a few rows should not stay open until its run ends. One for a dead host makes way for others.
    ahead = not isinstance(error, HostPaused)
    deferral = taken.deferral("origin", note, delivery.now(), afresh=delivery.progressed, ahead=ahead)
    return deferral._replace(seconds=max(deferral.seconds, error.wait or 0))
