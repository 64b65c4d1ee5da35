"""What Flower is told: one task for each message, and one for each job that failed. Never a tensor or a secret."""

import time
from collections import deque
from typing import Any

from inferq import messages
from inferq.errors import InferqError
from inferq_worker.work.delivery import Delivery


class Events:
    """Filled on the event loop and emptied on Celery's thread. If Redis is away, the oldest are dropped."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[str, dict[str, Any]]] = deque(maxlen=20_000)

    def _add(self, kind: str, task_id: str, **fields: Any) -> None:
        self._waiting.append((f"task-{kind}", {"uuid": task_id, "timestamp": time.time(), **fields}))

    def _received(self, delivery: Delivery, task_id: str, what: str) -> None:
        name = messages.task_name(delivery.kind)
        self._add(
            "received", task_id, name=name, args=f"{delivery.model}, {what}", kwargs="", retries=len(delivery.history)
        )
        self._add("started", task_id)

    def started(self, delivery: Delivery) -> None:
        count = len(delivery.requests)
        what = f"part {delivery.part.partition('/')[2]}" if delivery.part else f"{count} job{'s' * (count > 1)}"
        self._received(delivery, delivery.id, what)

    def failed(self, delivery: Delivery, job_id: str, error: InferqError) -> None:
        if job_id != delivery.id:
            self._received(delivery, job_id, "1 job")
        self._add("failed", job_id, exception=f"{error.code}: {error}", traceback="")

    def revoked(self, task_id: str) -> None:
        self._add("revoked", task_id, terminated=True, signum=None, expired=False)

    def deferred(self, delivery: Delivery, note: str) -> None:
        self._add("retried", delivery.id, exception=note, traceback="")

    def ended(self, delivery: Delivery, failures: int) -> None:
        if delivery.obstacle is None and not (failures and (delivery.part or delivery.id in delivery.requests)):
            result = "done" if delivery.part else f"{len(delivery.requests) - failures} succeeded, {failures} failed"
            self._add("succeeded", delivery.id, result=result, runtime=time.monotonic() - delivery.began)

    def flush(self, dispatcher: Any) -> None:
        for _ in range(len(self._waiting) if dispatcher else 0):
            kind, fields = self._waiting.popleft()
            dispatcher.send(kind, **fields)
