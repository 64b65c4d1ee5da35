"""The deployment's figures in Prometheus's format. They all come from Redis, so every gateway gives the same."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from inferq.deployment import Deployment
from inferq.jobstore.jobs import QueueCounts
from inferq.jobstore.leases import WorkerReport
from inferq.jobstore.runs import Progress

_BATCH_SIZES = [1 << power for power in range(11)]


async def render(deployment: Deployment) -> bytes:
    queue, workers, runs = (
        await deployment.jobs.counts(),
        await deployment.leases.workers(),
        await deployment.runs.active(),
    )
    settings = deployment.settings
    return generate_latest(_Collector(queue, workers, runs, settings.max_queued_jobs, settings.max_redis_share))


def _gauge(name: str, about: str, value: float) -> Metric:
    return GaugeMetricFamily(f"inferq_{name}", about, value)


def _gauges(name: str, about: str, labels: str, values: Mapping[tuple[str, ...], float]) -> Metric:
    family = GaugeMetricFamily(f"inferq_{name}", about, labels=labels.split())
    for key, value in values.items():
        family.add_metric(key, value)
    return family


@dataclass(frozen=True)
class _Collector:
    queue: QueueCounts
    workers: list[WorkerReport]
    runs: list[Progress]
    max_jobs: int
    max_redis_share: float

    def collect(self) -> Iterable[Metric]:
        return [*self._queue(), *self._workers(), *self._models()]

    def _queue(self) -> Iterator[Metric]:
        queue = self.queue
        yield _gauge("queue_jobs", "Jobs that are queued or running.", queue.open_jobs)
        yield _gauge("queue_limit_jobs", "The number of jobs at which the queue is full.", self.max_jobs)
        yield _gauge("queue_oldest_seconds", "The age of the oldest queued or running job.", queue.oldest_seconds)
        waiting: dict[tuple[str, ...], float] = {(pool,): count for pool, count in queue.messages.items()}
        yield _gauges("queue_messages", "Messages that no worker has taken yet.", "pool", waiting)
        ended: dict[tuple[str, ...], float] = {(state,): count for state, count in queue.ended.items()}
        yield _gauges("job_records", "Records of ended jobs that Redis holds.", "state", ended)
        yield _gauge("runs_active", "Bulk runs that have not ended.", len(self.runs))
        rows: Counter[tuple[str, ...]] = Counter({(pool,): 0 for pool in queue.messages})
        for run in self.runs:
            rows[(run.pool,)] += max(run.rows - run.done - run.saved, 0)
        yield _gauges("run_rows_left", "Rows of bulk runs that are still to do.", "pool", rows)
        yield _gauge("redis_memory_bytes", "The memory that Redis uses.", queue.redis_bytes)
        if queue.redis_limit:
            limit = queue.redis_limit * self.max_redis_share
            yield _gauge("redis_memory_limit_bytes", "The memory in use at which the queue is full.", limit)

    def _workers(self) -> Iterator[Metric]:
        by_health: Counter[tuple[str, ...]] = Counter((each.device, each.health) for each in self.workers)
        yield _gauges("workers", "Live worker processes.", "device health", by_health)
        serving: Counter[tuple[str, ...]] = Counter({(pool,): 0 for pool in self.queue.messages})
        serving.update((pool,) for each in self.workers if each.health == "ok" for pool in each.pools)
        yield _gauges("pool_workers", "Healthy workers that serve the pool.", "pool", serving)
        for name, field, about in (
            ("device_busy_ratio", "busy", "The share of the time in which the worker ran a model."),
            ("device_memory_bytes", "device_memory_bytes", "The memory in use on the worker's GPU."),
            ("worker_memory_bytes", "memory_bytes", "The worker's resident memory."),
        ):
            values = {(each.name, each.device): getattr(each, field) for each in self.workers}
            yield _gauges(name, about, "worker device", {key: each for key, each in values.items() if each is not None})

    def _models(self) -> Iterator[Metric]:
        """By worker, since a sum over workers would fall when one left, which a counter must never do."""
        labels = ["worker", "model"]
        jobs = CounterMetricFamily("inferq_jobs", "Jobs and bulk rows that ended.", labels=[*labels, "outcome"])
        stages = CounterMetricFamily("inferq_stage_seconds", "Their time in each stage.", labels=[*labels, "stage"])
        batches = HistogramMetricFamily("inferq_batch_size", "Rows in each run of a model.", labels=labels)
        for worker in self.workers:
            for model, counts in worker.counts.items():
                for outcome, count in counts.outcomes.items():
                    jobs.add_metric([worker.name, model, outcome], count)
                for stage, seconds in counts.stage_seconds.items():
                    stages.add_metric([worker.name, model, stage], seconds)
                if sizes := counts.batch_sizes:
                    buckets = [(str(most), sum(sizes[each] for each in sizes if each <= most)) for most in _BATCH_SIZES]
                    batches.add_metric([worker.name, model], [*buckets, ("+Inf", sum(sizes.values()))], None)
        yield from (jobs, stages, batches)
