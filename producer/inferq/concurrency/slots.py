"""A first-come, first-served limit on how much is in progress."""

import asyncio
from collections import deque
from collections.abc import Callable


class Slots:
    """A semaphore whose limit may change and whose holders may weigh more than one. A lone holder always fits."""

    def __init__(self, limit: Callable[[], float]) -> None:
        self._limit = limit
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()
        self.used = 0

    def _fits(self, weight: int) -> bool:
        return not self.used or self.used + weight <= self._limit()

    @property
    def is_full(self) -> bool:
        return bool(self._waiting) or not self._fits(1)

    async def acquire(self, weight: int = 1) -> None:
        if not self._waiting and self._fits(weight):
            self.used += weight
            return
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append((weight, turn))
        try:
            await turn
        except asyncio.CancelledError:
            self.release(0 if turn.cancelled() else weight)
            raise

    def resize(self, held: int, wanted: int) -> bool:
        """Changes a holder's weight, ahead of those who wait, if there is room now."""
        if wanted > held and self.used - held + wanted > self._limit():
            return False
        self.release(held - wanted)
        return True

    def release(self, weight: int = 1) -> None:
        self.used -= weight
        while self._waiting and (self._waiting[0][1].done() or self._fits(self._waiting[0][0])):
            weight, turn = self._waiting.popleft()
            if not turn.done():
                self.used += weight
                turn.set_result(None)

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *_: object) -> None:
        self.release()
