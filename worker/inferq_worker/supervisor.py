"""Starts worker processes, replaces those that die or hang, and returns their jobs to the queue."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Awaitable, Sequence
from typing import IO

import psutil

from inferq.errors import InferqError
from inferq.jobstore.leases import Fate, Leases
from inferq.jobstore.link import Link
from inferq.settings import Settings
from inferq_worker.devices import Assignment
from inferq_worker.lifeline import kill_group, tied
from inferq_worker.pulse import HAND_BACK_SECONDS, HUNG, READY, REFUSED

log = logging.getLogger(__name__)

_START_SECONDS = 120
_LATE_SECONDS = 0.5
_FAILED_STARTS = 3
_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    # fp32 means fp32 in TensorRT too, which has no option for it.
    "NVIDIA_TF32_OVERRIDE": "0",
    # The worker's own threads fill the cores; more from NumPy's BLAS or obstore would only compete with them.
    "OPENBLAS_NUM_THREADS": "1",
    "TOKIO_WORKER_THREADS": "1",
    # Left alone, glibc maps and unmaps every decoded image, and pays for the page faults each time.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    "MALLOC_ARENA_MAX": "4",
}


class _Child:
    def __init__(self, settings: Settings, assignment: Assignment, output: IO[bytes] | None) -> None:
        self._pulse, writing = os.pipe()
        os.set_blocking(self._pulse, False)
        self.process = subprocess.Popen(
            tied(sys.executable, "-P", "-m", "inferq_worker.process", assignment.model_dump_json(), str(writing)),
            # The device is fixed before the process exists, so before anything in it can touch CUDA.
            env=_ENVIRONMENT | settings.environment() | {"CUDA_VISIBLE_DEVICES": assignment.gpu or ""},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[writing],
            start_new_session=True,
        )
        os.close(writing)
        self.heard = time.monotonic()
        self.ready = self.spoke = False

    def listen(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if said := os.read(self._pulse, 4096):
                self.heard = time.monotonic()
                self.spoke, self.ready = True, self.ready or READY in said

    def is_frozen(self) -> bool:
        try:
            return psutil.Process(self.process.pid).status() not in (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING)
        except psutil.Error:
            return True

    def close(self) -> None:
        kill_group(self.process.pid)
        self.process.wait()
        os.close(self._pulse)


class Supervisor:
    """Its workers last no longer than the thread that runs it."""

    def __init__(self, settings: Settings, assignments: Sequence[Assignment], output: IO[bytes] | None = None) -> None:
        self._settings = settings
        self._assignments = assignments
        self._output = output
        self._ready: set[str] = set()
        self._stopping = False

    @property
    def is_ready(self) -> bool:
        return len(self._ready) == len(self._assignments)

    def stop(self) -> None:
        """Asks the workers to finish or hand back what they hold. `run` then returns."""
        self._stopping = True

    async def run(self) -> None:
        """Raises if a worker cannot start."""
        link = Link(self._settings, patience=0)
        try:
            keeping = (self._keep(each, Leases(link)) for each in self._assignments)
            for outcome in await asyncio.gather(*keeping, return_exceptions=True):
                if outcome:
                    raise outcome
        finally:
            await link.close()

    async def _keep(self, assignment: Assignment, leases: Leases) -> None:
        failed_starts = 0
        while not self._stopping:
            child = _Child(self._settings, assignment, self._output)
            try:
                fate = await self._watch(child, assignment, leases)
            finally:
                child.close()
            status = child.process.returncode
            await _if_possible(leases.dismiss(assignment.name, fate))
            if self._stopping:
                return
            # Only an exit of its own counts: a worker that is killed as it starts is not at fault.
            failed_starts = 0 if child.ready else failed_starts + (status > 0)
            if status == REFUSED or failed_starts == _FAILED_STARTS:
                self.stop()
                raise InferqError("unavailable", f"Worker {assignment.name} cannot start, for the reason in its log.")
            cause = signal.Signals(-status).name if status < 0 else f"status {status}"
            log.warning("Worker %s ended with %s. Starting another.", assignment.name, cause)
            await asyncio.sleep(0 if child.ready else 0.5)

    async def _watch(self, child: _Child, assignment: Assignment, leases: Leases) -> Fate | None:
        """Returns once the child has ended or must be killed."""
        settings, deadline, vouched = self._settings, None, 0.0
        while (status := child.process.poll()) is None:
            await asyncio.sleep(0.01 if self._stopping or not child.ready else 0.1)
            child.listen()
            now = time.monotonic()
            if child.ready:
                self._ready.add(assignment.name)
            if self._stopping and deadline is None:
                deadline = now + settings.grace_seconds + HAND_BACK_SECONDS + 1
                child.process.terminate()
            if deadline and now > deadline:
                return "crash"
            if not child.spoke:
                if now - child.heard > _START_SECONDS:
                    return None
                continue
            silence = now - child.heard
            if min(silence, now - vouched) < max(settings.lease_seconds / 10, _LATE_SECONDS):
                continue
            frozen, vouched, report = child.is_frozen(), now, assignment.report(child.process.pid)
            if silence > (3 * settings.lease_seconds if frozen else settings.job_seconds + _LATE_SECONDS):
                log.error("Worker %s has not answered for %.0f s.", assignment.name, silence)
                await _if_possible(leases.vouch(assignment.name, report.but(health="hung")))
                return "crash" if frozen else "hang"
            # Native code that keeps the interpreter's lock silences a healthy worker. Its jobs must still run once.
            if not frozen:
                await _if_possible(leases.vouch(assignment.name, report))
        return None if status == 0 else "hang" if status == HUNG else "crash"


async def _if_possible(call: Awaitable[None]) -> None:
    """If Redis is away, leases run out by themselves."""
    with contextlib.suppress(InferqError):
        await call
