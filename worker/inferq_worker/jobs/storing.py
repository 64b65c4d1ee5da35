"""What becomes of an embedding: it is stored by its input's hash and under the caller's key, or only returned."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from pathlib import PurePosixPath
from typing import Any

from inferq import keyed, tensors
from inferq.errors import InferqError
from inferq.messages import INLINE_INPUT_BYTES, EmbedRequest, TextRequest
from inferq.records import INLINE_OUTPUT_BYTES
from inferq.submission.submit import stage
from inferq.tensors import Array
from inferq_worker.context import Context
from inferq_worker.work.item import Item

Compute = Callable[[], Awaitable[Array]]


async def by_hash(context: Context, item: Item, uri: str, compute: Compute, *, reuse: bool) -> bytes:
    """Of the jobs with the same input that are here at one time, the first computes and the others share."""
    if not reuse or item.delivery.history:
        return await _read_or_compute(context, item, uri, compute, reuse)
    while first := context.computing.get(uri):
        if (shared := await asyncio.shield(first)) is not None:
            item.reused = True
            return shared
    context.computing[uri] = asyncio.get_running_loop().create_future()
    npy = None
    try:
        npy = await _read_or_compute(context, item, uri, compute, reuse)
        return npy
    finally:
        context.computing.pop(uri).set_result(npy)


async def _read_or_compute(context: Context, item: Item, uri: str, compute: Compute, reuse: bool) -> bytes:
    if reuse and (stored := await context.storage.get(uri)):
        with contextlib.suppress(ValueError, EOFError):  # A damaged object is computed again.
            tensors.from_npy(stored)
            item.reused = True
            return stored
    npy = tensors.to_npy(await compute())
    started = time.perf_counter()
    await context.storage.put(uri, npy)
    item.spent("store", time.perf_counter() - started)
    return npy


async def stored(
    context: Context, item: Item, request: EmbedRequest | TextRequest, uri: str, npy: bytes, output: str | None
) -> dict[str, Any]:
    """The result of a job whose embedding lies at `uri`, once it lies under the job's key too."""
    result: dict[str, Any] = {"uri": uri}
    if request.key:
        started, delivery = time.perf_counter(), item.delivery
        result = {"uri": delivery.layout.by_key(delivery.ref, one_segment(request.key), output), "copy": uri}
        holder = keyed.Holder(delivery.lease, item.id, lambda: delivery.check(item.id), PurePosixPath(uri).stem)
        await keyed.write(context, result["uri"], npy, request.stamp, holder)
        item.spent("store", time.perf_counter() - started)
    if len(npy) <= INLINE_OUTPUT_BYTES and not context.redis_is_short:
        result["npy"] = npy
    return result


async def unstored(context: Context, item: Item, array: Array) -> dict[str, Any]:
    """An array that is too large for a record is staged, and goes when the record does."""
    if len(npy := tensors.to_npy(array)) <= INLINE_INPUT_BYTES:
        return {"npy": npy}
    return {"copy": await stage(context, item.id, "output.npy", npy)}


def one_segment(name: str) -> str:
    if "/" in name:
        raise InferqError("bad_input", "The message is malformed: it has a path where a name belongs.")
    return name
