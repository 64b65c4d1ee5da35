"""Turns each message into items, takes each through the work of its kind, and gives up the message's lease."""

import asyncio
import contextlib
import importlib
from collections import deque

from inferq.errors import InferqError
from inferq_worker.context import Context
from inferq_worker.jobs import callback, celery_tasks, embed, infer, link, text, upload
from inferq_worker.jobs.flower_events import Events
from inferq_worker.jobs.outcomes import Outcomes
from inferq_worker.work.backlog import Lane, Load
from inferq_worker.work.blame import explained, may_wait
from inferq_worker.work.delivery import Delivery, Taken
from inferq_worker.work.errors import WorkLost
from inferq_worker.work.item import Item

_WORK = {
    "embed": embed.run,
    "text": text.run,
    "rerank": text.run,
    "infer": infer.run,
    "upload": upload.run,
    "callback": callback.run,
    "link": link.run,
}
_REMEMBERED_MESSAGES = 1000
_OF_A_MODEL = ("embed", "text", "rerank", "infer")


class Dispatcher:
    """All methods run on the event loop."""

    def __init__(self, context: Context, events: Events) -> None:
        self._context = context
        self._events = events
        self.outcomes = Outcomes(context, events)
        self.tasks: dict[Delivery, asyncio.Task[None]] = {}
        self.left_to_blame: set[Delivery] = set()
        """Messages whose leases stay when their work is cancelled, since one of them made the worker hang."""
        self.adopting: set[str] = set()
        """The leases on stock Celery apps' tasks."""
        self._handed_back: deque[tuple[str, list[str]]] = deque(maxlen=_REMEMBERED_MESSAGES)

    def start(self, delivery: Delivery) -> None:
        self.tasks[delivery] = task = asyncio.create_task(self._handle(delivery))
        task.add_done_callback(lambda _: self._finish(delivery))

    def adopt(self, taken: Taken, text: bytes, load: Load) -> None:
        async def adopting() -> None:
            try:
                await celery_tasks.adopt(self._context, taken, text)
            finally:
                self.adopting.discard(taken.lease)
                self._context.backlog.remove(load)

        self.adopting.add(taken.lease)
        self._context.spawn(adopting())

    async def revoke(self, ids: list[str]) -> None:
        """Each is the id of a job, or of a message whose jobs Flower shows as one task."""
        known = [*self._handed_back, *((each.id, list(each.unended)) for each in self.tasks)]
        messages = {message: jobs for message, jobs in known if message in ids}
        await self._context.jobs.revoke(ids)
        if messages:
            await self._context.jobs.cancel([job for jobs in messages.values() for job in jobs])
            await self.cancel([each for each in self.tasks if each.id in messages], 0)
        for message in messages:
            self._events.revoked(message)

    async def cancel(self, deliveries: list[Delivery], seconds: float) -> None:
        """Stops work on these, giving them `seconds` to save what they can."""
        tasks = [self.tasks[delivery] for delivery in deliveries if delivery in self.tasks]
        for task in tasks:
            task.cancel()
        with contextlib.suppress(ValueError):
            await asyncio.wait(tasks, timeout=seconds)

    def _finish(self, delivery: Delivery) -> None:
        del self.tasks[delivery]
        self._context.backlog.remove(delivery.load)
        if (delivery.unended or not delivery.requests) and delivery not in self.left_to_blame:
            self.outcomes.hand_back(delivery)
            if delivery.lane is Lane.JOBS:
                self._handed_back.append((delivery.id, list(delivery.unended)))

    async def _handle(self, delivery: Delivery) -> None:
        try:
            if delivery.requests and await self._await_model(delivery):
                self._events.started(delivery)
                work = self._shard if delivery.lane is Lane.BULK else self._jobs
                self._events.ended(delivery, await work(delivery))
        except WorkLost:
            pass
        except Exception as cause:
            await self._give_up(delivery, explained(cause, delivery.id))

    async def _await_model(self, delivery: Delivery) -> bool:
        """Loads the model while other models' jobs go on. Answers False if the message had better go back.

        During a slow load a worker takes all that is waiting for that model, which is far more than its share.
        """
        backlog, models = self._context.backlog, self._context.models
        if delivery.taken.edition != models.edition and delivery.kind in (*_OF_A_MODEL, "shard"):
            await models.check_against_catalog(delivery.taken.edition)
        # A message that has cost workers their lives loads its model in isolation, so that the blame finds it.
        if delivery.kind not in _OF_A_MODEL or delivery.history or delivery.model in models.loaded:
            return True
        backlog.activate(delivery.load, -len(delivery.requests))
        with await models.acquire(delivery.model):
            wanted = backlog.wants_jobs
        backlog.activate(delivery.load, len(delivery.requests))
        return wanted

    async def _jobs(self, delivery: Delivery) -> int:
        """Answers how many failed."""
        if delivery.kind == "infer":
            return await self._groups(delivery, infer.groups(self._context, delivery))
        return await self._groups(delivery, [[job] for job in delivery.requests])

    async def _groups(self, delivery: Delivery, groups: list[list[str]]) -> int:
        work = [self._item(Item(delivery, jobs)) for jobs in groups]
        return await work[0] if len(work) == 1 else sum(await asyncio.gather(*work))

    async def _item(self, item: Item) -> int:
        context, delivery = self._context, item.delivery
        try:
            async with context.pipeline.tracking(item):
                results = await _WORK[delivery.kind](context, item)
        except WorkLost:
            return 0
        except InferqError as error:
            if may_wait(delivery, error):
                self.outcomes.wait(delivery, item.ids, error)
                return 0
            if len(item.ids) == 1:
                await self.outcomes.fail(item, error)
                return 1
        else:
            await self.outcomes.succeed(item, results)
            if delivery.kind in ("callback", "link"):  # Only one that failed is worth a record.
                await context.jobs.forget(item.id)
            return 0
        # One job may be what failed the group, so each goes again by itself.
        context.backlog.activate(delivery.load, len(item.ids))
        return await self._groups(delivery, [[job] for job in item.ids])

    async def _shard(self, delivery: Delivery) -> int:
        # Imported here, since a worker that sees no bulk run can do without pyarrow.
        shard = await asyncio.to_thread(importlib.import_module, f"{__package__}.shard")
        await shard.run(self._context, delivery, delivery.request(delivery.part))
        self._context.health.succeed(delivery.model)
        return 0

    async def _give_up(self, delivery: Delivery, error: InferqError) -> None:
        """For an error that met the whole message."""
        jobs = [] if delivery.lane is Lane.BULK else list(delivery.unended)
        if may_wait(delivery, error):
            self.outcomes.wait(delivery, jobs, error)
        elif delivery.lane is Lane.BULK:
            self._events.failed(delivery, delivery.id, error)
            await self.outcomes.fail_run(delivery.taken, error)
        else:
            self._events.started(delivery)
            items = [Item(delivery, [job]) for job in jobs]
            for item in items:
                self._context.stats.count(item, error.code)
            await asyncio.gather(*(self.outcomes.fail(item, error) for item in items))
            self._events.ended(delivery, len(items))
