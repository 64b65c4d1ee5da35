"""Pictures that take much memory to decode. They wait for their share of it, and have threads of their own."""

import contextlib
from collections.abc import AsyncIterator, Callable

from inferq.concurrency.slots import Slots
from inferq.display import size
from inferq.errors import InferqError
from inferq.host import allocator
from inferq.host.limits import usable_cores, usable_memory
from inferq_models.images.pixels import NeedsMemory
from inferq_worker.batching.batcher import Batcher, BatchPolicy
from inferq_worker.batching.watchdog import Watchdog
from inferq_worker.inputs.memory_budget import Budget
from inferq_worker.work.item import Item

_BUDGET_PERCENT = 40  # Models may have half of the memory.
_SMALL_BYTES = 32 << 20, 256 << 20
_PARKED_PER_CORE = 32
_PATIENCE_LEASES = 4  # A supervisor kills a frozen worker after three.


class LargeImages[P, R]:
    """`decode` gets a payload and the bytes that it may use. Up to `small_bytes`, a picture needs no share."""

    def __init__(self, decode: Callable[[P, int], R], cores: int, watchdog: Watchdog, lease_seconds: float) -> None:
        memory, (least, most) = usable_memory(), _SMALL_BYTES
        self.small_bytes = min(max(memory // 16 // usable_cores(), least), most)
        self._budget = Budget(memory * _BUDGET_PERCENT // 100, _PATIENCE_LEASES * lease_seconds)
        self._decode = decode
        self._slots = Slots(lambda: cores)
        self._room_to_park = _PARKED_PER_CORE * cores
        self.decoder: Batcher[tuple[P, int], R] = Batcher(
            "decode", self._run, BatchPolicy(cores, 1, 1, low_priority=True), watchdog, together=False
        )

    def check(self, count: int, name: str) -> None:
        if count > self._budget.total:
            raise InferqError(
                "too_large",
                f"{name} takes about {size(count)} to decode, and this worker has {size(self._budget.total)} for "
                f"that, {_BUDGET_PERCENT}% of its memory. Scale it down, save it as a baseline JPEG, or give the "
                "worker more memory.",
            )

    @contextlib.asynccontextmanager
    async def slot(self, item: Item) -> AsyncIterator[None]:
        """Those that wait leave room for small pictures, but not so many that one worker takes the whole queue."""
        parked = self._room_to_park > 0
        self._room_to_park -= parked
        if parked:
            item.park()
        try:
            await self._slots.acquire()
        finally:
            self._room_to_park += parked
            item.unpark()
        try:
            yield
        finally:
            self._slots.release()

    async def decode(self, item: Item, payload: P, count: int) -> R:
        return await self._budget.spend(count, lambda: self.decoder.submit(item, (payload, count)))

    def _run(self, batch: list[tuple[P, int]]) -> list[R | Exception]:
        answer: R | Exception
        try:
            answer = self._decode(*batch[0])
        except (InferqError, NeedsMemory) as error:
            error.__context__ = None  # Its frames, like those of the traceback, hold the picture.
            answer = error.with_traceback(None)
        allocator.trim()
        return [answer]
