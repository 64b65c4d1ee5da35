"""Writes to a caller's key. Of all jobs, puts and deletes for one key, the one with the latest stamp wins.

An object carries its stamp, and Redis remembers that of a delete. A writer that froze after its last look at Redis can
be stopped only by S3, through the condition on its write: that the object is absent, or has the ETag that it saw. So
while such a writer may exist, the key is *contested*: a delete leaves an empty array, and no bytes come twice.

An object also carries its *origins*, as HASH/JOB for its last few values, by which a purge finds their copies.
"""

import asyncio
import hashlib
import io
import os
import random
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import numpy as np

from inferq import tensors
from inferq.deployment import Deployment
from inferq.jobstore.key_writes import KeyWrite
from inferq.storage.conditional import NO_ORIGINS, put_unless_newer
from inferq.tensors import Array


class Holder(NamedTuple):
    """A worker's hold on the job that writes. `check` raises once that is lost."""

    lease: str
    job: str
    check: Callable[[], Awaitable[None]]
    sha256: str


async def read(deployment: Deployment, uri: str) -> Array | None:
    data = await deployment.storage.get(uri)
    return array if data is not None and (array := tensors.from_npy(data)).size else None


async def write(deployment: Deployment, uri: str, npy: bytes | None, stamp: int, holder: Holder | None = None) -> None:
    """With no `npy`, deletes the key."""
    lease, job, check, sha256 = holder or (None, None, None, None)
    origin = f"{sha256}/{job}" if holder else NO_ORIGINS if npy is None else "put"
    key = hashlib.blake2b(uri.encode(), digest_size=16).hexdigest()
    entry = KeyWrite(key, os.urandom(8).hex(), stamp, npy is None, lease, job)
    while (turn := await deployment.key_writes.begin(entry)) == "busy":
        await asyncio.sleep(random.uniform(0.002, 0.02))
    if turn == "lost" and check:
        await check()
    if turn in ("lost", "deleted"):
        return
    if turn == "contested":
        data = _made_distinct(npy or tensors.to_npy(np.empty(0, np.float32)), stamp)
        await put_unless_newer(deployment.storage, uri, data, stamp, check, origin)
    elif npy is None:
        await deployment.storage.delete(uri)
    else:
        await put_unless_newer(deployment.storage, uri, npy, stamp, check, origin)
    # Not after an error: a request that got no answer may still reach the store.
    ending = deployment.leases.finish(entry)
    if holder is None:  # A worker ends the job next, in the same round trip.
        await ending


def _made_distinct(npy: bytes, stamp: int) -> bytes:
    """The same array, with the stamp spelled in spaces and tabs in the padding of its header."""
    file = io.BytesIO(npy)
    magic, length = file.read(8), int.from_bytes(file.read(2), "little")
    header = file.read(length).removesuffix(b"\n") + f"{stamp:064b}".encode().translate(bytes.maketrans(b"01", b" \t"))
    return magic + (length + 64).to_bytes(2, "little") + header + b"\n" + file.read()
