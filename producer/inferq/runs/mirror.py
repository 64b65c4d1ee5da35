"""Copies a run's parts from the deployment's bucket to a local output, as they finish."""

import asyncio
import fcntl
from collections.abc import Iterable
from typing import IO

from inferq.deployment import Deployment
from inferq.runs import parts
from inferq.runs.folder import MARKERS, LocalFolder, S3Folder, Staging, marker_file, metadata_file
from inferq.runs.state import Marker, finished_parts, markers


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
    def __init__(self, deployment: Deployment, run: str, local: LocalFolder) -> None:
        self._deployment = deployment
        self._run = run
        self._local = local
        self.remote = S3Folder(deployment.storage, Staging(deployment.layout, run).out)
        self._attempt = ""
        self._seen = 0

    async def pull_new(self, attempt: str) -> None:
        """Copies the parts that Redis says are finished, which costs no listing."""
        if attempt != self._attempt:
            self._attempt, self._seen = attempt, 0
        if new := await self._deployment.runs.finished_parts(self._run, self._seen):
            await self._pull(part for part in new if not (self._local.path / marker_file(part)).exists())
            self._seen += len(new)

    async def pull_all(self) -> None:
        here = set(await finished_parts(self._local))
        await self._pull(part for part in await finished_parts(self.remote) if part not in here)

    async def _pull(self, numbers: Iterable[int]) -> None:
        async for marker in markers(self.remote, numbers):
            await self._copy(marker)

    async def _copy(self, marker: Marker) -> None:
        part = marker.part
        if marker.embedded:
            metadata = await self.remote.get(metadata_file(part))
            if metadata is None:
                return
            names = parts.embedding_files(part, await asyncio.to_thread(parts.read_metadata, metadata))
            if not all(await asyncio.gather(*map(self._copy_file, names))):
                return
            await self._local.put(metadata_file(part), metadata)
        await self._local.put(marker_file(part), marker.model_dump_json().encode())

    async def _copy_file(self, name: str) -> bool:
        data = await self.remote.get(name)
        if data is not None:
            await self._local.put(name, data)
        return data is not None
