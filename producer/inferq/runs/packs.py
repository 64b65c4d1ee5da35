"""How a pack of images reaches a worker: through the bucket or, within the local stack, as a file in its home."""

import asyncio
import contextlib
import os
import shutil
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO
from urllib.parse import quote

from inferq.deployment import Deployment
from inferq.errors import InferqError
from inferq.host.home import services_notice
from inferq.jobstore.leases import WorkerReport
from inferq.runs import temporary
from inferq.runs.output.folder import Staging
from inferq.settings import PRIVATE_POOL, Settings
from inferq.storage.failures import Missing

_SPARE_BYTES = 1 << 30  # Redis writes to the same disk.


def home_of(settings: Settings) -> str:
    """The same for all processes that see the same folder."""
    return f"{socket.gethostname()}:{settings.home.resolve()}"


class Packs:
    """Those of one run."""

    def __init__(self, deployment: Deployment, run: str) -> None:
        self._settings, self._storage = deployment.settings, deployment.storage
        self._staging = Staging(deployment.layout, run)
        self._folder = self._settings.home / "packs" / f"run-{quote(run, safe='')}"

    def _file(self, attempt: str, part: int) -> Path:
        return self._folder / quote(f"{attempt}-{part}.pack", safe="")

    async def send(self, attempt: str, part: int, written: Path, workers: Sequence[WorkerReport]) -> None:
        """May take `written` away."""
        if self._all_share_the_home(workers):
            with contextlib.suppress(OSError):  # Then the bucket takes it, or says what is wrong with the disk.
                return await asyncio.to_thread(_move, written, self._file(attempt, part))
        return await self._storage.upload(self._staging.pack(attempt, part), written)

    def _all_share_the_home(self, workers: Sequence[WorkerReport]) -> bool:
        """A deployment's workers come and go with their disks, so this holds for the local stack alone."""
        settings = self._settings
        is_local = (services_notice(settings.home).read() or {}).get("INFERQ_REDIS_URL") == settings.redis_url
        has_own_workers = (settings.pool or "").startswith(PRIVATE_POOL)  # They may not have reported yet.
        is_shared = has_own_workers or {each.home for each in workers} == {home_of(settings)}
        return is_local and is_shared and shutil.disk_usage(settings.home).free > _SPARE_BYTES

    async def receive(self, attempt: str, part: int, size: int) -> IO[bytes]:
        pack: IO[bytes]
        with temporary.writing("A pack of images"), contextlib.ExitStack() as unless_whole:
            if (own := self._file(attempt, part)).exists():
                where, pack = str(own), unless_whole.enter_context(own.open("rb"))
            else:
                where, pack = self._staging.pack(attempt, part), unless_whole.enter_context(tempfile.TemporaryFile())
                with contextlib.suppress(Missing):
                    await self._storage.download(where, pack)
            if pack.seek(0, os.SEEK_END) != size:
                raise InferqError("unavailable", f"The pack {where} is gone or cut short. Repeat the call to resume.")
            unless_whole.pop_all()
        return pack

    async def delete(self, attempt: str, part: int) -> None:
        try:
            await asyncio.to_thread(self._file(attempt, part).unlink)
        except OSError:
            await self._storage.delete(self._staging.pack(attempt, part))

    async def delete_staging(self) -> None:
        """With all else that the run has staged."""
        await self._storage.delete_folder(self._staging.root)
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)


def _move(written: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(written, target)
    with target.open("rb") as file:
        os.fsync(file.fileno())
