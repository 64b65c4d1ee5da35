"""Joins calls that are made at about the same time into one round trip."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence


class Coalescer[T, R]:
    """Runs one batch at a time, in order. A lone call waits for nothing; calls made meanwhile share the next."""

    def __init__(self, run: Callable[[list[T]], Awaitable[Sequence[R | Exception]]], limit: int = 1000) -> None:
        self._run = run
        self._limit = limit
        self._waiting: list[tuple[T, asyncio.Future[R]]] = []
        self._task: asyncio.Task[None] | None = None

    def __call__(self, item: T) -> asyncio.Future[R]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[R] = loop.create_future()
        self._waiting.append((item, future))
        if self._task is None:
            self._task = loop.create_task(self._drain())
        return future

    async def _drain(self) -> None:
        try:
            while self._waiting:
                batch = [entry for entry in self._waiting[: self._limit] if not entry[1].done()]
                del self._waiting[: self._limit]
                try:
                    results = await self._run([item for item, _ in batch]) if batch else []
                except Exception as error:
                    # Those who queued up meanwhile would only wait for the same outage again.
                    batch, self._waiting = batch + self._waiting, []
                    results = [error] * len(batch)
                for (_, future), result in zip(batch, results, strict=True):
                    settle(future, result)
        finally:
            self._task = None


def settle[R](future: asyncio.Future[R], outcome: R | Exception) -> None:
    """Gives a future its value or its error, unless its owner has left."""
    if future.done():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
