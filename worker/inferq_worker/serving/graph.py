"""A loaded ONNX graph behind its batcher."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from inferq.specs import ModelSpec, TensorSpec
from inferq.tensors import Tensors, weight
from inferq_models.runtime.auto_precision import Runners
from inferq_models.runtime.backend import Device
from inferq_worker.batching.batcher import Batcher, BatchPolicy
from inferq_worker.batching.collator import STACKING, Collator
from inferq_worker.batching.watchdog import Watchdog
from inferq_worker.serving.base import LoadedModel
from inferq_worker.work.item import Item

_SLOW_SECONDS = 1.0


class _Call(NamedTuple):
    item: Item
    inputs: Tensors
    outputs: Sequence[str]
    rows: int
    collator: Collator


def batch_policy(spec: ModelSpec, device: Device, cores: int) -> tuple[BatchPolicy, Device]:
    """How many runs go on at once, in what batches, and with how many threads each."""
    rows = max(spec.max_batch, 1)
    if device.is_accelerator:
        # One run copies its inputs while the other computes.
        return BatchPolicy(2, rows, 0.2, spec.queue_delay, padded=True), replace(device, runs=2, threads=1)
    # On CPU a batch only saves per-call overhead, and runs side by side fill the cores better than one run's threads.
    # A slow model runs alone all the same, since its working memory is large and its caller waits long.
    runs, threads = (1, device.threads) if spec.trial_seconds > _SLOW_SECONDS else (cores, 1)
    plain = all(_is_plain(each, bool(spec.max_batch)) for each in spec.inputs + spec.outputs)
    policy = BatchPolicy(runs, rows, 0.005, spec.queue_delay, may_run_inline=plain and not spec.queue_delay)
    return policy, replace(device, runs=runs, threads=threads)


def _is_plain(tensor: TensorSpec, batched: bool) -> bool:
    """Whether it has floats in a fixed shape. Integers and lengths can tell a graph how much work to do."""
    return tensor.datatype.startswith("FP") and tensor.shape is not None and -1 not in tensor.shape[batched:]


class LoadedGraph(LoadedModel):
    batcher: Batcher[_Call, Tensors]

    def __init__(
        self, spec: ModelSpec, folder: Path, runners: Runners, policy: BatchPolicy, cores: int, watchdog: Watchdog
    ) -> None:
        super().__init__(spec, folder, cores)
        self.batcher = Batcher("model", self._run_batch, policy, watchdog)
        self._runners, self.note, self.takes_groups = runners, runners.note, bool(spec.max_batch)
        self.takes_pixels, self.decoder = runners.usual.takes_pixels, runners.usual.decoder
        self.on_accelerator = runners.usual.device.is_accelerator

    async def run(self, item: Item, inputs: Tensors, outputs: Sequence[str], collator: Collator = STACKING) -> Tensors:
        item.provider = item.provider or self._runners.usual.provider
        call = _Call(item, inputs, outputs, self._rows_of(inputs), collator)
        key = (collator, collator.key(inputs), *outputs) if self.spec.max_batch and inputs else None
        return await self.batcher.submit(item, call, key, max(call.rows, 1), collator.most_rows(inputs))

    def _run_batch(self, calls: list[_Call]) -> list[Tensors]:
        collator, rows = calls[0].collator, [call.rows for call in calls]
        inputs = collator.join([call.inputs for call in calls])
        results, runner = self._runners.run(inputs, calls[0].outputs)
        for call in calls:
            if call.item.precision in (None, "fp32"):  # Of a pipeline's steps, one that is not exact counts.
                call.item.provider, call.item.precision = runner.provider, runner.precision
        self._row_bytes = 1 + sum(map(weight, (*inputs.values(), *results.values()))) / max(sum(rows), 1)
        if len(calls) == 1:
            return [results]
        self.check_rows(results, sum(rows))
        return collator.split(results, rows)

    def close(self) -> None:
        self.batcher.close()
        del self._runners
