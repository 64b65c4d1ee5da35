"""The workers' side of the queue: messages held under a lease, and the reports that say who is alive."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from inferq.concurrency.coalescer import Coalescer
from inferq.jobstore import keys
from inferq.jobstore.connection import RedisConnection
from inferq.jobstore.key_writes import KeyWrite
from inferq.records import State
from inferq.settings import DEFAULT_POOL, PRIVATE_POOL
from inferq.specs import Frozen

Fate = Literal["crash", "hang"]
Cause = Literal["origin", "deployment", "eta"]
"""Where the fault lies for which a message waits, unless it waits for its time."""


class ModelCounts(Frozen):
    """What one worker has done with one model since it started."""

    outcomes: dict[str, int] = {}
    app_outcomes: dict[str, dict[str, int]] = {}
    """Those of the `outcomes` that were for an app."""
    calls: dict[str, int] = {}
    """The outcomes of calls from ensembles and Python models."""
    run_seconds: float = 0
    waited_seconds: float = 0
    """For a batch, once in the worker."""
    stage_seconds: dict[str, float] = {}
    batch_sizes: dict[int, int] = {}


class CustomMetric(Frozen):
    """One that a Python model keeps. A sample is a suffix, labels and a number, as text since it may be NaN."""

    name: str
    description: str
    kind: str
    samples: tuple[tuple[str, dict[str, str], str], ...]


class WorkerReport(Frozen):
    name: str
    pid: int
    device: str
    provider: str
    cores: int
    pools: tuple[str, ...]
    health: str = "ok"
    """Or `stopping`, `hung`, `unhealthy` for a fault of its own, or `waiting` for a service. `problem` says which."""
    problem: str | None = None
    notes: tuple[str, ...] = ()
    """Why it is slower than it might be."""
    models: tuple[str, ...] = ()
    holding: int = 0
    per_second: float = 0
    busy: float = 0
    memory_bytes: int = 0
    device_memory_bytes: int | None = None
    output_allow: tuple[str, ...] = ()
    home: str | None = None
    counts: dict[str, ModelCounts] = {}
    custom_metrics: tuple[CustomMetric, ...] = ()


def unserved(pool: str, workers: Sequence[WorkerReport]) -> str | None:
    """Why no worker will take a pool's work now, if none will."""
    own = [worker for worker in workers if pool in worker.pools]
    if any(worker.health == "ok" for worker in own):
        return None
    if problem := next((worker.problem for worker in own if worker.problem), None):
        return f"No healthy worker serves the pool {pool}. {problem}"
    option = "" if pool == DEFAULT_POOL else f" --pool {pool}"
    return f"No live worker serves the pool {pool}. Start one with `inferq worker{option}`."


class Ending(NamedTuple):
    """Jobs that end in one state, each with its own head. A lone one may keep its `request`, for a retry."""

    lease: str
    state: State
    ids: Sequence[str]
    heads: Sequence[str]
    request: bytes | None = None


class Wait(NamedTuple):
    """Jobs that count as queued again, with a `note` that says why, while their message is still held."""

    lease: str
    ids: Sequence[str]
    note: str


class Deferral(NamedTuple):
    """Ends a lease, and keeps its message aside for `seconds`. It then goes `ahead` of the queue, or behind it."""

    lease: str
    seconds: float
    ahead: bool
    cause: Cause
    waited: float
    note: str


class Dropped(NamedTuple):
    """Ends the lease on a stock Celery app's task, which is not queued again."""

    lease: str


class Leases:
    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis
        self._settings = redis.settings
        self.finish = Coalescer(self._finish)
        """Ends a write, jobs (answering whether any counted) or a lease, given by name or Deferral, or notes a wait."""
        self.is_idle: Callable[[], bool] = lambda: False
        """Whether the worker has nothing in hand, so that the next message had best be its own."""
        self._checks: Coalescer[tuple[str, str], int] = Coalescer(lambda asked: redis.run("check_lease", asked=asked))

    async def _finish(self, items: list[KeyWrite | Ending | Wait | Deferral | Dropped | str]) -> list[bool]:
        closed = await self._redis.run(
            "finish",
            writes=[(item.key, item.writer) for item in items if isinstance(item, KeyWrite)],
            endings=[item._asdict() for item in items if isinstance(item, Ending)],
            waits=[item._asdict() for item in items if isinstance(item, Wait)],
            deferrals=[item._asdict() for item in items if isinstance(item, Deferral)],
            dropped=[item.lease for item in items if isinstance(item, Dropped)],
            leases=[item for item in items if isinstance(item, str)],
            idle=self.is_idle(),
            seconds=self._settings.record_seconds,
        )
        counts = iter(closed)
        return [not isinstance(item, Ending) or bool(next(counts)) for item in items]

    async def check_lease(self, lease: str, work: str) -> bool:
        """Whether the lease stands and the job or part `work` is open."""
        return bool(await self._checks((lease, work)))

    async def mark_alone(self, lease: str, item: str) -> None:
        """Notes that an item now runs by itself or, with an empty name, that none does."""
        await self._redis.run("mark_alone", lease=lease, item=item)

    async def heartbeat(
        self, report: WorkerReport, leases: Sequence[str], costs: Mapping[str, float]
    ) -> tuple[bool, list[str]]:
        """Answers whether Redis is short of memory, and which of the leases are lost. `costs` are seconds per item."""
        short, lost = await self._redis.run(
            "heartbeat",
            worker=report.name,
            report=report.model_dump_json(),
            leases=leases,
            costs=costs,
            pools=report.pools,
            private=PRIVATE_POOL,
            default_pool=DEFAULT_POOL,
            seconds=self._settings.lease_seconds,
            record_seconds=self._settings.record_seconds,
            share=self._settings.max_redis_share,
        )
        return bool(short), [lease.decode() for lease in lost]

    async def renew_all(self, worker: str, report: WorkerReport | None) -> None:
        """Renews all that a worker holds, when it is too busy to do so itself."""
        encoded = report and report.model_dump_json()
        await self._redis.run("worker_leases", worker=worker, report=encoded, seconds=self._settings.lease_seconds)

    async def release_all(self, worker: str, fate: Fate | None) -> None:
        """Puts back all that a worker holds."""
        await self._redis.run("worker_leases", worker=worker, fate=fate)

    async def count_hang(self) -> None:
        await self._redis.do("INCR", keys.HANGS)

    async def deferred(self) -> list[tuple[Cause, str]]:
        """The cause and the note of messages that are set aside."""
        return [(cause.decode(), note.decode()) for cause, note in await self._redis.run("deferred")]

    async def worker(self, name: str) -> WorkerReport | None:
        report = await self._redis.do("GET", keys.WORKER + name)
        return WorkerReport.model_validate_json(report) if report else None

    async def wake(self, worker: str) -> None:
        await self._redis.run("wake", bell=f"worker:{worker}")

    async def workers(self) -> list[WorkerReport]:
        names = sorted(await self._redis.do("ZRANGE", keys.WORKERS, 0, -1))
        found = await self._redis.do("MGET", *(keys.WORKER.encode() + name for name in names)) if names else []
        return [WorkerReport.model_validate_json(report) for report in found if report]
