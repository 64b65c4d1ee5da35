"""One process's connections to a deployment, on one event loop."""

import asyncio
import copy
import hashlib
import os
from collections.abc import Callable

from inferq import messages
from inferq.catalog import Catalog
from inferq.errors import Unavailable
from inferq.jobstore.connection import RedisConnection
from inferq.jobstore.jobs import JobStore, unknown_job
from inferq.jobstore.key_writes import KeyWrites
from inferq.jobstore.leases import Leases
from inferq.jobstore.runs import RunStore
from inferq.jobstore.submitter import NewJob, Route, Submitter
from inferq.jobstore.watcher import Watcher
from inferq.records import Record
from inferq.settings import DEFAULT_POOL, Settings
from inferq.specs import DEFAULT_MODEL, DEFAULT_SOURCES, ModelSpec
from inferq.storage.layout import Layout
from inferq.storage.s3 import Storage
from inferq.storage.source_stores import SourceStores

CLIENT_PATIENCE = 4.0


class GivenId(str):
    """An idempotency key that is itself the job's id, as the id of a Celery task is."""


def default_upload(name: str) -> messages.UploadRequest:
    return messages.UploadRequest(name, (), DEFAULT_SOURCES[name].removeprefix("hf:"), {"version": 1})


class Deployment:
    def __init__(self, settings: Settings, patience: float = CLIENT_PATIENCE, storage: Storage | None = None) -> None:
        self.settings = settings
        self.redis = RedisConnection(settings, patience)
        self.storage = storage or Storage(settings, patience)
        self.source_stores = SourceStores(self.storage)
        self.app = settings.app
        self.layout = Layout(settings.bucket, settings.app)
        self.jobs = JobStore(self.redis)
        self.leases = Leases(self.redis)
        self.key_writes = KeyWrites(self.redis)
        self.runs = RunStore(self.redis)
        self.catalog = Catalog(self.redis, self.storage, self.layout)
        self._prefix = os.urandom(4).hex()
        self.watcher = Watcher(self.redis, self.jobs, self._prefix)
        self.submitter = Submitter(self.redis, self.jobs, self.watcher)

    def view(self, app: str | None, **changes: object) -> Deployment:
        """The same connections, for another app and with other settings."""
        view = copy.copy(self)
        view.settings = self.settings.model_copy(update={"app": app, **changes})
        view.app, view.layout = app, Layout(self.settings.bucket, app)
        return view

    def new_id(self, idempotency_key: str | None = None) -> str:
        """An id in the form of a UUID. The same idempotency key always gives the same one."""
        if isinstance(idempotency_key, GivenId):
            return str(idempotency_key)
        if idempotency_key is None:
            digits = self._prefix + os.urandom(12).hex()
        else:
            # Redis's channels span its databases, and waiters know a job by its id, so no two databases share an id.
            scope = b"%d\xff" % self.redis.database if self.redis.database else b""
            scope += self.app.encode() + b"\xfe" if self.app else b""
            digits = hashlib.sha256(scope + idempotency_key.encode(errors="surrogatepass")).hexdigest()
        return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:32]}"

    def pool_for(self, spec: ModelSpec | None) -> str:
        return self.settings.pool or (spec.pool if spec else DEFAULT_POOL)

    def route(self, kind: messages.Kind, spec: ModelSpec, asked: str | None = None) -> Route:
        return Route(kind, spec.ref, self.pool_for(spec), spec.trial_seconds, asked or spec.ref, app=self.app)

    def upload_route(self, name: str, pool: str | None = None) -> Route:
        return Route("upload", name, self.settings.pool or pool or DEFAULT_POOL)

    async def awaited_default(self, ref: str) -> str | None:
        """The name of the default model that `ref`, which was not found, means before that model's first use."""
        if (name := ref.removesuffix(":1")) not in DEFAULT_SOURCES:
            return None
        entry = await self.catalog.entry(name)
        return name if not entry.removed and entry.versions in ([], [1]) else None

    async def model(self, ref: str | None) -> ModelSpec:
        """Resolves `ref`. A default model is added first if this is its first use."""
        ref = ref or DEFAULT_MODEL
        if spec := await self.catalog.find(ref):
            return spec
        if name := await self.awaited_default(ref):
            request = messages.encode(default_upload(name))
            new_job = NewJob(self.new_id(), self.upload_route(name), request, DEFAULT_SOURCES[name])
            await self.submitter.submit([new_job])
            error = (await self.final_record(new_job.id)).error
            if error and error.code != "conflict":
                raise error
            return await self.added_default(name)
        return await self.catalog.resolve(ref)

    async def added_default(self, name: str) -> ModelSpec:
        """Waits for whoever is committing that default model."""
        for _ in range(240):
            if spec := await self.catalog.find(f"{name}:1"):
                return spec
            await asyncio.sleep(0.25)
        raise Unavailable(f"Another upload of {name}:1 began, but has not finished. Try again.")

    async def final_record(self, job_id: str) -> Record:
        with self.watcher.watching([job_id]) as endings:
            ((_, raw),) = await endings.next()
        if raw is None:
            raise unknown_job(job_id)
        return Record(raw)

    async def close(self) -> None:
        await self.watcher.close()
        await self.redis.close()
        self.storage.close()
        self.source_stores.close()


Connect = Callable[[], Deployment]
"""Gives the Deployment for the calling process and event loop."""
