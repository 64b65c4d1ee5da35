"""The `text` job, which embeds texts, and the `rerank` job, which scores them against a query."""

import hashlib
from typing import Any

import msgpack

from inferq.messages import TextRequest
from inferq.specs import TOWER
from inferq.tensors import Array
from inferq_worker.context import Context
from inferq_worker.inputs.texts import TextInput
from inferq_worker.jobs import storing
from inferq_worker.work.item import Item


async def run(context: Context, item: Item) -> list[dict[str, Any]]:
    delivery = item.delivery
    request: TextRequest = delivery.request(item.id)
    tokens = await context.texts.tokenise(item, TextInput(request.texts, request.prompt, request.query))

    async def compute() -> Array:
        array = await context.pipeline.compute(item, context.texts, tokens)
        return array.reshape(-1) if request.single else array

    if not request.store:
        return [await storing.unstored(context, item, await compute())]
    # Texts that differ only where the tokenizer does not look have one embedding.
    digest = hashlib.sha256(msgpack.packb([request.single, [(each.ids, each.own) for each in tokens]])).hexdigest()
    output = TOWER if delivery.tower else None
    uri = delivery.layout.by_hash(delivery.ref, digest, output)
    npy = await storing.by_hash(context, item, uri, compute, reuse=request.reuse)
    return [await storing.stored(context, item, request, uri, npy, output)]
