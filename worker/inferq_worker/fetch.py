"""Gets an image's bytes from a URL, a bucket or a file, in bounded memory and without one host holding up others."""

import asyncio
import contextlib
import hashlib
import io
import os
import stat
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import IO

from aiohttp.abc import AbstractResolver

from inferq.errors import InferqError
from inferq.policy import Policy, path_of
from inferq.settings import Settings
from inferq.storage.s3 import Storage
from inferq.text import printable, redact
from inferq_worker.delivery import Item
from inferq_worker.downloads import Downloader, Passing, as_given, denied, too_large
from inferq_worker.slots import Slots

_IN_MEMORY = 1 << 20
_SLOW_SECONDS = 0.5


@dataclass(frozen=True)
class Held:
    """An image at hand. `read` may block, so it is called in a thread, unless the image is `small` and in memory."""

    name: str
    read: Callable[[], bytes]
    small: bool = False

    async def sha256(self) -> str:
        def digest() -> str:
            return hashlib.sha256(self.read()).hexdigest()

        return digest() if self.small else await asyncio.to_thread(digest)


class _Spool:
    """Keeps a download in memory while it is small and quick, and on disk otherwise."""

    def __init__(self) -> None:
        self.size = 0
        self.room = _IN_MEMORY
        self._chunks: list[bytes] = []
        self._file: IO[bytes] | None = None

    def file(self) -> IO[bytes]:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self._file.writelines(self._chunks)
            self._chunks = []
        return self._file

    def write(self, chunk: bytes) -> None:
        self.size += len(chunk)
        if self.size > self.room:
            self.file().write(chunk)
        else:
            self._chunks.append(chunk)

    def read(self) -> bytes:
        if (file := self._file) is None:
            return b"".join(self._chunks)
        return os.pread(file.fileno(), self.size, 0)

    def held(self, name: str) -> Held:
        return Held(name, self.read, small=self._file is None)

    def clear(self) -> None:
        if self._file:
            self._file.close()
        self.size, self._chunks, self._file = 0, [], None


class _Host:
    """The connections to one origin. A 429 halves their number, and each success wins one back."""

    def __init__(self, most: int) -> None:
        self.limit = self._most = most
        self.slots = Slots(lambda: self.limit)
        self.users = self.slow = 0
        self.resume_at = 0.0

    def on_fault(self, fault: Passing) -> None:
        if fault.throttled:
            self.limit = max(min(2, self._most), self.limit // 2)
            self.resume_at = max(self.resume_at, time.monotonic() + min(fault.wait or 0, 10))

    def on_success(self) -> None:
        self.limit = min(self._most, self.limit + 1)


class _Turn:
    """One item's hold on the memory for downloads. It lets go, and parks the item, if the origin is slow."""

    def __init__(self, item: Item | None, slots: Slots) -> None:
        self.spool = _Spool()
        self.host: _Host | None = None
        self.slow = False
        self._item = item
        self._slots = slots

    def park(self) -> None:
        if not self.slow:
            self.slow, self.spool.room = True, 0
            self._slots.release()
            if self.host:
                self.host.slow += 1
            if self._item:
                self._item.park()


class Fetcher:
    def __init__(self, settings: Settings, storage: Storage, cores: int = 1, resolver: AbstractResolver | None = None):
        self._settings = settings
        self._storage = storage
        self._policy = Policy(settings.fetch_allow)
        self._hosts: dict[tuple[str | None, int | None], _Host] = {}
        self._slots = {bulk: Slots(lambda: max(192, 96 * cores)) for bulk in (False, True)}
        self.downloader = Downloader(settings, self._policy, resolver)

    @contextlib.asynccontextmanager
    async def open(self, location: str, item: Item | None = None, staged: str | None = None) -> AsyncIterator[Held]:
        """The image at `location`, while the block lasts. A client's own upload is `staged` under that name."""
        scheme = location[:7].lower()
        if scheme == "file://":
            yield self._file(location)
            return
        slots = self._slots[bool(item and item.delivery.bulk)]
        await slots.acquire()
        turn, started = _Turn(item, slots), time.perf_counter()
        try:
            name = staged or (printable(location, 300) if scheme.startswith("s3://") else redact(location))
            if not scheme.startswith("s3://"):
                await self._http(location, name, turn)
            elif staged or self._policy.allows_s3(location):
                await self._s3(location, name, turn.spool)
            else:
                raise denied(name, "workers may not read that bucket or prefix")
            if item:
                item.spent("fetch", time.perf_counter() - started)
                item.unpark()
            yield turn.spool.held(name)
        finally:
            turn.spool.clear()
            if not turn.slow:
                slots.release()

    async def read(self, location: str) -> bytes:
        async with self.open(location) as held:
            return await asyncio.to_thread(held.read)

    async def _http(self, location: str, name: str, turn: _Turn) -> None:
        url = as_given(location)
        origin = url.raw_host, url.port
        host = self._hosts.get(origin) or self._hosts.setdefault(origin, _Host(self._settings.host_connections))
        host.users += 1
        timer = asyncio.get_running_loop().call_later(_SLOW_SECONDS, turn.park)
        try:
            if host.slots.is_full and 2 * host.slow >= host.limit:
                turn.park()
            async with host.slots:
                turn.host = host
                host.slow += turn.slow
                try:
                    if (pause := host.resume_at - time.monotonic()) > 0:
                        await asyncio.sleep(pause)
                    await self.downloader.download(url, name, turn.spool, host.on_fault)
                    host.on_success()
                finally:
                    host.slow -= turn.slow
        finally:
            timer.cancel()
            host.users -= 1
            if not host.users:
                del self._hosts[origin]

    async def _s3(self, uri: str, name: str, spool: _Spool) -> None:
        limit = self._settings.max_image_bytes
        try:
            stored = await self._storage.head(uri) if "/" in uri[5:].rstrip("/") else None
            if stored is None:
                raise InferqError("fetch_failed", f"{name} does not exist in S3.")
            if stored.size > limit:
                raise too_large(name, limit)
            if stored.size > spool.room:
                await self._storage.download(uri, spool.file())
                spool.size = spool.file().tell()
            else:
                spool.write(await self._storage.get(uri) or b"")
        except InferqError as error:
            raise InferqError("fetch_failed", error.message) if error.code == "forbidden" else error from None

    def _file(self, uri: str) -> Held:
        path, limit = path_of(uri), self._settings.max_image_bytes
        name = printable(str(path), 300)

        def read() -> bytes:
            if (real := self._policy.allowed_file(path)) is None:
                raise denied(name, "workers may not read that path")
            return _read_file(real, name, limit)

        return Held(name, read)

    async def close(self) -> None:
        await self.downloader.close()


def _read_file(path: str, name: str, limit: int) -> bytes:
    try:
        found = os.stat(path)  # noqa: PTH116  Making a Path costs as much as the call.
        if not stat.S_ISREG(found.st_mode):
            raise InferqError("fetch_failed", f"{name} is not a regular file.")
        if found.st_size > limit:
            raise too_large(name, limit)
        with io.FileIO(path) as file:
            return file.readall()
    except OSError as error:
        raise InferqError("fetch_failed", f"{name} cannot be read: {error.strerror}.") from None
