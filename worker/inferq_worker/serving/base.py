"""A loaded model behind its batcher."""

import abc
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from inferq.concurrency.slots import Slots
from inferq.errors import InferqError
from inferq.specs import ModelSpec, TensorSpec
from inferq.tensors import Tensors
from inferq_models.runtime.runner import Device, OnnxRunner
from inferq_worker.batching.batcher import Batcher, BatchPolicy, Watchdog
from inferq_worker.work.delivery import Item

_READY_BYTES = 64 << 20
_SECONDS_PER_BYTE = 1.5e-9  # so that the backlog, which counts seconds, bounds large tensors too
_QUICK, _SLOW = 0.005, 1.0


class _Call(NamedTuple):
    inputs: Tensors
    outputs: Sequence[str]
    rows: int


def batch_policy(spec: ModelSpec, device: Device, cores: int) -> tuple[BatchPolicy, Device]:
    """How many runs go on at once, in what batches, and with how many threads each."""
    rows = max(spec.max_batch, 1)
    if device.provider != "cpu":
        # One run copies its inputs while the other computes.
        return BatchPolicy(2, rows, 0.1, spec.queue_delay, padded=True), replace(device, threads=1)
    # On CPU a batch only saves per-call overhead, and runs side by side fill the cores better than one run's threads.
    # A slow model runs alone all the same, since its working memory is large and its caller waits long.
    runs, threads = (1, device.threads) if spec.trial_seconds > _SLOW else (cores, 1)
    may_run_inline = not spec.queue_delay and all(
        _is_plain(each, bool(spec.max_batch)) for each in spec.inputs + spec.outputs
    )
    return BatchPolicy(runs, rows, 0.005, spec.queue_delay, may_run_inline=may_run_inline), replace(
        device, threads=threads
    )


def _is_plain(tensor: TensorSpec, batched: bool) -> bool:
    """Whether it has floats in a fixed shape. Integers and lengths can tell a graph how much work to do."""
    return tensor.datatype.startswith("FP") and tensor.shape is not None and -1 not in tensor.shape[batched:]


class LoadedModel(abc.ABC):
    """`folder` holds the version's own files."""

    batcher: Batcher[Any, Tensors] | None = None
    takes_pixels = False
    takes_groups = False
    """Whether alike jobs may be joined before they reach the batcher."""
    run_inline: Callable[[Tensors, Sequence[str]], Tensors] | None = None
    """Runs the model on the calling thread, where that costs less than handing the input to the batcher."""

    def __init__(self, spec: ModelSpec, folder: Path, cores: int) -> None:
        self.spec = spec
        self.labels = {each.name: _lines(folder / each.labels) for each in spec.outputs if each.labels}
        self.users = 0
        self.loaded_at = time.time()
        self._cores = cores
        self._row_bytes = 1.0
        self.ready = {bulk: Slots(self._ready_limit) for bulk in (False, True)}
        """Bounds the images that are being decoded, or are decoded and wait for the model."""

    @abc.abstractmethod
    async def run(self, item: Item, inputs: Tensors, outputs: Sequence[str]) -> Tensors: ...

    @abc.abstractmethod
    def close(self) -> None: ...

    @property
    def threads(self) -> int:
        return self.batcher.shape.threads if self.batcher else 1

    @property
    def rows(self) -> int:
        return self.batcher.rows if self.batcher else 1

    @property
    def cost(self) -> float:
        """About how many core-seconds a row takes."""
        seconds = (self.batcher and self.batcher.row_seconds) or self.spec.trial_seconds
        return max(seconds * self._cores / self.threads, self._row_bytes * _SECONDS_PER_BYTE, 2e-4)

    def _ready_limit(self) -> float:
        wanted = 80 * self._cores if self.run_inline else 4 * self.threads * self.rows
        return max(self.threads + self._cores, min(wanted, _READY_BYTES / self._row_bytes))

    def _rows_of(self, inputs: Tensors) -> int:
        return len(next(iter(inputs.values()))) if self.spec.max_batch and inputs else 1


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8-sig", errors="replace").removesuffix("\n").split("\n")


class LoadedGraph(LoadedModel):
    batcher: Batcher[_Call, Tensors]

    def __init__(
        self, spec: ModelSpec, folder: Path, runner: OnnxRunner, shape: BatchPolicy, cores: int, watchdog: Watchdog
    ):
        super().__init__(spec, folder, cores)
        self.batcher = Batcher("model", self._run_batch, shape, watchdog)
        self._runner = runner
        self.takes_pixels, self.takes_groups = runner.takes_pixels, True
        if runner.device.provider == "cpu" and spec.trial_seconds < _QUICK:
            self.run_inline = runner.run

    async def run(self, item: Item, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        item.provider = self._runner.provider
        if not self.spec.max_batch or not inputs:
            return await self.batcher.submit(item, _Call(inputs, outputs, 1))
        rows = self._rows_of(inputs)
        key = (*outputs, *((name, array.shape[1:]) for name, array in inputs.items()))
        return await self.batcher.submit(item, _Call(inputs, outputs, rows), key, max(rows, 1))

    def _run_batch(self, calls: list[_Call]) -> list[Tensors]:
        inputs, outputs, rows = calls[0]
        if len(calls) > 1:
            inputs = {name: np.concatenate([call.inputs[name] for call in calls]) for name in inputs}
            rows = sum(call.rows for call in calls)
        results = self._runner.run(inputs, outputs)
        self._row_bytes = 1 + sum(each.nbytes for each in (*inputs.values(), *results.values())) / max(rows, 1)
        if len(calls) == 1:
            return [results]
        if any(array.shape[:1] != (rows,) for array in results.values()):
            raise InferqError("model_failed", f"{self.spec.ref} did not answer with one row for each row of its batch.")
        edges = itertools.pairwise(itertools.accumulate((call.rows for call in calls), initial=0))
        return [{name: array[start:end] for name, array in results.items()} for start, end in edges]

    def close(self) -> None:
        self.batcher.close()
        self.run_inline = None
        del self._runner


def memory_needed(spec: ModelSpec) -> int:
    """An estimate: the weights, ONNX Runtime's repacked copy of some, and room to work in."""
    return math.ceil(1.5 * sum(file.size for file in spec.files.values())) + (4 << 20)
