"""The deployment's figures in Prometheus's format. They all come from Redis, so every gateway gives the same."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from inferq.deployment import Deployment
from inferq.jobstore import keys
from inferq.jobstore.jobs import QueueCounts
from inferq.jobstore.leases import WorkerReport
from inferq.jobstore.runs import Progress
from inferq.settings import Settings
from inferq.specs import TOWER

_LEAST_SECONDS, _UPLOAD_SECONDS = 0.001, 10
_BATCH_SIZES = [1 << power for power in range(11)]


async def render(deployment: Deployment) -> bytes:
    queue, workers, runs = (
        await deployment.jobs.counts(),
        await deployment.leases.workers(),
        await deployment.runs.active(),
    )
    settings = deployment.settings
    apps = {each.partition(":")[0]: 0.0 for each in settings.app_tokens} | await deployment.jobs.tally(keys.APP_JOBS)
    hangs = int(await deployment.redis.do("GET", keys.HANGS) or 0)
    return generate_latest(
        _Collector(queue, workers, runs, await _work_seconds(deployment, runs), apps, hangs, settings)
    )


async def _work_seconds(deployment: Deployment, runs: list[Progress]) -> dict[str, float]:
    """By pool, for one worker process. Until a worker there has run a model, the time of its trial stands in."""
    items: defaultdict[str, float] = defaultdict(float, await deployment.jobs.tally(keys.WORK))
    for run in runs:
        for ref in run.model.split():
            items[f"{run.pool} {ref}"] += max(run.rows - run.done - run.saved, 0)
    costs, seconds = await deployment.jobs.tally(keys.COSTS), defaultdict[str, float](float)
    for name, count in items.items():
        pool, _, ref = name.partition(" ")
        cost = costs.get(name) or costs.get(f"{name}/{TOWER}")
        if cost is None and ref not in ("callback", "link"):
            spec = await deployment.catalog.find(ref) if ":" in ref else None
            cost = max(spec.trial_seconds, _LEAST_SECONDS) if spec else _UPLOAD_SECONDS
        seconds[pool] += count * (cost or _LEAST_SECONDS)
    return seconds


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
    work_seconds: Mapping[str, float]
    app_jobs: Mapping[str, float]
    hangs: int
    settings: Settings

    def collect(self) -> Iterable[Metric]:
        return [*self._queue(), *self._workers(), *self._models(), *self._custom()]

    def _queue(self) -> Iterator[Metric]:
        queue = self.queue
        yield _gauge("queue_jobs", "Jobs that are queued or running.", queue.open_jobs)
        yield _gauge(
            "queue_limit_jobs", "The number of jobs at which the queue is full.", self.settings.max_queued_jobs
        )
        yield _gauge("queue_oldest_seconds", "The age of the oldest queued or running job.", queue.oldest_seconds)
        waiting: dict[tuple[str, ...], float] = {(pool,): count for pool, count in queue.messages.items()}
        yield _gauges("queue_messages", "Messages that no worker has taken yet.", "pool", waiting)
        ended: dict[tuple[str, ...], float] = {(state,): count for state, count in queue.ended.items()}
        yield _gauges("job_records", "Records of ended jobs that Redis holds.", "state", ended)
        pools = {*queue.messages, *self.work_seconds, *(pool for each in self.workers for pool in each.pools)}
        # A stock Celery app's task is no job until a worker has read it, and must still call for one.
        work: dict[tuple[str, ...], float] = {
            (pool,): max(self.work_seconds.get(pool, 0), queue.messages.get(pool, 0) * _LEAST_SECONDS)
            for pool in sorted(pools)
        }
        yield _gauges("pool_work_seconds", "How long one worker process would take for the open work.", "pool", work)
        apps: dict[tuple[str, ...], float] = {(app,): count for app, count in self.app_jobs.items()}
        yield _gauges("app_queue_jobs", "An app's jobs that are queued or running.", "app", apps)
        yield _gauge("app_queue_limit_jobs", "The number of those at which it is refused.", self.settings.max_app_jobs)
        yield _gauge("runs_active", "Bulk runs that have not ended.", len(self.runs))
        rows: Counter[tuple[str, ...]] = Counter({(pool,): 0 for pool in queue.messages})
        for run in self.runs:
            rows[(run.pool,)] += max(run.rows - run.done - run.saved, 0)
        yield _gauges("run_rows_left", "Rows of bulk runs that are still to do.", "pool", rows)
        yield _gauge("redis_memory_bytes", "The memory that Redis uses.", queue.redis_bytes)
        if queue.redis_limit:
            limit = queue.redis_limit * self.settings.max_redis_share
            yield _gauge("redis_memory_limit_bytes", "The memory in use at which the queue is full.", limit)

    def _workers(self) -> Iterator[Metric]:
        yield CounterMetricFamily("inferq_worker_hangs", "Worker processes that hung and were replaced.", self.hangs)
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
        jobs = CounterMetricFamily("inferq_jobs", "Jobs and bulk rows that ended.", labels=[*labels, "app", "outcome"])
        stages = CounterMetricFamily("inferq_stage_seconds", "Their time in each stage.", labels=[*labels, "stage"])
        batches = HistogramMetricFamily("inferq_batch_size", "Rows in each run of a model.", labels=labels)
        for worker in self.workers:
            for model, counts in worker.counts.items():
                own = Counter(counts.outcomes) - sum(map(Counter, counts.app_outcomes.values()), Counter[str]())
                for app, outcomes in {"": own, **counts.app_outcomes}.items():
                    for outcome, count in outcomes.items():
                        jobs.add_metric([worker.name, model, app, outcome], count)
                for stage, seconds in counts.stage_seconds.items():
                    stages.add_metric([worker.name, model, stage], seconds)
                if sizes := counts.batch_sizes:
                    buckets = [(str(most), sum(sizes[each] for each in sizes if each <= most)) for most in _BATCH_SIZES]
                    batches.add_metric([worker.name, model], [*buckets, ("+Inf", sum(sizes.values()))], None)
        yield from (jobs, stages, batches)

    def _custom(self) -> Iterable[Metric]:
        """Under the names that Python models gave them. The library would add `_total` to a counter's."""
        families: dict[str, Metric] = {}
        for worker in self.workers:
            for each in worker.custom_metrics:
                name = each.name.removesuffix("_total") if each.kind == "counter" else each.name
                kind = "unknown" if each.kind == "counter" and name == each.name else each.kind
                family = families.setdefault(each.name, Metric(name, each.description, kind))
                for suffix, labels, value in each.samples if family.type == kind else ():
                    family.add_sample(each.name + suffix, labels | {"worker": worker.name}, float(value))
        return families.values()
