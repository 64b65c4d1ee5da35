"""Copies a run's parts from the deployment's bucket to a local output, as they finish.

A part that is copied leaves only its marker in the bucket, by which any later command knows that it is here.
"""

import asyncio
import fcntl
from typing import IO

from inferq.deployment import Deployment
from inferq.runs.output import part_files
from inferq.runs.output.folder import MARKERS, LocalFolder, S3Folder, Staging, journal_file
from inferq.runs.output.state import Marker, RunFile, find_marker, finished_parts, markers


class Lock:
    """Keeps other commands out of a local output. The system lets go of it when the process ends."""

    def __init__(self, folder: LocalFolder) -> None:
        self._folder = folder
        self._file: IO[str] | None = None

    def acquire(self) -> bool:
        if self._file is None:
            path = self._folder.path / MARKERS / "lock"
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                self._file = path.open("a")
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                self.release()
                if not isinstance(error, BlockingIOError):
                    raise self._folder.failure(error) from None
        return self._file is not None

    def release(self) -> None:
        if self._file:
            self._file.close()
        self._file = None


class Mirror:
    def __init__(self, deployment: Deployment, run: RunFile, local: LocalFolder) -> None:
        self._deployment = deployment
        self._run = run
        self._local = local
        self._remote = S3Folder(deployment.storage, Staging(deployment.layout, run.id).out_of(run.mirrored_as))
        self._attempt = ""
        self._seen = 0
        self._copied: set[int] = set()

    async def pull_new(self, attempt: str) -> None:
        """Copies the parts that Redis says are finished, which costs no listing."""
        if attempt != self._attempt:
            self._attempt, self._seen, self._copied = attempt, 0, set()
        if new := await self._deployment.runs.finished_parts(self._run.id, self._seen):
            for part in new:
                if await self._copy(part):
                    self._copied.add(part)
            self._seen += len(new)

    async def pull_all(self, attempt: str | None = None) -> set[int]:
        """Answers the parts that are now the same here as in the bucket. An attempt finishes each part only once."""
        copied = self._copied if attempt == self._attempt else set()
        others = [part for part in await finished_parts(self._remote) if part not in copied]
        return copied | {
            marker.part
            async for marker in markers(self._remote, others)
            if await self._has(marker) or await self._copy(marker.part)
        }

    async def _has(self, marker: Marker) -> bool:
        here = await find_marker(self._local, marker.part)
        return here is not None and here.effort == marker.effort

    async def _copy(self, part: int) -> bool:
        """Answers False if the part is no longer whole in the bucket."""
        marker, files = await part_files.read_files(self._remote, part)
        if marker is None:
            return False
        if marker.stored_bytes != sum(map(len, files.values())):
            try:
                await asyncio.to_thread(part_files.decode, self._remote, part, marker, files)
            except part_files.Incomplete:
                return False
        if not await self._has(marker):
            await part_files.write(self._local, marker, files if marker.embedded else {})
        if marker.journal and self._run.format > 1:  # In format 1, an older part's files may lie beside it.
            await self._remote.delete(journal_file(part, marker.journal))
        return True
