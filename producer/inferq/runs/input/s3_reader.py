"""S3 as ordinary files and iterators, for readers that run in a thread beside the event loop."""

import asyncio
import contextlib
import io
from collections.abc import Coroutine, Iterator
from typing import IO, Any

from inferq.storage.failures import Missing
from inferq.storage.s3 import Stored
from inferq.storage.source_stores import SourceStores


class S3Reader:
    """Made on the event loop, and used from any other thread."""

    def __init__(self, stores: SourceStores) -> None:
        self._stores = stores
        self._loop = asyncio.get_running_loop()

    def head(self, uri: str) -> Stored | None:
        return self._wait(self._stores.of(uri).head(uri))

    def read(self, uri: str, start: int, length: int) -> bytes:
        return self._wait(self._stores.of(uri).get_range(uri, start, length))

    def open(self, stored: Stored) -> IO[bytes]:
        return io.BufferedReader(_Object(self, stored), 4 << 20)

    def objects(self, prefix: str) -> Iterator[Stored]:
        listing = self._stores.of(prefix).objects(prefix)

        async def some() -> list[Stored]:
            found: list[Stored] = []
            while len(found) < 1000 and (each := await anext(listing, None)):
                found.append(each)
            return found

        with contextlib.suppress(Missing):  # There is no such bucket.
            while found := self._wait(some()):
                yield from found

    def where(self, uri: str) -> str:
        return self._stores.where(uri)

    def _wait[T](self, call: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()


class _Object(io.RawIOBase):
    def __init__(self, s3: S3Reader, stored: Stored) -> None:
        self._s3 = s3
        self._stored = stored
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._stored.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._stored.size - self._position)
        data = self._s3.read(self._stored.uri, self._position, length) if length > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
