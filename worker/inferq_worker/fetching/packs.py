"""A staged file that holds the images of several jobs, and is downloaded once for all of them."""

import asyncio

from inferq.storage.failures import missing
from inferq.storage.s3 import Storage


class Pack:
    def __init__(self, storage: Storage, uri: str) -> None:
        self._storage = storage
        self._uri = uri
        self._download: asyncio.Task[bytes | None] | None = None

    async def read(self, offset: int, length: int) -> bytes:
        """Those who wait for one download share its failure, and the next caller tries again."""
        if self._download is None or (self._download.done() and self._download.exception()):
            self._download = asyncio.create_task(self._storage.get(self._uri))
        if (data := await asyncio.shield(self._download)) is None:
            raise missing(self._uri)
        return data[offset : offset + length]
