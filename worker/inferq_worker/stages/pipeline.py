"""The one path that every item takes, be it a job or a bulk row: prepare, batch, run."""

import contextlib
from collections.abc import AsyncIterator

from inferq_worker.inputs.kind import InputKind, StartAgain
from inferq_worker.serving.model_cache import ModelCache
from inferq_worker.stages.isolation import Isolation
from inferq_worker.stages.stats import Stats
from inferq_worker.work.blame import explained, may_wait
from inferq_worker.work.errors import WorkLost
from inferq_worker.work.item import Item


class Pipeline:
    def __init__(self, models: ModelCache, isolation: Isolation, stats: Stats) -> None:
        self._models = models
        self._isolation = isolation
        self._stats = stats

    @contextlib.asynccontextmanager
    async def tracking(self, item: Item) -> AsyncIterator[None]:
        """Encloses all of an item's work: watched for crashes, tallied, and then taken out of the backlog.

        It raises nothing but InferqError and WorkLost.
        """
        try:
            async with self._isolation.whole(item):
                yield
            self._stats.count(item, "succeeded")
        except WorkLost:
            raise
        except Exception as cause:
            error = explained(cause, item.delivery.part or item.id)
            if len(item.ids) == 1 and not may_wait(item.delivery, error):
                self._stats.count(item, error.code)
            raise error from None
        finally:
            item.done()

    async def compute[T, R](self, item: Item, kind: InputKind[T, R], value: T) -> R:
        """Takes a fetched input through the item's model."""
        delivery = item.delivery
        with await self._models.acquire(item.model) as model:
            while True:
                outputs = kind.check(model.spec, value)
                # A suspect runs alone, so it needs no room, and must not keep others from it while it waits.
                room = contextlib.nullcontext() if delivery.history else kind.room(item, model, value)
                try:
                    async with room, self._isolation.risky(item):
                        results = await kind.run(item, model, value, outputs)
                    delivery.backlog.costs[item.model] = model.cost + kind.cost
                    return kind.finish(model, value, results)
                except StartAgain as need:
                    value = need.value
