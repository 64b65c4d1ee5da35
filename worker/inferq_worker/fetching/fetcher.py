"""Gets an image's bytes from a URL, a bucket or a file, in bounded memory and without one host holding up others."""

import asyncio
import contextlib
import errno
import hashlib
import io
import os
import stat
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from aiohttp.abc import AbstractResolver

from inferq.concurrency.slots import Slots
from inferq.display import printable
from inferq.errors import InferqError, Unavailable
from inferq.policy import Policy, path_of
from inferq.settings import Settings
from inferq.storage.layout import split_uri
from inferq.storage.s3 import Storage
from inferq.storage.source_stores import SourceStores
from inferq_worker.fetching.connections import Connections
from inferq_worker.fetching.downloads import (
    OWN_ERRORS,
    Downloader,
    Version,
    as_given,
    denied,
    shown,
    too_large,
    validator,
)
from inferq_worker.fetching.hosts import Host
from inferq_worker.fetching.packs import Pack
from inferq_worker.fetching.spool import Spool
from inferq_worker.work.backlog import Lane
from inferq_worker.work.errors import OriginFault
from inferq_worker.work.item import Item

_SLOW_SECONDS = 0.5
_REMEMBERED_SECONDS = 60
_PASSING_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.ENOTCONN)  # of a network's disk


_UNKNOWN = Version()


@dataclass(frozen=True)
class ImageBytes:
    """An image at hand. `read` may block, so it is called in a thread, unless the image is `small` and in memory."""

    name: str
    read: Callable[[], bytes]
    small: bool = False
    version: Version = _UNKNOWN
    """If that says it is unchanged, there is nothing to read."""

    async def sha256(self) -> str:
        def digest() -> str:
            return hashlib.sha256(self.read()).hexdigest()

        return digest() if self.small else await asyncio.to_thread(digest)


class ImageLocation(NamedTuple):
    """An image at an http(s), s3 or file URI. One that a client `staged` has that name, and needs no permission.

    It is not downloaded if it still has the validator `unless`. A `span` is its offset and length in a larger file.
    """

    uri: str
    staged: str | None = None
    unless: str = ""
    span: tuple[int, int] | None = None
    name: str | None = None


class _Turn:
    """One item's hold on the memory for downloads. It lets go, and parks the item, if the origin is slow."""

    def __init__(self, item: Item | None, slots: Slots) -> None:
        self.spool = Spool()
        self.host: Host | None = None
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
    def __init__(
        self, settings: Settings, stores: SourceStores, most: int = 192, resolver: AbstractResolver | None = None
    ):
        """Each lane holds at most `most` images in memory, from their download until their model has run."""
        self._settings = settings
        self._stores = stores
        self._policy = Policy(settings.fetch_allow)
        self._hosts: dict[str, Host] = {}
        self._packs: WeakValueDictionary[str, Pack] = WeakValueDictionary()
        self._slots = {lane: Slots(lambda: most) for lane in Lane}
        self.connections = Connections(settings, self._policy, resolver)
        self._downloader = Downloader(settings, self.connections)

    @contextlib.asynccontextmanager
    async def open(self, image: ImageLocation | ImageBytes, item: Item | None = None) -> AsyncIterator[ImageBytes]:
        """The image's bytes, while the block lasts."""
        if isinstance(image, ImageBytes):
            yield image
            return
        location, staged, unless, span, _ = image
        scheme = location[:7].lower()
        if scheme == "file://":
            yield self._file(image)
            return
        # Taken before the wait, so that a pack stays in memory while any job is still to read from it.
        pack = self._packs.setdefault(location, Pack(self._stores.own, location)) if staged and span else None
        slots = item.limited_by(self._slots[item.delivery.lane]) if item else self._slots[Lane.JOBS]
        await slots.acquire()
        turn, started = _Turn(item, slots), time.perf_counter()
        try:
            name = staged or (printable(location, 300) if scheme.startswith("s3://") else shown(location))
            if not scheme.startswith("s3://"):
                url = as_given(location)
                download = partial(self._downloader.download, url, name, turn.spool, unless=unless)
                version = await self._from_host(f"{url.raw_host}:{url.port}", name, turn, download)
            elif pack and span:
                if span[1] > (limit := self._settings.max_image_bytes):
                    raise too_large(name, limit)
                turn.spool.write(await pack.read(*span))
                version, pack = _UNKNOWN, None
            elif staged:
                version = await self._s3(self._stores.own, location, name, turn.spool)
            elif self._policy.allows_s3(location):
                download = partial(self._from_bucket, location, name, turn.spool, unless)
                version = await self._from_host(
                    f"the bucket {printable(split_uri(location)[0], 80)}", name, turn, download
                )
            else:
                raise denied(name, "workers may not read that bucket or prefix")
            if item:
                item.spent("fetch", time.perf_counter() - started)
                item.unpark()
            yield ImageBytes(name, turn.spool.read, turn.spool.in_memory, version)
        finally:
            turn.spool.clear()
            if not turn.slow:
                slots.release()

    async def read(self, location: str) -> bytes:
        async with self.open(ImageLocation(location)) as image:
            return await asyncio.to_thread(image.read)

    async def _from_host(
        self,
        origin: str,
        name: str,
        turn: _Turn,
        download: Callable[[Callable[[OriginFault], None]], Awaitable[Version]],
    ) -> Version:
        """`download` is given the function to tell of each fault that may pass."""
        loop = asyncio.get_running_loop()
        host = self._hosts.get(origin) or self._hosts.setdefault(origin, Host(origin, self._settings.host_connections))
        host.users += 1
        if host.idle_timer:
            host.idle_timer.cancel()
        timer = loop.call_later(_SLOW_SECONDS, turn.park)
        try:
            await host.acquire(name, turn.park)
            turn.host = host
            host.slow += turn.slow
            try:
                await host.wait_if_throttled()
                version = await download(host.on_fault)
                host.on_success()
                return version
            except InferqError as error:
                if not isinstance(error, OriginFault):
                    host.on_answer()
                raise
            finally:
                host.slow -= turn.slow
                host.slots.release()
        finally:
            timer.cancel()
            host.users -= 1
            if not host.users and host.is_doubtful:
                host.idle_timer = loop.call_later(_REMEMBERED_SECONDS, self._hosts.pop, origin)
            elif not host.users:
                del self._hosts[origin]

    async def _from_bucket(
        self, uri: str, name: str, spool: Spool, unless: str, on_fault: Callable[[OriginFault], None]
    ) -> Version:
        """Reads a caller's own object. Its bucket is an origin like any other, unless all of S3 is at fault."""
        try:
            return await self._s3(self._stores.of(uri), uri, name, spool, unless)
        except InferqError as error:
            if error.code != "forbidden" and not isinstance(error, Unavailable):
                raise
            await self._stores.own.check_access()
            if error.code == "forbidden":
                raise InferqError("fetch_failed", error.message) from None
            fault = OriginFault("fetch_failed", error.message)
            fault.jobs_wait = True
            on_fault(fault)
            raise fault from None

    async def _s3(self, storage: Storage, uri: str, name: str, spool: Spool, unless: str = "") -> Version:
        limit = self._settings.max_image_bytes
        stored = await storage.head(uri) if "/" in uri[5:].rstrip("/") else None
        if stored is None:
            raise InferqError("fetch_failed", f"{name} does not exist {self._stores.where(uri)}")
        version = Version(validator(uri, "ETag", stored.etag) if stored.etag else "")
        if unless and unless == version.validator:
            return version._replace(is_unchanged=True)
        if stored.size > limit:
            raise too_large(name, limit)
        if stored.size > spool.room:
            with spool.on_disk() as file:
                await storage.download(uri, file)
        else:
            spool.write(await storage.get(uri) or b"")
        return version

    def _file(self, image: ImageLocation) -> ImageBytes:
        path, limit = path_of(image.uri), self._settings.max_image_bytes
        name = printable(image.name or str(path), 300)

        def read() -> bytes:
            if (real := self._policy.allowed_file(path)) is None:
                raise denied(name, "workers may not read that path")
            return _read_file(real, name, limit, image.span)

        return ImageBytes(name, read)

    async def close(self) -> None:
        await self.connections.close()


def _read_file(path: str, name: str, limit: int, span: tuple[int, int] | None) -> bytes:
    try:
        found = os.stat(path)  # noqa: PTH116  Making a Path costs as much as the call.
        if not stat.S_ISREG(found.st_mode):
            raise InferqError("fetch_failed", f"{name} is not a regular file.")
        if (span[1] if span else found.st_size) > limit:
            raise too_large(name, limit)
        with io.FileIO(path) as file:
            return os.pread(file.fileno(), span[1], span[0]) if span else file.readall()
    except OSError as error:
        if error.errno in OWN_ERRORS:
            raise
        kind = OriginFault if error.errno in _PASSING_ERRORS else InferqError
        raise kind("fetch_failed", f"{name} cannot be read: {error.strerror}.") from None
