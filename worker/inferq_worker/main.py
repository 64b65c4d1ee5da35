"""One worker process: Celery on one thread, the pipeline's event loop on the main one, and the care of both."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from typing import Literal, NoReturn

import psutil
import uvloop

from inferq.errors import InferqError
from inferq.host.process import prepare_to_serve
from inferq.jobstore.leases import Fate, WorkerReport
from inferq.runs import packs
from inferq.settings import Settings
from inferq_models.pipelines import metrics
from inferq_worker import logs
from inferq_worker.context import Context
from inferq_worker.host import gpus
from inferq_worker.host.assignments import Assignment
from inferq_worker.host.child_protocol import ALIVE, BROKEN, CAUSE, HAND_BACK_SECONDS, HUNG, READY, REFUSED
from inferq_worker.intake.consumer import Consumer
from inferq_worker.jobs.dispatch import Dispatcher
from inferq_worker.jobs.flower_events import Events
from inferq_worker.stages.isolation import hang_error
from inferq_worker.work.backlog import Lane
from inferq_worker.work.item import Item

log = logging.getLogger("inferq_worker.main")

_TICK = 0.1
_CONSUMER_SILENCE = 60


class Worker:
    def __init__(self, settings: Settings, assignment: Assignment, pipe: int) -> None:
        self._settings = settings
        self._pipe = pipe
        self._context = Context(settings, assignment)
        self._events = Events()
        self._dispatcher = Dispatcher(self._context, self._events)
        self._consumer = Consumer(self._context, self._dispatcher, self._events)
        self._health: Literal["ok", "stopping", "hung"] = "ok"
        self._stop = asyncio.Event()
        self._reported = threading.Event()
        self._redis_since = self._reported_at = time.monotonic()
        self._last = time.monotonic(), 0, 0.0

    async def run(self) -> NoReturn:
        context = self._context
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop.set)
        celery = threading.Thread(target=self._consume, name="celery", daemon=True)
        celery.start()
        tasks = [asyncio.create_task(each) for each in (self._signal_alive(), self._heartbeat(), self._tidy())]
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), _TICK)
            if overdue := context.watchdog.overdue(self._settings.job_seconds):
                await self._leave_hung(overdue)
            if self._stop.is_set():
                await self._leave_in_order()
            broken = next((task.exception() for task in tasks if task.done()), None)
            if isinstance(broken, InferqError) and broken.code == "forbidden":
                _refuse(broken, self._pipe)
                await self._exit(REFUSED, None)
            silent = self._reported_at - max(self._consumer.last_look or 0, self._redis_since) > _CONSUMER_SILENCE
            if broken or silent or not celery.is_alive():
                log.error("Leaving, to be replaced: %s", repr(broken) if broken else "Celery has stopped consuming.")
                await self._exit(BROKEN, None)

    def _consume(self) -> None:
        """Takes no work before the first report, which checks this user's rights in Redis."""
        self._reported.wait()
        self._consumer.run()

    async def _signal_alive(self) -> None:
        """Tells the supervisor that the event loop turns."""
        while True:
            ready = self._consumer.last_look is not None
            try:
                os.write(self._pipe, READY if ready else ALIVE)
            except BlockingIOError:
                pass
            except BrokenPipeError:
                await self._exit(0, None)
            await asyncio.sleep(0.25 if ready else 0.02)

    async def _heartbeat(self) -> None:
        while True:
            await self._report()
            await asyncio.sleep(self._settings.lease_seconds / 10)

    async def _report(self) -> None:
        context, held = self._context, {delivery.lease: delivery for delivery in self._dispatcher.tasks}
        costs = {model: seconds / context.cores for model, seconds in context.backlog.costs.items()}
        leases = [*held, *self._dispatcher.adopting]
        context.redis_is_short, lost = await context.leases.heartbeat(self._describe(), leases, costs)
        if time.monotonic() - self._reported_at > self._settings.lease_seconds:
            self._redis_since = time.monotonic()
        self._reported_at = time.monotonic()
        self._reported.set()
        context.models.evict()
        if gone := [held[lease] for lease in lost if held.get(lease) in self._dispatcher.tasks]:
            log.warning("Lost the lease on %d message(s), which another worker will run.", len(gone))
            await self._dispatcher.cancel(gone, 0)

    def _describe(self) -> WorkerReport:
        context, assignment = self._context, self._context.assignment
        counts = context.stats.collect(context.models.loaded)
        before, self._last = self._last, (time.monotonic(), context.stats.items, context.stats.busy_seconds)
        seconds, items, busy = (now - then for now, then in zip(self._last, before, strict=True))
        health, problem = context.health.state() if self._health == "ok" else (self._health, None)
        return assignment.report(os.getpid()).but(
            provider=context.models.provider,
            health=health,
            problem=problem,
            notes=context.models.notes(*context.models.loaded),
            models=tuple(context.models.loaded),
            holding=len(self._dispatcher.tasks),
            per_second=items / max(seconds, 0.1),
            busy=min(1, busy / max(seconds, 0.1)),
            memory_bytes=psutil.Process().memory_info().rss,
            device_memory_bytes=gpus.memory_in_use(assignment.gpu) if assignment.gpu else None,
            output_allow=self._settings.output_allow,
            home=packs.home_of(self._settings),
            counts=counts,
            custom_metrics=metrics.report(),
        )

    async def _tidy(self) -> None:
        context = self._context
        with contextlib.suppress(OSError):
            await asyncio.to_thread(context.models.prune_cache)
            await asyncio.to_thread(context.uploader.prune_scratch)
        while True:
            await asyncio.sleep(self._settings.lease_seconds / 5)
            await context.jobs.slim()
            try:
                while stale := await context.jobs.stale_staging():
                    await asyncio.gather(*(packs.Packs(context, each).delete_staging() for each in stale))
                    await context.jobs.note_staging(stale, None)
            except InferqError as error:
                log.warning("Staged files could not be removed: %s", error)

    async def _leave_in_order(self) -> NoReturn:
        """Finishes the jobs that are moving, within the grace period, and hands back the rest."""
        dispatcher, deadline = self._dispatcher, time.monotonic() + self._settings.grace_seconds
        self._health, self._context.backlog.closed = "stopping", True
        await dispatcher.cancel([delivery for delivery in dispatcher.tasks if delivery.lane is Lane.BULK], 0)
        calm = time.monotonic() + 2
        while (
            dispatcher.tasks
            and time.monotonic() < deadline
            and (self._context.backlog.active_jobs or time.monotonic() < calm)
        ):
            await asyncio.sleep(0.02)
        await self._exit(0, None)

    async def _leave_hung(self, overdue: list[Sequence[Item]]) -> NoReturn:
        """A thread cannot be stopped, so the process goes. What hung in company is tried again alone."""
        context, dispatcher = self._context, self._dispatcher
        log.error("Work has run for more than %g s. Leaving, to be replaced.", self._settings.job_seconds)
        self._health, context.backlog.closed = "hung", True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HAND_BACK_SECONDS):
                await self._report()
                for items in overdue:
                    alone = items[0] if len(items) == 1 and len(items[0].ids) == 1 else None
                    if alone and alone.delivery.lane is Lane.JOBS:
                        await dispatcher.outcomes.fail(alone, hang_error(self._settings.job_seconds))
                        continue
                    dispatcher.left_to_blame.update([item.delivery for item in items] or dispatcher.tasks)
                    if alone:
                        await context.leases.mark_alone(alone.delivery.lease, alone.id)
        await self._exit(HUNG, "hang")

    async def _exit(self, status: int, fate: Fate | None) -> NoReturn:
        context = self._context
        context.backlog.closed = True
        with contextlib.suppress(TimeoutError, InferqError):
            async with asyncio.timeout(HAND_BACK_SECONDS):
                await self._dispatcher.cancel(list(self._dispatcher.tasks), HAND_BACK_SECONDS - 1)
                await context.leases.finish("")  # Returns once all that is ahead of it has been written.
                await context.leases.release_all(context.name, fate)
        if not status:
            await context.models.finalize()
        sys.stderr.flush()
        os._exit(status)


def _refuse(error: InferqError, pipe: int) -> None:
    log.error("%s", error)
    os.write(pipe, CAUSE + error.message.encode(errors="replace"))


def main() -> None:
    assignment, pipe = Assignment.model_validate_json(sys.argv[1]), int(sys.argv[2])
    settings = Settings.load()
    logs.configure(assignment.name, settings.log_format)
    os.set_inheritable(pipe, False)
    os.set_blocking(pipe, False)
    prepare_to_serve()

    # A decoding thread needs the interpreter's lock for microseconds, and should not wait 5 ms for each.
    sys.setswitchinterval(0.0005)

    async def run() -> None:
        await Worker(settings, assignment, pipe).run()

    try:
        uvloop.run(run())
    except InferqError as error:
        _refuse(error, pipe)
        sys.exit(REFUSED)


if __name__ == "__main__":
    main()
