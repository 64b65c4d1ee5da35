"""Tensors as inputs. The client has checked them against the model, so there is nothing to prepare."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inferq import tensors
from inferq.specs import ModelSpec
from inferq.tensors import Array, Tensors
from inferq_worker.inputs.kind import InputKind
from inferq_worker.serving.base import LoadedModel
from inferq_worker.work.item import Item


class TensorInput(NamedTuple):
    """The tensors of one job or, if `joined`, those of several with their rows end to end."""

    inputs: Tensors
    outputs: Sequence[str]
    top_k: int
    joined: bool


class PlainTensors(InputKind[TensorInput, Tensors]):
    def check(self, spec: ModelSpec, value: TensorInput) -> Sequence[str]:
        return value.outputs or [each.name for each in spec.outputs]

    async def run(self, item: Item, model: LoadedModel, value: TensorInput, outputs: Sequence[str]) -> Tensors:
        return await model.run(item, value.inputs, outputs)

    def finish(self, model: LoadedModel, value: TensorInput, outputs: Tensors) -> Tensors:
        if value.joined:
            model.check_rows(outputs, len(next(iter(value.inputs.values()))))
        return ranked(model, outputs, value.top_k) if value.top_k else outputs


def ranked(model: LoadedModel, outputs: Tensors, count: int) -> Tensors:
    """The `count` highest values along each output's last axis, after dropping axes of length one behind it."""
    found: Tensors = {}
    for name, array in outputs.items():
        scores = np.atleast_1d(array)
        while scores.ndim > 2 and scores.shape[-1] == 1:
            scores = scores[..., 0]
        order = tensors.ranking(scores, count)
        found[f"{name}_scores"] = np.take_along_axis(scores, order, axis=-1)
        found[f"{name}_indices"] = order.astype(np.int64)
        if name in model.labels:
            found[f"{name}_labels"] = _labelled(order, model.labels[name])
    return found


def _labelled(indices: Array, labels: list[str]) -> Array:
    flat = np.empty(math.prod(indices.shape), object)
    flat[:] = [labels[index] if index < len(labels) else "" for index in indices.flat]
    return flat.reshape(indices.shape)
