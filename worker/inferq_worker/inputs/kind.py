"""The seam between the pipeline and a sort of input. A new kind is one module that subclasses InputKind."""

import abc
import contextlib
from collections.abc import Sequence
from typing import Any

from inferq.specs import ModelSpec
from inferq.tensors import Tensors
from inferq_worker.serving.base import LoadedModel
from inferq_worker.work.item import Item


class StartAgain(Exception):
    """From `run` or `finish`: the input needs other room, or other preparing. It starts again as `value`."""

    def __init__(self, value: Any) -> None:
        self.value = value


class InputKind[T, R](abc.ABC):
    """`T` is one input once it is fetched, and `R` what comes of it. The pipeline calls the methods in this order."""

    cost = 0.0
    """About how many core-seconds an input takes, beyond one row of its model."""

    @abc.abstractmethod
    def check(self, spec: ModelSpec, value: T) -> Sequence[str]:
        """The outputs to compute. Raises if the model does not take this input."""

    def room(self, item: Item, model: LoadedModel, value: T) -> contextlib.AbstractAsyncContextManager[object]:
        """Held during `run`, to bound the memory of prepared inputs."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    async def run(self, item: Item, model: LoadedModel, value: T, outputs: Sequence[str]) -> Tensors:
        """Prepares the input and gives it to `model.run`, with a Collator if it is not batched by stacking."""

    @abc.abstractmethod
    def finish(self, model: LoadedModel, value: T, outputs: Tensors) -> R: ...
