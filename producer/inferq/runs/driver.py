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
from inferq.runs import resume
from inferq.runs.attempt import Attempt, AttemptEnded
from inferq.runs.input.given import sources_of
from inferq.runs.input.s3_reader import S3Reader
from inferq.runs.input.sources import Sources
from inferq.runs.options import Options, places
from inferq.runs.output import generations
from inferq.runs.output.folder import Folder, LocalFolder, open_folder
from inferq.runs.output.mirror import Lock, Mirror
from inferq.runs.output.state import RunFile, find_run
from inferq.runs.packs import Packs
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

    def __init__(
        self, deployment: Deployment, out: str, homes: Sequence[Folder], run: str, call: Call | None = None
    ) -> None:
        self.deployment = deployment
        self.run = run
        self._out = out
        self._homes = homes
        self._call = call
        self._locks = [Lock(each) for each in homes if isinstance(each, LocalFolder)]
        self._attempt: Attempt | None = None
        self._unqueued = self._must_begin = False
        self._busy = asyncio.Lock()
        self._known_mirrors: dict[str, Mirror] = {}

    @classmethod
    async def begin(
        cls,
        deployment: Deployment,
        given: object,
        out: str,
        read_local: bool,
        options: Options,
        resolve: Resolve,
    ) -> Self:
        homes = [open_folder(each, lambda: deployment.storage) for each in places(out, options.subfolders)]
        for home in homes:
            options = resume.inherited(options, await resume.binding_run(home))
        options.check()
        names = await asyncio.to_thread(sources_of, given, deployment.settings.max_image_bytes)
        sources = Sources(names, options, out, deployment.settings, S3Reader(deployment.source_stores), read_local)
        await asyncio.to_thread(sources.check)
        driver = cls(deployment, out, homes, "", Call(sources, options, resolve))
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
        progress = await deployment.runs.progress(run)
        homes = [open_folder(each, lambda: deployment.storage) for each in places(progress.out, progress.subfolders)]
        return cls(deployment, progress.out, homes, run)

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
        call = self._call
        self._attempt = await Attempt.begin(
            self.deployment, self._out, self._homes, call.sources, call.options, call.resolve, self._attempt
        )
        self.run, self._unqueued, self._must_begin = self._attempt.run, True, False

    async def _watch(self, to_end: bool, throttle: bool) -> Progress | None:
        """Answers None if the run needs another attempt."""
        runs, attempt = self.deployment.runs, self._attempt
        mirrors = await self._mirrors()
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
                    if attempt and not self._is_own(progress) and (self._unqueued or mirrors):
                        raise self._taken_over()
                    if attempt and self._is_own(progress) and was_queued and not progress.planned:
                        return None
                    for mirror in mirrors if mirrors and self._has_folder() else ():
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

    async def _own(self, home: Folder) -> tuple[Folder, RunFile] | None:
        """None if the output holds another run by now, or is a folder on another machine."""
        run = await find_run(folder := await generations.working(home, self.run))
        return (folder, run) if run and run.id == self.run else None

    async def _mirrors(self) -> list[Mirror]:
        found = filter(None, [await self._own(each) for each in self._homes] if self._locks else [])
        return [self._mirror(folder, run) for folder, run in found if isinstance(folder, LocalFolder)]

    def _mirror(self, folder: LocalFolder, run: RunFile) -> Mirror:
        return self._known_mirrors.setdefault(folder.where, Mirror(self.deployment, run, folder))

    async def _settle(self, progress: Progress) -> Progress:
        """Brings the outputs' closing files in line with how the run ended."""
        self._must_begin = False
        if (self._attempt and not self._is_own(progress)) or (self._locks and not await self._mirrors()):
            return progress
        while not self._has_folder():
            await asyncio.sleep(0.1)
        try:
            states = {await self._close(home, progress) for home in self._homes} - {None}
        except InferqError as error:
            if error.code != "conflict":
                raise
            return dataclasses.replace(progress, state="failed", error=error)
        if states == {"succeeded"}:
            await Packs(self.deployment, self.run).delete_staging()
        return dataclasses.replace(
            progress, state=next((each for each in states if each and each != "succeeded"), progress.state)
        )

    async def _close(self, home: Folder, progress: Progress) -> RunState | None:
        """Answers None if there was nothing for this driver to do."""
        if (own := await self._own(home)) is None:
            return None
        (folder, run), state = own, progress.state
        if run.state in ("succeeded", state):
            if self._locks:
                await generations.put_in_place(home)
            return None
        if isinstance(folder, LocalFolder):
            copied = await self._mirror(folder, run).pull_all(progress.attempt)
            # A part that was lost from staging may have left an outdated one in its place.
            if state == "succeeded" and not copied.issuperset(await self.deployment.runs.finished_parts(self.run, 0)):
                state = "interrupted"
        elif self._call is None and state != "cancelled":
            return None
        return (await generations.close(home, self.run, state)).state

    async def stop(self, state: RunState) -> bool:
        """Ends the run, and says so in its output. Answers False if it had ended already."""
        attempt = self._attempt.id if self._attempt and state == "interrupted" else None
        if not await self.deployment.runs.stop(self.run, attempt, state):
            return False
        # Whoever follows the run, here or in another process, closes its output.
        if not self._busy.locked() and (not self._locks or await self._mirrors()) and self._has_folder():
            try:
                await self._settle(await self.deployment.runs.progress(self.run))
            finally:
                self._let_go()
        return True

    def _is_own(self, progress: Progress) -> bool:
        return self._attempt is not None and progress.attempt == self._attempt.id

    def _has_folder(self) -> bool:
        return all(each.acquire() for each in self._locks)

    def _let_go(self) -> None:
        for lock in self._locks:
            lock.release()

    def _taken_over(self) -> InferqError:
        return InferqError("conflict", f"Another command has taken over the run in {printable(self._out, 300)}.")
