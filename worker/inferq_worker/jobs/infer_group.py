"""Runs the small, alike tensor jobs of a message as one item, at a fraction of the cost of running each.

A job that is unusual, or whose group fails, is left to go through `infer` by itself.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from inferq import messages, tensors
from inferq.messages import InferRequest
from inferq.records import INLINE_OUTPUT_BYTES
from inferq.tensors import Packed
from inferq_worker.context import Context
from inferq_worker.jobs import infer
from inferq_worker.work.delivery import Delivery, Item

_FEWEST = 3


class Group(NamedTuple):
    """Jobs that differ only in their numbers. The `inputs` have their rows end to end."""

    jobs: list[str]
    rows: int
    inputs: dict[str, Packed]
    outputs: tuple[str, ...]


class Answers(NamedTuple):
    """The `result` of every job, but for its empty tensors. `data` fills them for each job in turn."""

    item: Item
    result: dict[str, Any]
    data: Iterable[Sequence[bytes]]


def groups(context: Context, delivery: Delivery) -> list[Group]:
    """None is larger than a batch."""
    model = context.models.loaded.get(delivery.model)
    if delivery.kind != "infer" or len(delivery.requests) < _FEWEST or delivery.redelivered or context.redis_is_short:
        return []
    if model is not None and model.takes_groups and model.rows >= _FEWEST:
        with contextlib.suppress(Exception):  # A malformed job says so itself.
            return _grouped(delivery.requests, model.rows)
    return []


def _grouped(requests: Mapping[str, bytes], most_rows: int) -> list[Group]:
    kinds: dict[Any, list[tuple[str, dict[str, Any]]]] = defaultdict(list)
    for job, encoded in requests.items():
        request = messages.decode("infer", encoded)
        if isinstance(request, InferRequest) and request.inputs and not request.top_k:
            forms = [(name, datatype, len(data), *shape) for name, (datatype, shape, data) in request.inputs.items()]
            kinds[tuple(request.outputs), *forms].append((job, request.inputs))
    found = []
    for (outputs, *forms), members in kinds.items():
        _, _, _, rows, *_ = forms[0]
        if not 0 < _FEWEST * rows <= most_rows or any(datatype == "BYTES" for _, datatype, *_ in forms):
            continue
        for first in range(0, len(members), most_rows // rows):
            jobs, inputs = zip(*members[first : first + most_rows // rows], strict=True)
            joined: dict[str, Packed] = {
                name: (datatype, (length * len(jobs), *rest), b"".join([each[name][2] for each in inputs]))
                for name, datatype, _, length, *rest in forms
            }
            found.append(Group(list(jobs), rows * len(jobs), joined, outputs))
    return found


async def run(context: Context, delivery: Delivery, group: Group) -> Answers | None:
    item, count = Item(delivery, "", counted=False), len(group.jobs)
    try:
        async with context.models.using(delivery.model) as model:
            names = group.outputs or [spec.name for spec in model.spec.outputs]
            outputs = await context.pipeline.infer(item, model, tensors.unpack_all(group.inputs), names)
    except Exception:  # Each job then meets the error for itself, where every kind is handled.
        return None
    plain = all(each.dtype != object and each.shape[:1] == (group.rows,) for each in outputs.values())
    if not plain or sum(each.nbytes for each in outputs.values()) > count * INLINE_OUTPUT_BYTES:
        model.takes_groups = False  # Its jobs would keep running twice.
        return None
    context.stats.count(item, "succeeded", count)
    item.timings = {stage: seconds / count for stage, seconds in item.timings.items()}
    forms: dict[str, Packed] = {}
    columns = []
    for name, array in outputs.items():
        data, size = array.tobytes(), array.nbytes // count
        forms[name] = tensors.datatype_of(array), (len(array) // count, *array.shape[1:]), b""
        columns.append([data[size * index : size * (index + 1)] for index in range(count)])
    return Answers(item, infer.inline(forms), zip(*columns, strict=True))
