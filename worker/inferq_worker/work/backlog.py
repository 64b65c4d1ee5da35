"""Decides when a worker takes more: enough to keep every stage busy, and no more, so that others get their share."""

import asyncio
import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from inferq_worker.work.health import Health

if TYPE_CHECKING:
    from inferq_worker.work.delivery import Delivery

_SECONDS_PER_CORE = {False: 0.2, True: 0.6}  # of work in hand, for jobs and for bulk rows
_UNKNOWN_COST = 0.1
_JOBS_AT_ONCE = 32
_MOST_JOBS = 10_000
_MOST_JOB_BYTES = 128 << 20
_UNSAVED_ROWS_PER_CORE = 1000
_LARGEST_SHARD = 500


class Room(NamedTuple):
    """There is room for a shard or not, and for so many jobs, as long as their `costs` add up to less than `spare`."""

    jobs: int
    shards: bool
    spare: float = 0
    costs: Mapping[str, float] = {}
    unknown_cost: float = _UNKNOWN_COST


class Backlog:
    """Counts work in hand. Items parked on something slow, such as an origin, leave room for others.

    Celery's thread asks for room and adds to the counts; the event loop's thread takes from them.
    """

    def __init__(self, cores: int, wake: Callable[[], None], health: Health) -> None:
        self._health = health
        self._cores = cores
        self._wake = wake
        self._lock = threading.Lock()
        self._active: dict[bool, Counter[str]] = {False: Counter(), True: Counter()}
        self._told = Room(1, True)
        self._totals: Counter[str] = Counter()
        self.costs: dict[str, float] = {}
        """Core-seconds per item, by model."""
        self.closed = False

    def room(self) -> Room:
        with self._lock:
            self._told = self._room()
            return self._told._replace(spare=self._spare(False), costs=dict(self.costs))

    def _room(self) -> Room:
        totals = self._totals
        jobs = totals["jobs"] < _MOST_JOBS and totals["bytes"] < _MOST_JOB_BYTES
        rows = totals["unsaved"] + _LARGEST_SHARD <= _UNSAVED_ROWS_PER_CORE * self._cores
        shards = rows and not totals["opening"]
        if self.closed or time.monotonic() < self._health.resume_at:
            return Room(0, False)
        return Room(_JOBS_AT_ONCE if jobs and self._hungry(False) else 0, shards and self._hungry(True))

    def _spare(self, bulk: bool) -> float:
        held = sum(count * self.costs.get(model, _UNKNOWN_COST) for model, count in self._active[bulk].items())
        return _SECONDS_PER_CORE[bulk] * self._cores - held

    def _hungry(self, bulk: bool) -> bool:
        """Not as soon as there is any room: taking a few messages at a time costs less than taking each."""
        return (
            self._active[bulk].total() <= self._cores or self._spare(bulk) > _SECONDS_PER_CORE[bulk] * self._cores / 4
        )

    @property
    def wants_jobs(self) -> bool:
        with self._lock:
            return self._hungry(False)

    @property
    def active_jobs(self) -> int:
        with self._lock:
            return self._active[False].total()

    def is_empty(self) -> bool:
        with self._lock:
            return not self.closed and not any(self._active.values())

    def activate(self, model: str, bulk: bool, count: int) -> None:
        with self._lock:
            active = self._active[bulk]
            active[model] += count
            if not active[model]:
                del active[model]
            if count < 0 and not self._told[bulk]:
                self._offer()

    def add(self, **changes: int) -> None:
        """Changes the totals: `jobs`, their `bytes`, shards that are `opening`, and `unsaved` rows."""
        with self._lock:
            self._totals.update(changes)
            if min(changes.values()) < 0:
                self._offer()

    def _offer(self) -> None:
        room = self._room()
        if (room.jobs and not self._told.jobs) or room.shards > self._told.shards:
            self._told = room
            self._wake()

    @contextlib.contextmanager
    def shard(self, delivery: "Delivery") -> Iterator["ShardLoad"]:
        load = ShardLoad(self, delivery)
        try:
            yield load
        finally:
            load.saved(load.unsaved)


class ShardLoad:
    """The rows of one shard that a kill would lose."""

    def __init__(self, backlog: Backlog, delivery: "Delivery") -> None:
        self._backlog = backlog
        self._delivery = delivery
        self.unsaved = 0

    def expect(self, rows: int) -> None:
        self.unsaved += rows
        self._backlog.add(unsaved=rows)
        # By then the rows' own tasks have started, and count for themselves.
        asyncio.get_running_loop().call_later(0.02, self._delivery.opened)

    def saved(self, rows: int) -> None:
        self.unsaved -= rows
        self._backlog.add(unsaved=-rows)
