"""Decides when a worker takes more: enough to keep every stage busy, and no more, so that others get their share."""

import enum
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from inferq_worker.work.health import Health


class Lane(enum.StrEnum):
    """Single jobs go ahead of bulk rows in every stage."""

    JOBS = "jobs"
    BULK = "bulk"


EXPRESS = "express"
"""Beside the lanes, the account of what was taken out of turn: a few quick jobs, and stock Celery apps' tasks."""
FOREIGN = "a Celery task"

_SECONDS_PER_CORE = {Lane.JOBS: 0.2, Lane.BULK: 0.6, EXPRESS: 0.1}  # of work in hand
_TURN_SECONDS_PER_CORE = 0.25
_UNKNOWN_COST, _FOREIGN_COST = 0.1, 0.001
_ROOM_OF = {Lane.JOBS: "jobs", Lane.BULK: "shards", EXPRESS: "express"}
_JOBS_AT_ONCE = 32
_MOST_JOBS = 10_000
_MOST_JOB_BYTES = 128 << 20
_UNSAVED_ROWS_PER_CORE = 1000
_LARGEST_SHARD = 500


class Room(NamedTuple):
    """There is room for a shard or not, and for so many jobs, as long as their `costs` add up to less than `spare`.

    `express` is the room for work out of turn, and a model's `turn` lasts for so many seconds.
    """

    jobs: int
    shards: bool
    express: float = 0
    spare: float = 0
    turn: float = 0
    costs: Mapping[str, float] = {}
    unknown_cost: float = _UNKNOWN_COST


@dataclass(eq=False, slots=True)
class Load:
    """What one message adds to the backlog. Only the backlog changes it."""

    model: str
    account: str
    jobs: int
    size: int
    active: int = 0
    """Its jobs or rows that use the worker's stages, and do not just wait for something slow."""
    unsaved: int = 0
    """The rows of a shard that a kill would lose."""
    removed: bool = False


class Backlog:
    """Celery's thread asks for room and admits messages. The event loop's thread makes all other changes."""

    def __init__(self, cores: int, wake: Callable[[], None], health: Health) -> None:
        self._cores = cores
        self._wake = wake
        self._health = health
        self._lock = threading.Lock()
        self._active: dict[str, Counter[str]] = {account: Counter() for account in _SECONDS_PER_CORE}
        self._jobs = self._bytes = self._unsaved = 0
        self._unopened: set[Load] = set()
        self._told = Room(1, True, 1)
        self.costs: dict[str, float] = {}
        """Core-seconds per item, by model."""
        self.closed = False

    def room(self) -> Room:
        with self._lock:
            self._told = self._room()
            turn = _TURN_SECONDS_PER_CORE * self._cores
            return self._told._replace(spare=self._spare(Lane.JOBS), turn=turn, costs=dict(self.costs))

    def admit(self, model: str, account: str, jobs: int, size: int) -> Load:
        """Jobs are active at once. No other shard is taken until this one's rows are known, by `set_unsaved`."""
        load = Load(model, account, jobs, size)
        with self._lock:
            self._jobs, self._bytes = self._jobs + jobs, self._bytes + size
            if account == Lane.BULK:
                self._unopened.add(load)
            else:
                self._activate(load, jobs)
        return load

    def activate(self, load: Load, count: int) -> None:
        """A negative `count` is for items that have ended, or are parked."""
        with self._lock:
            if not load.removed:
                self._activate(load, count)
                if count < 0 and not getattr(self._told, _ROOM_OF[load.account]):
                    self._offer()

    def set_unsaved(self, load: Load, rows: int) -> None:
        with self._lock:
            if not load.removed:
                self._unopened.discard(load)
                self._unsaved, load.unsaved = self._unsaved + rows - load.unsaved, rows
                self._offer()

    def remove(self, load: Load) -> None:
        with self._lock:
            self._activate(load, -load.active)
            self._unopened.discard(load)
            self._jobs, self._bytes = self._jobs - load.jobs, self._bytes - load.size
            self._unsaved, load.removed = self._unsaved - load.unsaved, True
            self._offer()

    @property
    def wants_jobs(self) -> bool:
        with self._lock:
            return self._wants(Lane.JOBS)

    @property
    def active_jobs(self) -> int:
        with self._lock:
            return self._active[Lane.JOBS].total() + self._active[EXPRESS].total()

    def is_empty(self) -> bool:
        with self._lock:
            return not self.closed and not any(self._active.values())

    def _activate(self, load: Load, count: int) -> None:
        active = self._active[load.account]
        load.active += count
        active[load.model] += count
        if not active[load.model]:
            del active[load.model]

    def _room(self) -> Room:
        if self.closed or time.monotonic() < self._health.resume_at:
            return Room(0, False)
        can_hold = self._jobs < _MOST_JOBS and self._bytes < _MOST_JOB_BYTES
        jobs, express = can_hold and self._wants(Lane.JOBS), can_hold * max(self._spare(EXPRESS), 0)
        rows = self._unsaved + _LARGEST_SHARD <= _UNSAVED_ROWS_PER_CORE * self._cores
        return Room(_JOBS_AT_ONCE if jobs else 0, rows and not self._unopened and self._wants(Lane.BULK), express)

    def _spare(self, account: str) -> float:
        held = sum(
            count * self.costs.get(model, _FOREIGN_COST if model == FOREIGN else _UNKNOWN_COST)
            for model, count in self._active[account].items()
        )
        return _SECONDS_PER_CORE[account] * self._cores - held

    def _wants(self, lane: Lane) -> bool:
        """Not as soon as there is any room: taking a few messages at a time costs less than taking each."""
        few = self._active[lane].total() <= self._cores
        return few or self._spare(lane) > _SECONDS_PER_CORE[lane] * self._cores / 4

    def _offer(self) -> None:
        if all(self._told[:3]):
            return
        room = self._room()
        if any(now and not before for now, before in zip(room[:3], self._told[:3], strict=True)):
            self._told = room
            self._wake()
