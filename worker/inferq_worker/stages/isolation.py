"""Finds the job that kills workers, without blaming its neighbours.

Items of a message whose worker was lost go through the risky stages alone, with a note in Redis that says so.
Only a loss during such a turn counts against an item.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from inferq.deployment import Deployment
from inferq.errors import InferqError
from inferq_worker.work.item import Item

TRIES = 3
_LOSSES_BEFORE_ALL_STAGES = 4
_TURN_SECONDS = 0.5


def hang_error(seconds: float) -> InferqError:
    return InferqError("timeout", f"The job ran for more than {seconds:g} s (INFERQ_JOB_SECONDS) and was stopped.")


def _is_spent(item: Item) -> bool:
    return 1 + item.delivery.history.count(f"crash:{item.id}") >= TRIES


def attempts(item: Item) -> int:
    """How many workers have had the item. One that only gives it up does not count."""
    history = item.delivery.history
    return len(history) + (not history or not (_is_spent(item) or f"hang:{item.id}" in history))


class Isolation:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._suspects = asyncio.Lock()
        self._waiting_suspects = 0
        self._closed_at: float | None = None
        self._outside: list[asyncio.Future[None]] = []
        self._inside = 0
        self._empty = asyncio.Event()

    def whole(self, item: Item) -> contextlib.AbstractAsyncContextManager[None]:
        """Encloses all of an item's stages. Raises if it has used up its tries.

        After many losses that no turn explained, the download and the model's loading come under suspicion too.
        """
        history = item.delivery.history
        if history and f"hang:{item.id}" in history:
            raise hang_error(self._deployment.settings.job_seconds)
        if history and _is_spent(item):
            raise InferqError(
                "worker_crashed",
                f"The worker process died in each of {TRIES} tries, twice while running nothing else. "
                "Look in its log for a crash, or for too little memory.",
            )
        return self._by_itself(item) if history.count("lost") >= _LOSSES_BEFORE_ALL_STAGES else contextlib.nullcontext()

    def risky(self, item: Item) -> contextlib.AbstractAsyncContextManager[None]:
        """Encloses the stages in which native code meets the item's data."""
        if not item.delivery.history:
            return self
        return contextlib.nullcontext() if item.alone else self._by_itself(item)

    async def __aenter__(self) -> None:
        """Lets an item that is under no suspicion in, beside others, unless a suspect has its turn."""
        if self._closed_at is None:
            self._inside += 1
        else:
            await self._wait_outside()

    async def __aexit__(self, *_: object) -> None:
        self._leave()

    async def _wait_outside(self) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._outside.append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._leave()
            raise

    def _leave(self) -> None:
        self._inside -= 1
        if not self._inside:
            self._empty.set()

    @contextlib.asynccontextmanager
    async def _by_itself(self, item: Item) -> AsyncIterator[None]:
        delivery, leases = item.delivery, self._deployment.leases
        owner, task = delivery.part or item.id, asyncio.current_task()
        self._waiting_suspects += 1
        try:
            async with self._suspects:
                self._closed_at = self._closed_at or time.monotonic()
                while self._inside:
                    self._empty.clear()
                    await self._empty.wait()
                try:
                    item.alone = True
                    await asyncio.gather(delivery.check(owner), leases.mark_alone(delivery.lease, item.id))
                    yield
                finally:
                    item.alone = False
                    # A turn that is cut short keeps its note: it may be the hang for which the worker is leaving.
                    if not (task and task.cancelling()):
                        with contextlib.suppress(InferqError):
                            await leases.mark_alone(delivery.lease, "")
                    if time.monotonic() - self._closed_at > _TURN_SECONDS:
                        self._open()
        finally:
            self._waiting_suspects -= 1
            if not self._waiting_suspects:
                self._open()

    def _open(self) -> None:
        self._closed_at = None
        for turn in self._outside:
            if not turn.done():
                self._inside += 1
                turn.set_result(None)
        self._outside.clear()
