"""The parts of one worker process, which all its jobs share."""

import asyncio
import math

from inferq.concurrency.background import Background
from inferq.concurrency.slots import Slots
from inferq.deployment import Deployment
from inferq.errors import InferqError
from inferq.settings import Settings
from inferq.specs import ModelSpec
from inferq.storage.fast import FastStorage
from inferq_worker.batching.watchdog import Watchdog
from inferq_worker.fetching.fetcher import Fetcher
from inferq_worker.host.assignments import Assignment
from inferq_worker.inputs.images import Images
from inferq_worker.inputs.tensors import PlainTensors
from inferq_worker.inputs.texts import Texts
from inferq_worker.serving.model_cache import ModelCache
from inferq_worker.serving.open_device import open_device
from inferq_worker.stages.isolation import Isolation
from inferq_worker.stages.pipeline import Pipeline
from inferq_worker.stages.stats import Stats
from inferq_worker.uploads import uploader
from inferq_worker.work.backlog import Backlog
from inferq_worker.work.health import Health

_STAGED_BYTES = 128 << 20
_S3_PATIENCE = 5.0
_GPU_IMAGES = 1024  # two batches that run, and two that fill


class Context(Deployment):
    """A worker waits for Redis as long as it takes. Work for which S3 fails goes back, as another may reach it."""

    def __init__(self, settings: Settings, assignment: Assignment) -> None:
        super().__init__(settings, math.inf, FastStorage(settings, _S3_PATIENCE))
        self.redis.unchecked_rights += (("PSUBSCRIBE", f"/{self.redis.database}.celery.pidbox"),)
        self.spawn = Background()
        self.assignment = assignment
        self.name = assignment.name
        self.cores = assignment.cores
        self.watchdog = Watchdog()
        self.stats = Stats()
        self.health = Health()
        self.backlog = Backlog(self.cores, lambda: self.spawn(self.leases.wake(self.name)), self.health)
        self.leases.is_idle = self.backlog.is_empty
        budget = settings.model_memory_bytes or min(assignment.memory_bytes, assignment.gpu_bytes or 1 << 62) // 2
        self.models = ModelCache(self, self.spec, open_device(settings, assignment), self.cores, budget, self.watchdog)
        self.fetcher = Fetcher(
            settings, self.source_stores, _GPU_IMAGES if assignment.gpu else max(192, 96 * self.cores)
        )
        self.images = Images(settings, self.cores, self.watchdog)
        self.texts = Texts(self.models, self.cores, self.watchdog)
        self.tensors = PlainTensors()
        self.pipeline = Pipeline(self.models, Isolation(self), self.stats)
        self.uploader = uploader.Uploader(self, assignment.threads)
        self.staged_inputs = Slots(lambda: _STAGED_BYTES)
        self.computing: dict[str, asyncio.Future[bytes | None]] = {}
        """The embeddings that jobs are computing now, by their URI."""
        self.redis_is_short = False

    async def spec(self, ref: str) -> ModelSpec:
        """Resolves a model. Jobs may name a default one before it exists, and then it is added here."""
        if model := self.models.loaded.get(ref):
            return model.spec
        # A name is looked up for each batch of a Python model that calls it. Its version is checked when it loads.
        if spec := await (self.catalog.find_stored(ref) if ":" in ref else self.catalog.find(ref)):
            return spec
        if not (name := await self.awaited_default(ref)):
            return await self.catalog.resolve(ref)
        try:
            await self.uploader.add_default(name)
        except InferqError as error:
            if error.code != "conflict":
                raise
        return await self.added_default(name)
