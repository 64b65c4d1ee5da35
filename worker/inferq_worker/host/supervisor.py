"""Starts worker processes, replaces those that die or hang, and returns their jobs to the queue."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import IO

from inferq.errors import InferqError
from inferq.jobstore import keys
from inferq.jobstore.connection import RedisConnection
from inferq.jobstore.leases import Fate, Leases
from inferq.settings import Settings
from inferq_worker.host.assignments import Assignment, with_its_gpu
from inferq_worker.host.child import Child
from inferq_worker.host.child_protocol import HAND_BACK_SECONDS, HUNG, REFUSED

log = logging.getLogger(__name__)

_START_SECONDS = 120
_LATE_SECONDS = 0.5
_FAILED_STARTS = 3
_STEADY_SECONDS = 5
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 30


@dataclass
class _History:
    """How the processes of one assignment have ended of late. `problem` is shown in place of their report."""

    failed_starts: int = 0
    quick_ends: int = 0
    cause: str = ""
    problem: str | None = None

    def note(self, child: Child, fate: Fate | None, held_work: bool) -> None:
        status, self.cause = child.process.returncode, child.ending
        if child.ready_at:
            self.failed_starts = 0
            # A job that may be to blame has only a few tries, and others should not wait for it.
            if held_work or status == HUNG or time.monotonic() - child.ready_at > _STEADY_SECONDS:
                self.quick_ends = 0
        elif status == REFUSED or (status and fate is None):  # The latter never spoke.
            self.failed_starts = _FAILED_STARTS
        elif status not in (0, -signal.SIGKILL, -signal.SIGTERM):  # One that is killed is not at fault.
            self.failed_starts += 1

    def next_pause(self) -> float:
        self.quick_ends += 1
        return min(_SHORTEST_PAUSE * 3.0 ** min(self.quick_ends - 1, 10), _LONGEST_PAUSE)


class Supervisor:
    """Its workers last no longer than the thread that runs it."""

    def __init__(self, settings: Settings, assignments: Sequence[Assignment], output: IO[bytes] | None = None) -> None:
        self._settings = settings
        self._assignments = assignments
        self._output = output
        self._ready: set[str] = set()
        self._unable: set[str] = set()
        self._stopping = False

    @property
    def is_ready(self) -> bool:
        """Whether each worker has started or has proved unable to, and not all are unable."""
        settled = len(self._ready | self._unable) == len(self._assignments)
        return settled and (bool(self.serving) or not self._assignments)

    @property
    def serving(self) -> list[Assignment]:
        return [each for each in self._assignments if each.name not in self._unable]

    def stop(self) -> None:
        """Asks the workers to finish or hand back what they hold. `run` then returns."""
        self._stopping = True

    async def run(self) -> None:
        """Raises if none of the workers can start."""
        self._redis = RedisConnection(self._settings, patience=0)
        self._leases = Leases(self._redis)
        try:
            for outcome in await asyncio.gather(*map(self._keep, self._assignments), return_exceptions=True):
                if outcome:
                    raise outcome
        finally:
            await self._redis.close()

    async def _keep(self, assignment: Assignment) -> None:
        name, history = assignment.name, _History()
        try:
            while not self._stopping:
                try:
                    assignment = await asyncio.to_thread(with_its_gpu, assignment)
                except InferqError as error:
                    history.failed_starts, history.cause = _FAILED_STARTS, error.message
                else:
                    await self._run_one(assignment, history)
                if not self._stopping:
                    await self._pause(assignment, history)
        finally:
            if history.problem:
                await _if_possible(self._leases.release_all(name, "crash"))

    async def _run_one(self, assignment: Assignment, history: _History) -> None:
        child = Child(self._settings, assignment, self._output)
        try:
            fate = await self._watch(child, assignment, history.problem)
        finally:
            child.close()
        history.note(child, fate, await self._holds_work(assignment.name))
        if child.spoke or not history.problem:
            await _if_possible(self._leases.release_all(assignment.name, fate))

    async def _pause(self, assignment: Assignment, history: _History) -> None:
        """Raises if this was the last worker that could start."""
        name, seconds = assignment.name, history.next_pause()
        if history.failed_starts >= _FAILED_STARTS:
            self._unable.add(name)
            if not self.serving:
                self.stop()
                raise InferqError("unavailable", f"Worker {name} cannot start. {history.cause}")
        trouble = "cannot start" if name in self._unable else "keeps ending" if history.quick_ends > 2 else None
        history.problem = trouble and f"It {trouble}, and is being tried again. {history.cause}"
        log.warning("Worker %s %s. %s Starting another in %.1f s.", name, trouble or "is gone", history.cause, seconds)
        until = time.monotonic() + seconds
        while not self._stopping and (left := until - time.monotonic()) > 0:
            await self._show(assignment, history.problem)
            await asyncio.sleep(min(left, _LATE_SECONDS))

    async def _show(self, assignment: Assignment, problem: str | None) -> None:
        if problem is None:
            return
        # A report renews leases, and Redis may have been away when those of the last process were to end.
        if await self._holds_work(assignment.name):
            await _if_possible(self._leases.release_all(assignment.name, "crash"))
        allowed = self._settings.output_allow
        report = assignment.report(os.getpid()).but(health="unhealthy", problem=problem, output_allow=allowed)
        await _if_possible(self._leases.renew_all(assignment.name, report))

    async def _holds_work(self, name: str) -> bool:
        with contextlib.suppress(InferqError):
            held = await self._redis.do("ZRANGE", keys.LEASES, 0, -1)
            return any(lease.startswith(f"{name}/".encode()) for lease in held)
        return False

    async def _watch(self, child: Child, assignment: Assignment, problem: str | None) -> Fate | None:
        """Returns once the child has ended or must be killed. Until it speaks, its forerunner's `problem` is shown."""
        settings, deadline, renewed = self._settings, None, 0.0
        while (status := child.process.poll()) is None:
            await asyncio.sleep(0.01 if self._stopping or not child.ready_at else 0.1)
            child.listen()
            now = time.monotonic()
            if child.ready_at:
                self._ready.add(assignment.name)
                self._unable.discard(assignment.name)
            if self._stopping and deadline is None:
                deadline = now + settings.grace_seconds + HAND_BACK_SECONDS + 1
                child.process.terminate()
            if deadline and now > deadline:
                return "crash"
            if not child.spoke:
                if now - child.heard > _START_SECONDS:
                    return None
                if problem and now - renewed > _LATE_SECONDS:
                    renewed = now
                    await self._show(assignment, problem)
                continue
            silence = now - child.heard
            if min(silence, now - renewed) < max(settings.lease_seconds / 10, _LATE_SECONDS):
                continue
            frozen, renewed, report = child.is_frozen(), now, assignment.report(child.process.pid)
            if silence > (3 * settings.lease_seconds if frozen else settings.job_seconds + _LATE_SECONDS):
                log.error("Worker %s has not answered for %.0f s.", assignment.name, silence)
                await _if_possible(self._leases.renew_all(assignment.name, report.but(health="hung")))
                await _if_possible(self._leases.count_hang())
                return "crash" if frozen else "hang"
            # Native code that keeps the interpreter's lock silences a healthy worker. Its jobs must still run once.
            if not frozen:
                await _if_possible(self._leases.renew_all(assignment.name, report))
        if status == HUNG:
            await _if_possible(self._leases.count_hang())
        return None if status == 0 else "hang" if status == HUNG else "crash"


async def _if_possible(call: Awaitable[None]) -> None:
    """If Redis is away, leases run out by themselves."""
    with contextlib.suppress(InferqError):
        await call
