"""Loads models on demand, once each, and unloads the least recently used when memory is short."""

import asyncio
import logging
import os
import shutil
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from inferq.deployment import Deployment
from inferq.errors import InferqError
from inferq.models import fetch_file, is_whole
from inferq.specs import ModelSpec
from inferq_models.runner import Device, OnnxRunner
from inferq_worker.batcher import Watch
from inferq_worker.delivery import Item
from inferq_worker.served import Served, lanes, memory_needed

log = logging.getLogger(__name__)

_UNUSED_SECONDS = 30 * 86_400
_SLOW_LOAD_SECONDS = 0.5


class LoadedModels:
    def __init__(
        self,
        deployment: Deployment,
        resolve: Callable[[str], Awaitable[ModelSpec]],
        device: Device,
        budget: int,
        watch: Watch,
    ) -> None:
        self._deployment = deployment
        self._resolve = resolve
        self._device = device
        self._budget = budget
        self._watch = watch
        self._cache = deployment.settings.home / "cache" / "models"
        self._loading: dict[str, asyncio.Task[Served]] = {}
        self._arriving = 0
        self.served: dict[str, Served] = {}
        """The least recently used comes first."""

    async def acquire(self, ref: str, item: Item) -> Served:
        """The model, which stays loaded until `release`."""
        while (model := self.served.pop(ref, None)) is None:
            if ref not in self._loading:
                self._loading[ref] = asyncio.create_task(self._load(ref))
                self._loading[ref].add_done_callback(lambda _: self._loading.pop(ref))
            # Parked only after a while, or the worker would take all of the queue during a quick load.
            timer = asyncio.get_running_loop().call_later(_SLOW_LOAD_SECONDS, item.park)
            try:
                await asyncio.shield(self._loading[ref])
            finally:
                timer.cancel()
            item.unpark()
        self.served[ref] = model
        model.users += 1
        return model

    def release(self, model: Served) -> None:
        model.users -= 1

    async def _load(self, ref: str) -> Served:
        spec = await self._resolve(ref)
        folder = await self._files(spec)
        shape, device = lanes(spec, self._device)

        def open_runner() -> OnnxRunner:
            with self._watch.running([]):
                return OnnxRunner(spec, folder, device)

        self._arriving += memory_needed(spec)
        try:
            self.evict()
            runner = await asyncio.to_thread(open_runner)
        finally:
            self._arriving -= memory_needed(spec)
        self.served[ref] = model = Served(spec, folder, runner, shape, self._device.threads, self._watch)
        log.info("Loaded %s on %s.", ref, runner.provider)
        return model

    def evict(self) -> None:
        """Models in use stay even past the budget, since waiting for each other could deadlock. So does the last."""
        used = self._arriving + sum(memory_needed(model.spec) for model in self.served.values())
        for ref, model in list(self.served.items())[: None if self._arriving else -1]:
            if used > self._budget and not model.users and ref not in self._loading:
                used -= memory_needed(model.spec)
                self.served.pop(ref).close()
                log.info("Unloaded %s to stay within the memory for models.", ref)

    async def _files(self, spec: ModelSpec) -> Path:
        """The version's folder in the cache, with every file checked against its hash."""
        folder = self._cache / f"{spec.name}-{spec.version}-{spec.fingerprint[-16:]}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            os.utime(folder)
            for name in spec.files:
                if not await asyncio.to_thread(is_whole, spec, name, folder / name):
                    await fetch_file(self._deployment.storage, self._deployment.layout, spec, name, folder / name)
        except OSError as error:
            raise InferqError(
                "unavailable", f"The worker cannot keep {spec.ref} in {folder}: {error.strerror}."
            ) from None
        return folder

    def prune_cache(self) -> None:
        for folder in self._cache.glob("*"):
            if time.time() - folder.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)
        for partial in self._cache.rglob(".*.partial"):
            if time.time() - partial.stat().st_mtime > 3600:
                partial.unlink(missing_ok=True)
