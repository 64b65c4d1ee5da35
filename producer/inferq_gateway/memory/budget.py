"""The memory that large bodies and replies may take together."""

import asyncio
import gc
from collections.abc import Coroutine
from typing import Any

from inferq.concurrency.slots import Slots
from inferq.display import size
from inferq.errors import InferqError
from inferq.host import allocator
from inferq.host.limits import usable_memory
from inferq.settings import Settings

FREE_BYTES = 64 * 1024
"""A body or a result of this size takes no share: a connection's own buffers hold as much."""

_DEFAULT_BYTES = 4 << 30
_SMALL_SHARE_BYTES = 32 << 20
_TRIM_SECONDS = 1


class Budget:
    """A share belongs to the task that took it, and ends with that task at the latest.

    No task waits while it has a share, so there is no deadlock. Small shares have an eighth of the memory, and a
    queue, to themselves.
    """

    def __init__(self, settings: Settings) -> None:
        self.total: int = settings.gateway_memory_bytes or min(usable_memory() // 2, _DEFAULT_BYTES)
        self._reserved = self.total // 8
        self.largest = self.total - self._reserved
        self.largest_small = min(self._reserved // 4, _SMALL_SHARE_BYTES)
        self._small, self._large = Slots(lambda: self._reserved), Slots(lambda: self.largest)
        self._shares: dict[object, tuple[Slots, int]] = {}
        self._untrimmed = 0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def used(self) -> int:
        return self._small.used + self._large.used

    @property
    def has_share(self) -> bool:
        return bool(self._shares) and asyncio.current_task() in self._shares

    def check(self, cost: int, what: str = "The request") -> None:
        if cost > self.largest:
            raise InferqError(
                "too_large",
                f"{what} needs {size(cost)} of the gateway's memory; the limit is {size(self.largest)}, seven eighths "
                "of INFERQ_GATEWAY_MEMORY_BYTES. Use binary tensors rather than JSON, or send less at once.",
            )

    async def take(self, cost: int) -> None:
        """Gives up this task's share, and waits for one of `cost` bytes."""
        self.check(cost)
        self.release()
        slots = self._slots_for(cost)
        await slots.acquire(cost)
        self._assign(asyncio.current_task(), (slots, cost))

    def resize(self, cost: int) -> bool:
        """Makes this task's share `cost` bytes, if that takes no waiting."""
        task = asyncio.current_task()
        slots, held = self._shares.get(task) or (self._slots_for(cost), 0)
        outgrown = slots is self._small and cost > self.largest_small
        if outgrown or (not held and slots.is_full) or not slots.resize(held, cost):
            return False
        self._assign(task, (slots, cost))
        self._count_freed(max(held - cost, 0))
        return True

    def release(self) -> None:
        self._end(asyncio.current_task())

    async def spend[T](self, work: Coroutine[Any, Any, T]) -> T:
        """Passes this task's share to `work`, which is never cancelled: its threads would go on using the memory."""
        self.pass_to(task := asyncio.create_task(work))
        return await asyncio.shield(task)

    def pass_to(self, task: asyncio.Task[Any]) -> None:
        """Gives `task` this task's share, if it has one."""
        if self.has_share:
            self._assign(task, self._shares.pop(asyncio.current_task()))

    def _slots_for(self, cost: int) -> Slots:
        return self._small if cost <= self.largest_small else self._large

    def _assign(self, task: asyncio.Task[Any] | None, share: tuple[Slots, int]) -> None:
        assert task
        self._shares[task] = share
        task.add_done_callback(self._end)

    def _end(self, task: object) -> None:
        if share := self._shares.pop(task, None):
            slots, held = share
            self._count_freed(held)
            slots.release(held)

    def _count_freed(self, count: int) -> None:
        self._untrimmed += count
        if self._timer:
            self._timer.cancel()
        # A trim pauses the event loop, so a run of small shares gets one only at its end.
        if count > self._reserved:
            self._trim()
        if self._timer or self._untrimmed + count > self.largest_small:
            self._timer = asyncio.get_running_loop().call_later(_TRIM_SECONDS, self._trim)

    def _trim(self) -> None:
        self._untrimmed, self._timer = 0, None
        gc.collect()  # An error's traceback keeps the body that caused it in a cycle.
        allocator.trim()
