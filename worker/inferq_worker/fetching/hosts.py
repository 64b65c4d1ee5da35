"""The connections to one origin: how many there may be, and a pause while it does not answer."""

import asyncio
import time
from collections.abc import Callable

from inferq.concurrency.slots import Slots
from inferq_worker.work.errors import HostPaused, OriginFault

_PAUSE_AFTER_TRIES = 8
_PAUSE_AFTER_SECONDS = 5
_PROBE_EVERY_SECONDS = 1


class Host:
    """A 429 halves the number of connections, and each success wins one back.

    A host that has answered none of several downloads for a few seconds is paused. Those in progress go on. Of the
    others, one each second is let through as a probe, and the rest are turned away. Any answer ends the pause.
    """

    def __init__(self, name: str, most: int) -> None:
        self.limit = self._most = most
        self.slots = Slots(lambda: self.limit)
        self.users = self.slow = 0
        self.idle_timer: asyncio.TimerHandle | None = None
        self._name = name
        self._resume_at = self._probe_at = self._silent_since = 0.0
        self._unanswered = 0
        self._last_fault: OriginFault | None = None
        self._queued: set[asyncio.Timeout] = set()
        self._watching = False

    @property
    def is_doubtful(self) -> bool:
        return self._unanswered >= min(_PAUSE_AFTER_TRIES, self.limit)

    @property
    def is_paused(self) -> bool:
        return self.is_doubtful and time.monotonic() - self._silent_since > _PAUSE_AFTER_SECONDS

    async def acquire(self, name: str, park: Callable[[], None]) -> None:
        """Takes one of the `slots`, or raises HostPaused. `park` is called before a wait that will be long."""
        if self.is_paused:
            if time.monotonic() < self._probe_at or self.slots.is_full:
                raise self._refusal(name)
            self._probe_at = time.monotonic() + _PROBE_EVERY_SECONDS
        if self.slots.is_full:
            if 2 * self.slow >= self.limit:
                park()
            await self._queue(name)
        else:
            await self.slots.acquire()
        if not self._unanswered:
            self._silent_since = time.monotonic()
        self._unanswered += 1

    async def _queue(self, name: str) -> None:
        if not self._watching:
            self._watching = True
            asyncio.get_running_loop().call_later(1, self._watch_queue)
        try:
            async with asyncio.timeout(None) as wait:
                self._queued.add(wait)
                await self.slots.acquire()
        except TimeoutError:
            raise self._refusal(name) from None
        finally:
            self._queued.discard(wait)

    def _watch_queue(self) -> None:
        loop = asyncio.get_running_loop()
        while self._queued and self.is_paused:
            self._queued.pop().reschedule(loop.time())
        self._watching = bool(self._queued)
        if self._watching:
            loop.call_later(1, self._watch_queue)

    def _refusal(self, name: str) -> HostPaused:
        silence, last = time.monotonic() - self._silent_since, self._last_fault
        refusal = HostPaused(
            last.code if last else "timeout",
            f"{name} was not fetched: {self._name} has answered no download for {silence:.0f} s.",
        )
        refusal.down_seconds = silence if last else 0  # Until a download has failed, it may only be slow.
        return refusal

    async def wait_if_throttled(self) -> None:
        if (pause := self._resume_at - time.monotonic()) > 0:
            await asyncio.sleep(pause)

    def on_fault(self, fault: OriginFault) -> None:
        if fault.status == 429:
            self.limit = max(min(2, self._most), self.limit // 2)
            self._resume_at = max(self._resume_at, time.monotonic() + min(fault.wait or 0, 10))
        # With 502, 503 and 504, a proxy says that the server behind it is down.
        if fault.status in (None, 502, 503, 504):
            self._last_fault = fault
        else:
            self.on_answer()

    def on_answer(self) -> None:
        self._unanswered, self._last_fault = 0, None

    def on_success(self) -> None:
        self.limit = min(self._most, self.limit + 1)
        self.on_answer()
