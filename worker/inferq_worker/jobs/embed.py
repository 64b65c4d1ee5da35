"""The `embed` job: one image to one embedding."""

import functools
from typing import Any

from inferq.messages import EmbedRequest
from inferq_worker.context import Context
from inferq_worker.fetching.fetcher import ImageBytes, ImageLocation
from inferq_worker.inputs.images import ImageInput
from inferq_worker.inputs.readings import Embedding
from inferq_worker.jobs import storing
from inferq_worker.work.item import Item


async def run(context: Context, item: Item) -> list[dict[str, Any]]:
    request: EmbedRequest = item.delivery.request(item.id)
    ref = item.delivery.ref
    output = request.output and (await context.spec(ref)).other_output(request.output)
    async with context.fetcher.open(image_of(context, item, request), item) as image:
        compute = functools.partial(
            context.pipeline.compute, item, context.images, ImageInput(image, Embedding(output))
        )
        if request.store is False:
            return [await storing.unstored(context, item, await compute())]
        uri = item.delivery.layout.by_hash(ref, await image.sha256(), output)
        npy = await storing.by_hash(context, item, uri, compute, reuse=request.reuse)
    return [await storing.stored(context, item, request, uri, npy, output)]


def image_of(context: Context, item: Item, request: EmbedRequest) -> ImageLocation | ImageBytes:
    name = request.name or "The image"
    if (data := request.data) is not None:
        return ImageBytes(name, lambda: data, small=True)
    if request.staged:
        owner, span = (request.packed[0], request.packed[1:]) if request.packed else (item.id, None)
        uri = context.layout.staging(storing.one_segment(owner)) + storing.one_segment(request.staged)
        return ImageLocation(uri, name, span=span)
    return ImageLocation(request.url or "")
