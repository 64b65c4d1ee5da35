"""The `embed` job: one image to one .npy, in S3 unless the caller wants it only returned."""

import asyncio
import contextlib
import time
from typing import Any

from inferq import keyed, tensors
from inferq.errors import InferqError
from inferq.messages import INLINE_INPUT_BYTES, EmbedRequest
from inferq.records import INLINE_OUTPUT_BYTES
from inferq.submit import STAGING_SECONDS
from inferq_worker.context import Context
from inferq_worker.fetching.fetcher import ImageBytes, ImageLocation
from inferq_worker.inputs.images import ImageInput
from inferq_worker.work.item import Item


async def run(context: Context, item: Item) -> list[dict[str, Any]]:
    request: EmbedRequest = item.delivery.request(item.id)
    ref, layout = item.delivery.model, context.layout
    output = request.output and (await context.spec(ref)).other_output(request.output)
    async with context.fetcher.open(_image(context, item, request), item) as image:
        if request.store is False:
            return [await _unstored(context, item, await _compute(context, item, image, output))]
        uri = layout.by_hash(ref, await image.sha256(), output)
        if request.reuse and not item.delivery.history:
            npy = await _once(context, item, image, uri, output)
        else:
            npy = await _embed(context, item, image, uri, output, request.reuse)
    result: dict[str, Any] = {"uri": uri}
    if request.key:
        started = time.perf_counter()
        result = {"uri": layout.by_key(ref, _one_segment(request.key), output), "copy": uri}
        holder = keyed.Holder(item.delivery.lease, item.id, lambda: item.delivery.check(item.id))
        await keyed.write(context, result["uri"], npy, request.stamp, holder)
        item.spent("store", time.perf_counter() - started)
    if len(npy) <= INLINE_OUTPUT_BYTES and not context.redis_is_short:
        result["npy"] = npy
    return [result]


def _image(context: Context, item: Item, request: EmbedRequest) -> ImageLocation | ImageBytes:
    if (data := request.data) is not None:
        return ImageBytes(request.name or "The image", lambda: data, small=True)
    if request.staged:
        return ImageLocation(
            context.layout.staging(item.id) + _one_segment(request.staged), request.name or "The image"
        )
    return ImageLocation(request.url or "")


def _one_segment(name: str) -> str:
    if "/" in name:
        raise InferqError("bad_input", "The message is malformed: it has a path where a name belongs.")
    return name


async def _once(context: Context, item: Item, image: ImageBytes, uri: str, output: str | None) -> bytes:
    """Of the jobs with the same bytes that are here at one time, the first computes and the others share."""
    while first := context.computing.get(uri):
        if (shared := await asyncio.shield(first)) is not None:
            item.reused = True
            return shared
    context.computing[uri] = asyncio.get_running_loop().create_future()
    npy = None
    try:
        npy = await _embed(context, item, image, uri, output, reuse=True)
        return npy
    finally:
        context.computing.pop(uri).set_result(npy)


async def _embed(context: Context, item: Item, image: ImageBytes, uri: str, output: str | None, reuse: bool) -> bytes:
    if reuse and (stored := await context.storage.get(uri)):
        with contextlib.suppress(ValueError, EOFError):  # A damaged object is computed again.
            tensors.from_npy(stored)
            item.reused = True
            return stored
    npy = await _compute(context, item, image, output)
    started = time.perf_counter()
    await context.storage.put(uri, npy)
    item.spent("store", time.perf_counter() - started)
    return npy


async def _compute(context: Context, item: Item, image: ImageBytes, output: str | None) -> bytes:
    return tensors.to_npy(await context.pipeline.compute(item, context.images, ImageInput(image, output)))


async def _unstored(context: Context, item: Item, npy: bytes) -> dict[str, Any]:
    """An embedding that is too large for a record is staged, and goes when the record does."""
    if len(npy) <= INLINE_INPUT_BYTES:
        return {"npy": npy}
    uri = context.layout.staging(item.id) + "output.npy"
    await context.jobs.note_staging([item.id], STAGING_SECONDS)
    await context.storage.put(uri, npy)
    return {"copy": uri}
