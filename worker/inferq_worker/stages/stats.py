"""What this worker has done, for its reports."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from inferq.jobstore.leases import ModelCounts
from inferq_worker.serving.base import LoadedModel
from inferq_worker.work.item import Item


class Stats:
    def __init__(self) -> None:
        self._outcomes: dict[str, Counter[str]] = defaultdict(Counter)
        self._app_outcomes: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        self._seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._batches: dict[str, Counter[int]] = defaultdict(Counter)
        self._calls: dict[str, Counter[str]] = defaultdict(Counter)
        self._ran: dict[str, float] = defaultdict(float)
        self._waited: dict[str, float] = defaultdict(float)
        self.items = 0
        self.busy_seconds = 0.0

    def count(self, item: Item, outcome: str) -> None:
        self.items += len(item.ids)
        self._outcomes[item.delivery.model][outcome] += len(item.ids)
        if item.delivery.app:
            self._app_outcomes[item.delivery.model][item.delivery.app][outcome] += len(item.ids)
        seconds = self._seconds[item.delivery.model]
        for stage, spent in item.timings.items():
            seconds[stage] += spent

    def collect(self, served: Mapping[str, LoadedModel]) -> dict[str, ModelCounts]:
        """Takes over the batchers' tallies, so that they outlive an unloaded model. Sizes go up to a power of two."""
        for ref, model in served.items():
            calls, model.calls = model.calls, Counter()
            self._calls[ref] += calls
            if (batcher := model.batcher) is None:
                continue
            sizes, batcher.batch_sizes = batcher.batch_sizes, Counter()
            busy, batcher.busy_seconds = batcher.busy_seconds, 0
            waited, batcher.waited_seconds = batcher.waited_seconds, 0
            self._ran[ref] += busy
            self._waited[ref] += waited
            self.busy_seconds += busy / batcher.policy.threads
            for rows, count in list(sizes.items()):
                self._batches[ref][1 << (rows - 1).bit_length()] += count
        return {
            ref: ModelCounts(
                outcomes=self._outcomes[ref],
                calls=self._calls[ref],
                run_seconds=self._ran[ref],
                waited_seconds=self._waited[ref],
                app_outcomes={app: dict(each) for app, each in self._app_outcomes[ref].items()},
                stage_seconds=self._seconds[ref],
                batch_sizes=self._batches[ref],
            )
            for ref in {*self._outcomes, *self._calls}
        }
