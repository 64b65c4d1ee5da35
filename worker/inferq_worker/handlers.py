"""Takes each delivery through its work, records how its jobs ended, and gives up its lease."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping
from typing import Any

from inferq import messages, records
from inferq.errors import InferqError
from inferq.jobstore.leases import Ending
from inferq.messages import CallbackRequest, EmbedRequest, InferRequest, ShardRequest, UploadRequest
from inferq.text import printable
from inferq_worker import alike, callbacks, embed, infer, isolation
from inferq_worker.context import Context
from inferq_worker.delivery import Abandoned, Delivery, Item, Taken
from inferq_worker.events import Events

log = logging.getLogger(__name__)


class Handlers:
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
            self._context.leases.settle(delivery.lease)

    async def _await_model(self, delivery: Delivery) -> bool:
        """Loads the model while other models' jobs go on. Answers False if the message had better go back.

        During a slow load a worker takes all that is waiting for that model, which is far more than its share.
        """
        context = self._context
        # A message that has cost workers their lives loads its model in isolation, so that the blame finds it.
        if delivery.kind not in ("embed", "infer") or delivery.redelivered or delivery.model in context.models.served:
            return True
        with delivery.parked(), contextlib.suppress(InferqError):  # Each job then meets the error for itself.
            async with context.models.using(delivery.model):
                return context.backlog.wants_jobs
        return True

    async def _handle(self, delivery: Delivery) -> None:
        if not await self._await_model(delivery):
            return
        self._events.started(delivery)
        if delivery.bulk:
            failures = await self._shard(delivery)
        elif len(delivery.requests) == 1:
            failures = await self._job(delivery.item(*delivery.requests))
        else:
            groups = alike.groups(self._context, delivery)
            grouped = {job for group in groups for job in group.jobs}
            work = [self._job(delivery.item(each)) for each in delivery.requests if each not in grouped]
            failures = sum(await asyncio.gather(*work, *(self._group(delivery, group) for group in groups)))
        self._events.ended(delivery, failures)

    async def _group(self, delivery: Delivery, group: alike.Group) -> int:
        """Answers how many of its jobs failed."""
        answers = await alike.run(self._context, delivery, group)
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
        except Abandoned:
            return 0
        except InferqError as error:
            await self.end(item, error)
            return 1
        await self.end(item, result)
        if item.delivery.kind == "callback":  # Only one that failed is worth a record.
            await self._context.jobs.forget(item.id)
        return 0

    async def _work(self, item: Item) -> Mapping[str, Any]:
        context, delivery = self._context, item.delivery
        request = _decode(delivery, item.id)
        try:
            if isinstance(request, EmbedRequest):
                return await embed.run(context, item, request)
            if isinstance(request, InferRequest):
                return await infer.run(context, item, request)
            if isinstance(request, CallbackRequest):
                return await callbacks.run(context, item, request)
            assert isinstance(request, UploadRequest)
            return await context.publisher.run(item, request)
        except (InferqError, Abandoned):
            raise
        except Exception as error:
            raise _unexpected(error, item.id) from None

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
        counted = self._context.leases.settle(ending)
        delivery.unended.difference_update(ending.ids)
        if not delivery.unended:  # In the same script, which saves Redis an fsync.
            self._context.leases.settle(delivery.lease)
        return counted

    async def _shard(self, delivery: Delivery) -> int:
        context, run = self._context, None
        try:
            # Imported here, since a worker that sees no bulk run can do without pyarrow.
            shards = await asyncio.to_thread(_import_shards)
            request = _decode(delivery, delivery.part)
            assert isinstance(request, ShardRequest)
            run = request.run
            await shards.run(context, delivery, request)
        except Abandoned:
            pass
        except Exception as error:
            failure = error if isinstance(error, InferqError) else _unexpected(error, delivery.part)
            log.error("Run %s failed with %s: %s", run, failure.code, failure)
            self._events.failed(delivery, delivery.id, failure)
            await self._fail_run(delivery.taken, failure)
            return 1
        return 0

    async def _fail_run(self, taken: Taken, error: InferqError) -> None:
        context, attempt = self._context, taken.part.partition("/")[0]
        if await context.leases.holds(taken.lease, taken.part):
            for run in await context.runs.active():
                if run.attempt == attempt:
                    await context.runs.stop(run.id, attempt, "failed", error)

    async def refuse(self, taken: Taken, error: InferqError) -> None:
        """Fails all that is in a message which cannot be read."""
        log.error("Refused a message with the jobs [%s]: %s", " ".join(taken.open_jobs), error)
        leases = self._context.leases
        state, head = records.final_head(error, finished_at=time.time(), worker=self._context.name)
        await leases.settle(Ending(taken.lease, state, taken.open_jobs, [head] * len(taken.open_jobs)))
        if taken.part:
            await self._fail_run(taken, error)
        await leases.settle(taken.lease)

    async def cancel(self, deliveries: list[Delivery], seconds: float) -> None:
        """Stops work on these, giving them `seconds` to save what they can."""
        tasks = [self.tasks[delivery] for delivery in deliveries if delivery in self.tasks]
        for task in tasks:
            task.cancel()
        with contextlib.suppress(ValueError):
            await asyncio.wait(tasks, timeout=seconds)


def _import_shards() -> Any:
    from inferq_worker import shards

    return shards


def _decode(delivery: Delivery, name: str) -> messages.Request:
    try:
        return messages.decode(delivery.kind, delivery.requests[name])
    except Exception as error:
        raise malformed(error) from None


def malformed(cause: Exception) -> InferqError:
    return InferqError("bad_input", f"The job's message is malformed ({type(cause).__name__}). Submit it again.")


def _unexpected(error: Exception, name: str) -> InferqError:
    log.error("Job %s met an unexpected error.", name, exc_info=error, extra={"job": name})
    return InferqError("model_failed", f"The worker met {type(error).__name__}: {printable(str(error), 500)}")
