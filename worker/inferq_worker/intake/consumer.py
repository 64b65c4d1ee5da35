"""The Celery side of a worker. Its tasks hand each message to the event loop, so none holds a thread."""

import asyncio
import json
import re
import time
from collections.abc import Callable
from typing import Any

import msgpack
from celery import Task, bootsteps
from celery.worker import consumer
from kombu import Queue

from inferq import messages
from inferq.errors import InferqError, TooNew
from inferq.jobstore import keys
from inferq.settings import APP_PATTERN
from inferq.specs import check_format, split_ref
from inferq_worker.celery_app import make_app
from inferq_worker.context import Context
from inferq_worker.intake import transport
from inferq_worker.intake.controls import Controls
from inferq_worker.jobs.dispatch import Dispatcher
from inferq_worker.jobs.flower_events import Events
from inferq_worker.work.backlog import EXPRESS, FOREIGN, Room
from inferq_worker.work.delivery import Delivery, Taken
from inferq_worker.work.errors import malformed

_KINDS = {messages.task_name(kind): kind for kind in messages.REQUESTS}


class _Prompt(consumer.Consumer):  # type: ignore[misc]
    def ensure_connected(self, connection: Any) -> Any:
        """Celery would wait up to half a minute between tries. The heartbeat already logs the outage."""
        return connection.ensure_connection(interval_start=0.2, interval_step=0.2, interval_max=1)


class Consumer:
    """Apart from the constructor, this runs on Celery's thread."""

    def __init__(self, context: Context, dispatcher: Dispatcher, events: Events) -> None:
        self._context = context
        self._dispatcher = dispatcher
        self._events = events
        self._controls = Controls(context, dispatcher)
        self._loop = asyncio.get_running_loop()
        self.name = context.name
        self.pools = context.assignment.pools
        self.lease_seconds = context.settings.lease_seconds
        self.record_fields = json.dumps({"worker": self.name, "device": context.assignment.device})[1:-1]
        self.last_look: float | None = None

    def room(self) -> Room:
        self.last_look = time.monotonic()
        return self._context.backlog.room()

    def check(self, message: Any) -> None:
        """Refuses what Celery would drop with its whole body, secrets and all, in the log."""
        headers = message["headers"]
        if "inferq_format" not in headers:
            raise InferqError("bad_input", "The message was not written by an inferq client.")
        check_format(headers["inferq_format"], "The job's message", messages.FORMAT)
        if headers["task"] not in _KINDS:
            raise TooNew("The job is of a kind that this inferq does not know.")

    def refuse(self, taken: Taken, error: Exception) -> None:
        cause = error if isinstance(error, InferqError) and error.code == "bad_input" else malformed(error)
        self._loop.call_soon_threadsafe(self._context.spawn, self._dispatcher.outcomes.refuse(taken, cause))

    def adopt(self, taken: Taken, text: bytes) -> None:
        load = self._context.backlog.admit(FOREIGN, EXPRESS, 1, taken.size)
        self._loop.call_soon_threadsafe(self._dispatcher.adopt, taken, text, load)

    def _receive(self, message: Any, *_: object, **__: object) -> None:
        headers, context = message.headers, self._context
        taken: Taken = message.properties[transport.TAKEN]
        try:
            (requests,), options, _ = msgpack.unpackb(message.body)
            kind, model = _KINDS[headers["task"]], options["model"]
            split_ref(model)
            named = dict(
                zip([taken.part] if kind == "shard" else headers["inferq_jobs"].split(), requests, strict=True)
            )
            wanted = named if kind == "shard" else {each: named[each] for each in taken.open_jobs}
            if unknown := sorted(options.keys() - {"model", "tower", "app"}):
                raise TooNew(f"The job's message has the option {unknown[0]!r}, which this inferq does not know.")
            if (app := options.get("app")) is not None and not re.fullmatch(APP_PATTERN, app):
                raise ValueError("its app has no valid name")
            delivery = Delivery(
                context, context.backlog, taken, headers["id"], kind, model, wanted, bool(options.get("tower")), app
            )
        except Exception as error:
            self.refuse(taken, error)
        else:
            self._loop.call_soon_threadsafe(self._dispatcher.start, delivery)

    def run(self) -> None:
        """Consumes until the process ends."""
        settings, receive, events = self._context.settings, self._receive, self._events
        app = make_app(settings)
        app.conf.task_queues = [Queue(keys.QUEUE + pool) for pool in self.pools]
        transport.install(self)

        class Handed(Task):  # type: ignore[misc]
            def start_strategy(self, *_: object, **__: object) -> Callable[..., None]:
                return receive

        class Reporting(bootsteps.StartStopStep):  # type: ignore[misc]
            requires = ("celery.worker.consumer.events:Events",)
            timer = None

            def start(self, parent: Any) -> None:
                self.timer = parent.timer.call_repeatedly(0.25, lambda: events.flush(parent.event_dispatcher))

            def stop(self, parent: Any) -> None:
                if self.timer:
                    self.timer.cancel()

        self._controls.install()
        for name in _KINDS:
            app.register_task(type(name, (Handed,), {"name": name})())
        app.steps["consumer"].add(Reporting)
        app.set_default()
        app.WorkController(
            hostname=self.name,
            pool_cls="solo",
            consumer_cls=_Prompt,
            concurrency=self._context.cores,
            without_mingle=True,
            without_gossip=True,
        ).start()
