"""What every loaded model offers, be it a graph, a Python model or an ensemble."""

import abc
import math
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from inferq.concurrency.slots import Slots
from inferq.errors import InferqError
from inferq.specs import ModelSpec
from inferq.tensors import Tensors
from inferq_models.text.tokens import Tokeniser
from inferq_worker.batching.batcher import Batcher
from inferq_worker.batching.collator import STACKING, Collator
from inferq_worker.work.backlog import Lane
from inferq_worker.work.item import Item

if TYPE_CHECKING:
    from inferq_models.runtime.gpu_decode.decoder import GpuDecoder

_READY_BYTES, _ACCELERATOR_READY_BYTES = 64 << 20, 256 << 20
_READY_SECONDS = 0.1  # of the model's work, so that a quick one is fed in long stretches
_SECONDS_PER_BYTE = 1.5e-9  # so that the backlog, which counts seconds, bounds large tensors too


class LoadedModel(abc.ABC):
    """`folder` holds the version's own files."""

    batcher: Batcher[Any, Tensors] | None = None
    takes_pixels = False
    decoder: GpuDecoder | None = None
    tokeniser: Tokeniser | None = None
    on_accelerator = False
    takes_groups = False
    """Whether jobs of one shape may be joined before they reach the batcher."""
    note: str | None = None
    """Why it runs slower than it might."""

    def __init__(self, spec: ModelSpec, folder: Path, cores: int) -> None:
        self.spec = spec
        self.labels = {each.name: _lines(folder / each.labels) for each in spec.outputs if each.labels}
        self.calls: Counter[str] = Counter()
        self.users = 0
        self.loaded_at = time.time()
        self._cores = cores
        self._row_bytes = 1.0
        self.ready = {lane: Slots(self._ready_limit) for lane in Lane}
        """Bounds the inputs that are being prepared, or are prepared and wait for the model."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.users -= 1

    @abc.abstractmethod
    async def run(
        self, item: Item, inputs: Tensors, outputs: Sequence[str], collator: Collator = STACKING
    ) -> Tensors: ...

    async def run_step(self, item: Item, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        """`run` for a pipeline, whose job counts under another model."""
        try:
            results = await self.run(item, inputs, outputs)
        except InferqError as error:
            self.calls[error.code] += 1
            raise
        self.calls["succeeded"] += 1
        return results

    @abc.abstractmethod
    def close(self) -> None: ...

    @property
    def threads(self) -> int:
        return self.batcher.policy.threads if self.batcher else 1

    @property
    def rows(self) -> int:
        return self.batcher.rows if self.batcher else 1

    @property
    def cost(self) -> float:
        """About how many core-seconds a row takes."""
        seconds = (self.batcher and self.batcher.row_seconds) or self.spec.trial_seconds
        return max(seconds * self._cores / self.threads, self._row_bytes * _SECONDS_PER_BYTE, 2e-4)

    def check_rows(self, outputs: Tensors, rows: int) -> None:
        """Raises unless the outputs of a batch can be divided among its items."""
        if any(array.shape[:1] != (rows,) for array in outputs.values()):
            raise InferqError("model_failed", f"{self.spec.ref} did not answer with one row for each row of its batch.")

    def _ready_limit(self) -> float:
        most_bytes = _ACCELERATOR_READY_BYTES if self.on_accelerator else _READY_BYTES
        wanted = max(4 * self.threads * self.rows, min(_READY_SECONDS / self.cost, 80) * self._cores)
        return max(self.threads + self._cores, min(wanted, most_bytes / self._row_bytes))

    def _rows_of(self, inputs: Tensors) -> int:
        return len(next(iter(inputs.values()))) if self.spec.max_batch and inputs else 1


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8-sig", errors="replace").removesuffix("\n").split("\n")


def memory_needed(spec: ModelSpec) -> int:
    """An estimate: the weights, ONNX Runtime's repacked copy of some, and room to work in."""
    own, tower = (sum(file.size for file in each.files.values()) if each else 0 for each in (spec, spec.tower))
    return math.ceil(1.5 * (own - tower)) + (4 << 20)
