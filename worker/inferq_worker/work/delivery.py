"""A message that this worker holds under a lease."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from inferq import messages
from inferq.deployment import Deployment
from inferq.display import storable
from inferq.errors import InferqError, TooNew
from inferq.jobstore.leases import Cause, Deferral
from inferq.messages import Kind
from inferq.settings import DEFAULT_POOL
from inferq.specs import TOWER
from inferq.storage.conditional import put_unless_newer
from inferq.storage.layout import Layout
from inferq_worker.work.backlog import EXPRESS, Backlog, Lane
from inferq_worker.work.errors import WorkLost, malformed

_SHORTEST_DEFERRAL, _LONGEST_DEFERRAL = 1, 20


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
    pool: str = DEFAULT_POOL
    is_express: bool = False

    def waited(self, cause: Cause) -> float:
        """For how many seconds the message has waited out this cause. Time in the queue does not count."""
        return next((float(each[len(cause) + 1 :]) for each in self.history if each.startswith(f"{cause}@")), 0)

    def deferral(self, cause: Cause, note: str, waited: float, at_least: float = 0, *, ahead: bool = False) -> Deferral:
        """A message is set aside for as long as it has `waited` already, within bounds."""
        seconds = max(min(waited, _LONGEST_DEFERRAL), _SHORTEST_DEFERRAL, at_least)
        return Deferral(self.lease, seconds, ahead, cause, waited + seconds, storable(note))


@dataclass(eq=False)
class Delivery:
    """`history` has the entries of `taken` that stand for lost workers. `obstacle` is why the message must wait."""

    deployment: Deployment
    backlog: Backlog
    taken: Taken
    id: str
    kind: Kind
    ref: str
    requests: dict[str, bytes]
    tower: bool = False
    app: str | None = None
    began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.model = f"{self.ref}/{TOWER}" if self.tower else self.ref
        """Its name among the loaded models, where a text tower is a model of its own."""
        self.lease = self.taken.lease
        self.part = self.taken.part
        self.lane = Lane.BULK if self.kind == "shard" else Lane.JOBS
        self.history = [each for each in self.taken.history if "@" not in each]
        self.unended = set(self.requests)
        self.obstacle: InferqError | None = None
        self.progressed = False
        self._decoded: dict[str, Any] = {}
        # Counted at once, on Celery's thread, which is about to ask whether there is room for another.
        account = EXPRESS if self.taken.is_express else self.lane
        self.load = self.backlog.admit(self.model, account, len(self.requests), self.taken.size)

    @property
    def layout(self) -> Layout:
        return Layout(self.deployment.layout.bucket, self.app)

    def request(self, name: str) -> Any:
        """The request of a job or a part, of the type that goes with `kind`."""
        if name not in self._decoded:
            try:
                self._decoded[name] = messages.decode(self.kind, self.requests[name])
            except TooNew:
                raise
            except Exception as error:
                raise malformed(error) from None
        return self._decoded[name]

    def now(self) -> float:
        """The time by Redis's clock."""
        return self.taken.time + time.monotonic() - self.began

    @property
    def waited_for_origin(self) -> float:
        """Any item that succeeds starts the count again."""
        return 0 if self.progressed else self.taken.waited("origin")

    async def check(self, work: str) -> None:
        """Raises unless the lease stands and the job or part `work` is open."""
        if not await self.deployment.leases.check_lease(self.lease, work):
            raise WorkLost

    async def put(self, uri: str, data: bytes, *, work: str) -> None:
        """Writes an object that this worker's successor may write too, and never over what that wrote."""
        await self.check(work)
        await put_unless_newer(self.deployment.storage, uri, data, 0, lambda: self.check(work))
