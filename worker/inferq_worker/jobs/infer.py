"""The `infer` job: tensors or an image in, tensors out.

Small jobs of one shape go as a group, and a lone job is a group of one."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Hashable, Sequence
from typing import Any

from inferq import tensors
from inferq.errors import InferqError
from inferq.messages import EmbedRequest, InferRequest, Packed
from inferq.records import INLINE_OUTPUT_BYTES
from inferq.submission.submit import stage
from inferq.tensors import Tensors
from inferq_worker.batching.collator import STACKING
from inferq_worker.context import Context
from inferq_worker.inputs.images import ImageInput
from inferq_worker.inputs.readings import Outputs
from inferq_worker.inputs.tensors import TensorInput
from inferq_worker.jobs.embed import image_of
from inferq_worker.serving import python
from inferq_worker.work.delivery import Delivery
from inferq_worker.work.item import Item

_INLINE_BYTES_WHEN_SHORT = 256


def groups(context: Context, delivery: Delivery) -> list[list[str]]:
    """A group costs little more than one job. None is larger than a batch."""
    model = context.models.loaded.get(delivery.model)
    if model is None or not model.takes_groups or delivery.history or len(delivery.requests) == 1:
        return [[job] for job in delivery.requests]
    by_form: dict[tuple[int, Hashable], list[str]] = defaultdict(list)
    for job in delivery.requests:
        try:
            by_form[_form(delivery.request(job)) or (0, job)].append(job)
        except Exception:  # A malformed job says so itself.
            by_form[0, job].append(job)
    found = []
    for (rows, _), jobs in by_form.items():
        size = max(model.rows // max(rows, 1), 1)
        found += [jobs[first : first + size] for first in range(0, len(jobs), size)]
    return found


def _form(request: InferRequest) -> tuple[int, Hashable] | None:
    """A job's rows, and all else that it must share with the others of its group. None if it goes alone."""
    if not request.inputs or request.top_k:
        return None
    form: list[object] = [*request.outputs]
    for name, (datatype, shape, data) in request.inputs.items():
        form += name, datatype, len(data), *shape
    return shape[0], tuple(form)


async def run(context: Context, item: Item) -> list[dict[str, Any]]:
    """A result for each of the item's jobs."""
    requests: list[InferRequest] = [item.delivery.request(job) for job in item.ids]
    first, count = requests[0], len(requests)
    python.about.set(first.about or ("", ""))
    if first.image:
        async with context.fetcher.open(image_of(context, item, EmbedRequest(**first.image)), item) as image:
            picture = ImageInput(image, Outputs(first.outputs, first.top_k), cpu_only=True)
            outputs = await context.pipeline.compute(item, context.images, picture)
    else:
        async with _fetched(context, item, requests) as inputs:
            value = TensorInput(inputs, first.outputs, first.top_k, joined=count > 1)
            outputs = await context.pipeline.compute(item, context.tensors, value)
    limit = _INLINE_BYTES_WHEN_SHORT if context.redis_is_short else INLINE_OUTPUT_BYTES
    if sum(map(tensors.weight, outputs.values())) <= count * limit:
        return _inline(tensors.pack_all(outputs), count)
    rows = [len(next(iter(inputs.values()))) // count] * count if count > 1 else None
    each = STACKING.split(outputs, rows) if rows else [outputs]
    return await asyncio.gather(*(_stored(context, *pair) for pair in zip(item.ids, each, strict=True)))


@contextlib.asynccontextmanager
async def _fetched(context: Context, item: Item, requests: Sequence[InferRequest]) -> AsyncIterator[Tensors]:
    if (name := requests[0].staged) is None:
        yield tensors.unpack_all(_joined([request.inputs or {} for request in requests]))
        return
    uri = context.layout.staging(item.id) + name
    stored = await context.storage.head(uri)
    if stored is None:
        raise InferqError("bad_input", f"The job's inputs have been removed from {uri}. Submit it again.")
    await (slots := item.limited_by(context.staged_inputs)).acquire(stored.size)
    try:
        yield await asyncio.to_thread(tensors.from_staged, await context.storage.get(uri) or b"")
    finally:
        slots.release(stored.size)


def _joined(each: Sequence[dict[str, Packed]]) -> dict[str, Packed]:
    """The jobs' inputs with their rows end to end. Joining the bytes costs far less than an array for each job."""
    if len(each) == 1:
        return each[0]
    joined: dict[str, Packed] = {}
    for name, (datatype, (rows, *rest), data) in each[0].items():
        pieces: list[Any] = [inputs[name][2] for inputs in each]
        whole = b"".join(pieces) if isinstance(data, bytes) else [text for piece in pieces for text in piece]
        joined[name] = datatype, (rows * len(each), *rest), whole
    return joined


def _inline(outputs: dict[str, Packed], count: int) -> list[dict[str, Any]]:
    """Results that hold the outputs themselves, divided evenly among the jobs."""
    results: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, (datatype, shape, data) in outputs.items():
        size, own = len(data) // count, (shape[0] // count, *shape[1:]) if count > 1 else shape
        for index, result in enumerate(results):
            result[name] = {"datatype": datatype, "shape": own, "data": data[size * index : size * (index + 1)]}
    return [{"outputs": result} for result in results]


async def _stored(context: Context, job: str, outputs: Tensors) -> dict[str, Any]:
    return {"uri": await stage(context, job, "output", await asyncio.to_thread(tensors.to_staged, outputs))}
