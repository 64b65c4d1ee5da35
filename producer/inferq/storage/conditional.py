"""Writes an object that others may write too."""

import asyncio
import random
from collections.abc import Awaitable, Callable

from inferq.display import printable
from inferq.errors import Unavailable
from inferq.storage.failures import Superseded
from inferq.storage.s3 import ABSENT, Storage

NO_ORIGINS = "deleted"
_TRIES = 8
_MOST_ORIGINS = 9  # S3 holds 2 kB of metadata.


async def put_unless_newer(
    storage: Storage, uri: str, data: bytes, stamp: int, check: Callable[[], Awaitable[None]] | None, origin: str = ""
) -> None:
    """Leaves an object with a later `stamp` as it is. `check` raises once the writer has lost its right.

    The caller checks before the call. After that the object is looked at before each check, and the write is
    conditional on what was seen. So however long the writer is frozen, it cannot replace what its successor wrote.
    The `origin` is kept ahead of those of the object that is replaced.
    """
    expect, origins = ABSENT, origin
    for tries in range(_TRIES):
        try:
            return await storage.put(uri, data, stamp=stamp, origins=origins, expect=expect)
        except Superseded:
            if tries:
                await asyncio.sleep(random.uniform(0, 0.01 * 2**tries))
        found = await storage.head(uri)
        if found and found.stamp > stamp > 0:
            return None
        expect = found.etag if found else ABSENT
        earlier = found.origins.split() if found and origin != NO_ORIGINS else []
        origins = " ".join(dict.fromkeys([origin, *earlier][:_MOST_ORIGINS])).strip()
        if check:
            await check()
    raise Unavailable(
        f"S3 refused {_TRIES} conditional writes to {printable(uri, 300)}. Check it with `inferq doctor`."
    )
