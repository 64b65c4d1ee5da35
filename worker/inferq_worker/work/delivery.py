"""A message that this worker holds under a lease, and the items (jobs or rows) in it."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from inferq.deployment import Deployment
from inferq.display import storable
from inferq.errors import InferqError
from inferq.jobstore.leases import Cause, Deferral
from inferq.messages import Kind
from inferq.storage.conditional import put_unless_newer
from inferq_worker.work.backlog import Backlog

_SHORTEST_DEFERRAL, _LONGEST_DEFERRAL = 1, 20


class WorkLost(Exception):
    """The work is no longer this worker's: its lease was lost, or it has ended some other way."""


@dataclass(frozen=True)
class Taken:
    """What lua/take.lua answers. `open_jobs` leaves out the message's jobs that have ended.

    `history` has an entry for each worker that was lost while holding the message, and one for each cause for which it
    has been deferred; see lua/common.lua. `edition` changes whenever the catalog does.
    """

    lease: str
    time: float
    open_jobs: Sequence[str]
    part: str
    size: int
    history: Sequence[str] = ()
    edition: str = ""

    def waits_since(self, cause: Cause) -> float | None:
        return next((float(each[len(cause) + 1 :]) for each in self.history if each.startswith(f"{cause}@")), None)

    def deferral(self, cause: Cause, note: str, now: float, *, afresh: bool = False, ahead: bool = False) -> Deferral:
        """A message is set aside for as long as it has waited already, within bounds."""
        since = (not afresh and self.waits_since(cause)) or now
        seconds = min(max(now - since, _SHORTEST_DEFERRAL), _LONGEST_DEFERRAL)
        return Deferral(self.lease, seconds, ahead, cause, since, storable(note))


@dataclass(eq=False)
class Delivery:
    """`history` has the entries of `taken` that stand for lost workers. `obstacle` is why the message must wait."""

    deployment: Deployment
    backlog: Backlog
    taken: Taken
    id: str
    kind: Kind
    model: str
    requests: dict[str, bytes]
    began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.lease = self.taken.lease
        self.part = self.taken.part
        self.unended = set(self.requests)
        self.history = [each for each in self.taken.history if "@" not in each]
        self.obstacle: InferqError | None = None
        self.progressed = False
        self.redelivered = bool(self.history)
        self._opening = self.bulk = self.kind == "shard"
        # Counted at once, on Celery's thread, which is about to ask whether there is room for another.
        self._reserved = 0 if self.bulk else len(self.requests)
        self.backlog.activate(self.model, self.bulk, self._reserved)
        self.backlog.add(opening=self.bulk, jobs=len(self.requests), bytes=self.taken.size)

    def opened(self) -> None:
        if self._opening:
            self._opening = False
            self.backlog.add(opening=-1)

    @contextlib.contextmanager
    def parked(self) -> Iterator[None]:
        """Leaves room for others while the whole message waits."""
        self.backlog.activate(self.model, self.bulk, -self._reserved)
        try:
            yield
        finally:
            self.backlog.activate(self.model, self.bulk, self._reserved)

    def close(self) -> None:
        self.opened()
        self.backlog.activate(self.model, self.bulk, -self._reserved)
        self.backlog.add(jobs=-len(self.requests), bytes=-self.taken.size)

    def release(self, count: int) -> None:
        """Takes jobs that needed no item of their own out of the backlog."""
        self._reserved -= count
        self.backlog.activate(self.model, self.bulk, -count)

    def item(self, item_id: str) -> "Item":
        reserved = self._reserved > 0
        self._reserved -= reserved
        return Item(self, item_id, reserved)

    def now(self) -> float:
        """The time by Redis's clock."""
        return self.taken.time + time.monotonic() - self.began

    def waited(self, cause: Cause) -> float:
        """For how many seconds the message had been deferred for this cause when it was taken."""
        return self.taken.time - (self.taken.waits_since(cause) or self.taken.time)

    async def check(self, work: str) -> None:
        """Raises unless the lease stands and the job or part `work` is open."""
        if not await self.deployment.leases.check_lease(self.lease, work):
            raise WorkLost

    async def put(self, uri: str, data: bytes, *, work: str) -> None:
        """Writes an object that this worker's successor may write too, and never over what that wrote."""
        await self.check(work)
        await put_unless_newer(self.deployment.storage, uri, data, 0, lambda: self.check(work))


class Item:
    """One job, one row of a shard or, with no id, a group of jobs. It is in the backlog while entered."""

    __slots__ = ("_counted", "batch_size", "delivery", "id", "parked", "provider", "reused", "timings")

    def __init__(self, delivery: Delivery, item_id: str, counted: bool) -> None:
        self.delivery = delivery
        self.id = item_id
        self.timings: dict[str, float] = {}
        self.batch_size: int | None = None
        self.provider: str | None = None
        self.reused = False
        self.parked = False
        self._counted = counted

    def _count(self, counted: bool) -> None:
        if counted != self._counted:
            self._counted = counted
            self.delivery.backlog.activate(self.delivery.model, self.delivery.bulk, 1 if counted else -1)

    def park(self) -> None:
        """Says that the item waits for something slow, and uses none of the worker's stages meanwhile."""
        self.parked = True
        self._count(False)

    def unpark(self) -> None:
        self.parked = False
        self._count(True)

    def __enter__(self) -> "Item":
        self._count(True)
        return self

    def __exit__(self, *_: object) -> None:
        self.parked = False
        self._count(False)

    def spent(self, stage: str, seconds: float) -> None:
        self.timings[stage] = self.timings.get(stage, 0) + seconds
