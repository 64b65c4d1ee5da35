"""Sees a run through: queues it, copies its parts to a local output, and starts again if Redis loses it."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from typing import Self

from inferq.deployment import Deployment
from inferq.display import printable
from inferq.errors import InferqError
from inferq.jobstore.runs import Progress, RunState
from inferq.runs.attempt import Attempt, AttemptEnded
from inferq.runs.input.s3_reader import S3Reader
from inferq.runs.input.sources import Sources
from inferq.runs.options import Options
from inferq.runs.output import summary
from inferq.runs.output.folder import Folder, LocalFolder, Staging, open_folder
from inferq.runs.output.mirror import Lock, Mirror
from inferq.runs.output.state import find_run
from inferq.runs.resume import Resolve

log = logging.getLogger(__name__)

_FRUITLESS_ATTEMPTS = 5


@dataclasses.dataclass(frozen=True)
class Call:
    """What it takes to begin another attempt."""

    sources: Sources
    options: Options
    resolve: Resolve


class RunDriver:
    """Only the driver that began a run has its `call`. Any other can wait, and copy parts."""

    def __init__(self, deployment: Deployment, folder: Folder, run: str, call: Call | None = None) -> None:
        self.deployment = deployment
        self.run = run
        self._folder = folder
        self._call = call
        self._lock = Lock(folder) if isinstance(folder, LocalFolder) else None
        self._attempt: Attempt | None = None
        self._unqueued = self._must_begin = False
        self._busy = asyncio.Lock()

    @classmethod
    async def begin(
        cls,
        deployment: Deployment,
        names: Sequence[str],
        out: str,
        read_local: bool,
        options: Options,
        resolve: Resolve,
    ) -> Self:
        sources = Sources(names, options, out, deployment.settings, S3Reader(deployment.storage), read_local)
        await asyncio.to_thread(sources.check)
        driver = cls(deployment, open_folder(out, lambda: deployment.storage), "", Call(sources, options, resolve))
        try:
            if not driver._has_folder():
                raise InferqError("conflict", f"Another command is writing to {printable(out, 300)}.")
            await driver._begin()
        except BaseException:
            driver._let_go()
            raise
        return driver

    @classmethod
    async def join(cls, deployment: Deployment, run: str) -> Self:
        out = (await deployment.runs.progress(run)).out
        return cls(deployment, open_folder(out, lambda: deployment.storage), run)

    async def follow(self, *, to_end: bool, throttle: bool = True) -> Progress:
        """Returns when the run has ended or, unless `to_end`, when all of it is queued."""
        async with self._busy:
            try:
                return await self._follow(to_end, throttle)
            finally:
                self._let_go()

    async def _follow(self, to_end: bool, throttle: bool) -> Progress:
        reached, fruitless = -1, 0
        while True:
            try:
                if self._must_begin:
                    await self._begin()
                progress = await self._watch(to_end, throttle)
                if progress and progress.state != "running":
                    progress = await self._settle(progress)
            except InferqError as error:
                if error.code != "unavailable" or not to_end:
                    raise
                log.warning("%s Trying on.", error)
                await asyncio.sleep(1)
                continue
            if progress and not (self._call and progress.state == "interrupted" and self._is_own(progress)):
                return progress
            if progress:
                reached, fruitless = progress.done, fruitless + 1 if progress.done <= reached else 0
                if fruitless == _FRUITLESS_ATTEMPTS:
                    return progress
            self._must_begin = True

    async def _begin(self) -> None:
        assert self._call
        if not self._has_folder():
            raise self._taken_over()
        options = self._call.options
        if self._attempt:
            options = options.but(model=self._attempt.run.ref)
        self._attempt = await Attempt.begin(
            self.deployment, self._folder, self._call.sources, options, self._call.resolve, self._attempt
        )
        self.run, self._unqueued, self._must_begin = self._attempt.run.id, True, False

    async def _watch(self, to_end: bool, throttle: bool) -> Progress | None:
        """Answers None if the run needs another attempt."""
        runs, attempt = self.deployment.runs, self._attempt
        mirror = await self._mirror()
        queuing = asyncio.create_task(self._queue(attempt, throttle)) if attempt and self._unqueued else None
        try:
            async with runs.attending(self.run, attempt.id) if attempt else contextlib.nullcontext():
                delay = 0.01
                while True:
                    was_queued = queuing is None or queuing.done()
                    if queuing and was_queued:
                        queuing.result()
                    progress = await self._progress()
                    if progress is None or progress.state != "running":
                        return progress
                    if attempt and not self._is_own(progress) and (self._unqueued or mirror):
                        raise self._taken_over()
                    if attempt and self._is_own(progress) and was_queued and not progress.planned:
                        return None
                    if mirror and self._has_folder():
                        await mirror.pull_new(progress.attempt)
                    if was_queued and not to_end:
                        return progress
                    await asyncio.sleep(delay)
                    delay = min(delay * 1.2, 0.1)
        finally:
            if queuing:
                queuing.cancel()
                await asyncio.gather(queuing, return_exceptions=True)
                self._must_begin = self._unqueued

    async def _queue(self, attempt: Attempt, throttle: bool) -> None:
        try:
            await attempt.queue(throttle)
            self._unqueued = False
        except AttemptEnded:
            pass
        except InferqError as error:
            if error.code == "unavailable":
                raise
            await self.deployment.runs.stop(self.run, attempt.id, "failed", error)

    async def _progress(self) -> Progress | None:
        try:
            return await self.deployment.runs.progress(self.run)
        except InferqError as error:
            if error.code != "unknown_job" or self._call is None:
                raise
            return None

    async def _mirror(self) -> Mirror | None:
        """None for an output in S3, and for a folder on another machine."""
        if not isinstance(self._folder, LocalFolder):
            return None
        run = await find_run(self._folder)
        return Mirror(self.deployment, self.run, self._folder) if run and run.id == self.run else None

    async def _settle(self, progress: Progress) -> Progress:
        """Brings the output's closing files in line with how the run ended."""
        self._must_begin = False
        if self._attempt and not self._is_own(progress):
            return progress
        mirror = await self._mirror()
        if mirror is None and isinstance(self._folder, LocalFolder):
            return progress
        while not self._has_folder():
            await asyncio.sleep(0.1)
        run = await find_run(self._folder)
        if run is None or run.id != self.run or run.state in ("succeeded", progress.state):
            return progress
        state = progress.state
        if mirror:
            copied = await mirror.pull_all()
            # A part that was lost from staging may have left an outdated one in its place.
            if state == "succeeded" and not copied.issuperset(await self.deployment.runs.finished_parts(self.run, 0)):
                state = "interrupted"
        elif self._call is None and progress.state != "cancelled":
            return progress
        run = await summary.close(self._folder, state)
        if run.state == "succeeded":
            await self.deployment.storage.delete_folder(Staging(self.deployment.layout, self.run).root)
        return dataclasses.replace(progress, state=run.state)

    async def stop(self, state: RunState) -> bool:
        """Ends the run, and says so in its output. Answers False if it had ended already."""
        attempt = self._attempt.id if self._attempt and state == "interrupted" else None
        if not await self.deployment.runs.stop(self.run, attempt, state):
            return False
        # Whoever follows the run, here or in another process, closes its output.
        if not self._busy.locked() and (self._lock is None or await self._mirror()) and self._has_folder():
            try:
                await self._settle(await self.deployment.runs.progress(self.run))
            finally:
                self._let_go()
        return True

    def _is_own(self, progress: Progress) -> bool:
        return self._attempt is not None and progress.attempt == self._attempt.id

    def _has_folder(self) -> bool:
        return self._lock is None or self._lock.acquire()

    def _let_go(self) -> None:
        if self._lock:
            self._lock.release()

    def _taken_over(self) -> InferqError:
        return InferqError(
            "conflict", f"Another command has taken over the run in {printable(self._folder.where, 300)}."
        )
