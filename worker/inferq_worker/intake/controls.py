"""The answers to Celery's remote control. Its own would show passwords in Flower, and know of no job."""

import asyncio
import os
import time
from collections.abc import Callable
from typing import Any

from celery.worker import control

from inferq import messages
from inferq_worker.context import Context
from inferq_worker.jobs.dispatch import Dispatcher
from inferq_worker.work.backlog import Lane

_ANSWER_SECONDS = 2


class Controls:
    """Made on the event loop. Celery calls the handlers on its own thread."""

    def __init__(self, context: Context, dispatcher: Dispatcher) -> None:
        self._context = context
        self._dispatcher = dispatcher
        self._loop = asyncio.get_running_loop()

    def install(self) -> None:
        stock_stats = control.Panel.data["stats"]
        control.Panel.data.update(
            conf=lambda *_, **__: self._context.assignment.model_dump(),
            stats=lambda state, **_: {**stock_stats(state), "broker": {"transport": "redis"}},
            active=lambda *_, **__: self._on_loop(self._active),
            revoke=lambda _, task_id, **__: self._on_loop(lambda: self._revoke(task_id)),
        )

    def _on_loop[T](self, answer: Callable[[], T]) -> T:
        async def call() -> T:
            return answer()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result(_ANSWER_SECONDS)

    def _active(self) -> list[dict[str, Any]]:
        """Each job that has not ended, and each part of a run. `message` is the task that Flower lists."""
        return [
            {
                "id": task_id,
                "name": messages.task_name(delivery.kind),
                "type": messages.task_name(delivery.kind),
                "args": [delivery.model],
                "kwargs": {"message": delivery.id},
                "hostname": self._context.name,
                "time_start": time.time() - (time.monotonic() - delivery.began),
                "acknowledged": False,
                "worker_pid": os.getpid(),
            }
            for delivery in self._dispatcher.tasks
            for task_id in ([delivery.id] if delivery.lane is Lane.BULK else sorted(delivery.unended))
        ]

    def _revoke(self, task_id: str | list[str]) -> dict[str, str]:
        ids = [task_id] if isinstance(task_id, str) else task_id
        if any(each.lane is Lane.BULK and each.id in ids for each in self._dispatcher.tasks):
            return {"error": "That is a part of a bulk run. Stop the run with `inferq runs cancel`."}
        self._context.spawn(self._dispatcher.revoke(ids))
        return {"ok": "cancelling"}
