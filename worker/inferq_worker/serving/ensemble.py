"""A loaded ensemble. It has no thread of its own: each step joins the batches of its model."""

from collections.abc import Sequence
from pathlib import Path

from inferq.specs import ModelSpec
from inferq.tensors import Tensors
from inferq_models.pipelines.ensemble import Ensemble
from inferq_worker.batching.collator import STACKING, Collator
from inferq_worker.serving.base import LoadedModel
from inferq_worker.work.item import Item


class LoadedEnsemble(LoadedModel):
    def __init__(self, spec: ModelSpec, folder: Path, steps: Sequence[LoadedModel], cores: int) -> None:
        """It is a user of its `steps` until it is closed."""
        super().__init__(spec, folder, cores)
        self._steps = steps
        self._by_ref = {step.spec.ref: step for step in steps}
        self._ensemble = Ensemble(spec, [step.spec for step in steps])
        for step in steps:
            step.users += 1
        for output in spec.outputs:
            for ref, name in spec.makers(output.name):
                if inherited := self._by_ref[ref].labels.get(name):
                    self.labels.setdefault(output.name, inherited)

    @property
    def threads(self) -> int:
        return max(step.threads for step in self._steps)

    @property
    def rows(self) -> int:
        return max(step.rows for step in self._steps)

    @property
    def cost(self) -> float:
        return sum(step.cost for step in self._steps)

    def _ready_limit(self) -> float:
        """Enough to keep every step busy."""
        return sum(step._ready_limit() for step in self._by_ref.values())

    async def run(self, item: Item, inputs: Tensors, outputs: Sequence[str], collator: Collator = STACKING) -> Tensors:
        return await self._ensemble.run(inputs, outputs, lambda ref, *call: self._by_ref[ref].run_step(item, *call))

    def close(self) -> None:
        for step in self._steps:
            step.users -= 1
