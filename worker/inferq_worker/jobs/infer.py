"""The `infer` job: tensors in, tensors out."""

import asyncio
import math
from typing import Any

import numpy as np

from inferq import tensors
from inferq.errors import InferqError
from inferq.messages import InferRequest
from inferq.records import INLINE_OUTPUT_BYTES
from inferq.submit import STAGING_SECONDS
from inferq.tensors import Array, Packed, Tensors
from inferq_worker.context import Context
from inferq_worker.serving.base import LoadedModel
from inferq_worker.work.delivery import Item


async def run(context: Context, item: Item, request: InferRequest) -> dict[str, Any]:
    model = await context.models.acquire(item.delivery.model)
    try:
        names = request.outputs or [spec.name for spec in model.spec.outputs]
        if request.staged:
            outputs = await _run_staged(context, item, model, request.staged, names)
        else:
            outputs = await context.pipeline.infer(item, model, tensors.unpack_all(request.inputs or {}), names)
        if request.top_k:
            outputs = _ranked(model, outputs, request.top_k)
    finally:
        context.models.release(model)
    weight = sum(map(tensors.weight, outputs.values()))
    if weight <= (256 if context.redis_is_short else INLINE_OUTPUT_BYTES):
        return inline(tensors.pack_all(outputs))
    uri = context.layout.staging(item.id) + "output"
    await context.jobs.note_staging([item.id], STAGING_SECONDS)
    await context.storage.put(uri, await asyncio.to_thread(tensors.to_staged, outputs))
    return {"uri": uri}


def inline(outputs: dict[str, Packed]) -> dict[str, Any]:
    """A result that holds the outputs themselves."""
    fields = ("datatype", "shape", "data")
    return {"outputs": {name: dict(zip(fields, each, strict=True)) for name, each in outputs.items()}}


async def _run_staged(context: Context, item: Item, model: LoadedModel, name: str, outputs: Any) -> Tensors:
    uri = context.layout.staging(item.id) + name
    stored = await context.storage.head(uri)
    if stored is None:
        raise InferqError("bad_input", f"The job's inputs have been removed from {uri}. Submit it again.")
    # A job that must run alone takes no share: it could be waiting for one that others hold until it is done.
    share = 0 if context.pipeline.isolation.is_alone(item) else stored.size
    if share:
        await context.staged_inputs.acquire(share)
    try:
        data = await context.storage.get(uri)
        inputs = await asyncio.to_thread(tensors.from_staged, data or b"")
        del data
        return await context.pipeline.infer(item, model, inputs, outputs)
    finally:
        context.staged_inputs.release(share)


def _ranked(model: LoadedModel, outputs: Tensors, count: int) -> Tensors:
    """The `count` highest values along each output's last axis, after dropping axes of length one behind it."""
    ranked: Tensors = {}
    for name, array in outputs.items():
        scores = np.atleast_1d(array)
        while scores.ndim > 2 and scores.shape[-1] == 1:
            scores = scores[..., 0]
        order = tensors.ranking(scores, count)
        ranked[f"{name}_scores"] = np.take_along_axis(scores, order, axis=-1)
        ranked[f"{name}_indices"] = order.astype(np.int64)
        if name in model.labels:
            ranked[f"{name}_labels"] = _labelled(order, model.labels[name])
    return ranked


def _labelled(indices: Array, labels: list[str]) -> Array:
    flat = np.empty(math.prod(indices.shape), object)
    flat[:] = [labels[index] if index < len(labels) else "" for index in indices.flat]
    return flat.reshape(indices.shape)
