"""Loads models on demand, once each, and unloads the least recently used when memory is short."""

import asyncio
import contextlib
import logging
import os
import shutil
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from inferq.deployment import Deployment
from inferq.errors import InferqError, ModelFault, WorkerFault
from inferq.models import fetch_file, is_whole
from inferq.specs import TOWER, ModelSpec
from inferq_models.pipelines.python import Program, forbidden
from inferq_models.runtime.auto_precision import Runners
from inferq_models.runtime.backend import Device
from inferq_models.text.tokens import TOKENIZER, Tokeniser
from inferq_worker.batching.watchdog import Watchdog
from inferq_worker.serving.base import LoadedModel, memory_needed
from inferq_worker.serving.ensemble import LoadedEnsemble
from inferq_worker.serving.graph import LoadedGraph, batch_policy
from inferq_worker.serving.python import Calls, LoadedPython
from inferq_worker.work.blame import Blame, blame, explained

log = logging.getLogger(__name__)

_UNUSED_SECONDS = 30 * 86_400
_FINALIZE_SECONDS = 2
_FAILURE_SECONDS = 1


class ModelCache:
    def __init__(
        self,
        deployment: Deployment,
        resolve: Callable[[str], Awaitable[ModelSpec]],
        device: Device,
        cores: int,
        budget: int,
        watchdog: Watchdog,
    ) -> None:
        self._deployment = deployment
        self._resolve = resolve
        self._device = device
        self.provider = device.backend.provider
        self._cores = cores
        self._budget = budget
        self._watchdog = watchdog
        self._cache = deployment.settings.home / "cache" / "models"
        self._loading: dict[str, asyncio.Task[LoadedModel]] = {}
        self._failures: dict[str, tuple[InferqError, float]] = {}
        self._outdated: list[LoadedModel] = []
        self._checking = asyncio.Lock()
        self.edition = ""
        """That of the catalog, when the loaded models were last compared with it."""
        self._arriving = 0
        self._calls = Calls(resolve, self.acquire)
        self.loaded: dict[str, LoadedModel] = {}
        """The least recently used comes first."""

    def notes(self, *refs: str) -> tuple[str, ...]:
        """Why the device, or one of these models, is slower than it might be."""
        return tuple(filter(None, [self._device.note, *(self.loaded[ref].note for ref in refs if ref in self.loaded)]))

    async def acquire(self, ref: str) -> LoadedModel:
        """The model, which stays loaded until the end of a `with` block on it."""
        while (model := self.loaded.pop(ref, None)) is None:
            if ref not in self._loading:
                self._loading[ref] = asyncio.create_task(self._load(ref))
                self._loading[ref].add_done_callback(lambda _: self._loading.pop(ref))
            await asyncio.shield(self._loading[ref])
        self.loaded[ref] = model
        model.users += 1
        return model

    async def check_against_catalog(self, edition: str) -> None:
        """Lets go of models that were removed, or whose name and version mean other weights in a new bucket."""
        async with self._checking:
            if edition != self.edition:
                self._failures.clear()
                models = dict(self.loaded)
                specs = await asyncio.gather(
                    *(self._deployment.catalog.find(each.spec.ref) for each in models.values())
                )
                for (ref, model), spec in zip(models.items(), specs, strict=True):
                    same = spec and model.spec in (spec, spec.tower and spec.text_half())
                    if not same and self.loaded.get(ref) is model:
                        self._outdated.append(self.loaded.pop(ref))
                self.edition = edition

    async def _load(self, ref: str) -> LoadedModel:
        """A failure stands for a moment, so that the jobs which wait behind it do not each load the model again."""
        failure, until = self._failures.pop(ref, (None, 0))
        if failure is None or time.monotonic() > until:
            try:
                return await self._open(ref)
            except Exception as error:
                failure, until = explained(error, ref), time.monotonic() + _FAILURE_SECONDS
            if blame(failure) is Blame.ITEM:
                failure = ModelFault(failure.code, failure.message)
        self._failures[ref] = failure, until
        raise failure.with_traceback(None)

    async def _open(self, ref: str) -> LoadedModel:
        version, _, tower = ref.partition("/")
        spec = await self._resolve(version)
        if spec.platform == "python" and not self._deployment.settings.allow_python_models:
            raise forbidden(spec.ref)
        folder = await self._files(spec, tower)
        if tower:
            spec, folder = spec.text_half(), folder / tower
        open_model = {"onnx": self._open_graph, "python": self._open_python, "ensemble": self._open_ensemble}
        self._arriving += memory_needed(spec)
        try:
            self.evict()
            self.loaded[ref] = model = await open_model[spec.platform](spec, folder)
        finally:
            self._arriving -= memory_needed(spec)
        log.info("%s", f"Loaded {ref} on {self._device.name}. {model.note or ''}".strip())
        return model

    async def _open_graph(self, spec: ModelSpec, folder: Path) -> LoadedModel:
        policy, device = batch_policy(spec, self._device, self._cores)

        def load() -> tuple[Runners, Tokeniser | None]:
            with self._watchdog.running([]):
                return Runners(spec, folder, device), Tokeniser(folder / TOKENIZER, spec.text) if spec.text else None

        runners, tokeniser = await asyncio.to_thread(load)
        model = LoadedGraph(spec, folder, runners, policy, self._cores, self._watchdog)
        model.tokeniser = tokeniser
        return model

    async def _open_python(self, spec: ModelSpec, folder: Path) -> LoadedModel:
        program = await asyncio.to_thread(Program, spec, folder, self._device)
        model = LoadedPython(program, self.provider, self._calls, self._cores, self._watchdog)
        await model.started()
        return model

    async def _open_ensemble(self, spec: ModelSpec, folder: Path) -> LoadedModel:
        with contextlib.ExitStack() as held:
            steps = [held.enter_context(await self.acquire(step.model)) for step in spec.steps]
            return LoadedEnsemble(spec, folder, steps, self._cores)

    async def finalize(self) -> None:
        """Gives Python models a moment to clean up before the process ends."""
        models = [model for model in self.loaded.values() if isinstance(model, LoadedPython)]
        for model in models:
            model.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(model.ended() for model in models)), _FINALIZE_SECONDS)

    def evict(self) -> None:
        """Models in use stay even past the budget, since waiting for each other could deadlock. So does the last."""
        for unused in [model for model in self._outdated if not model.users]:
            self._outdated.remove(unused)
            unused.close()
        used = self._arriving + sum(memory_needed(model.spec) for model in self.loaded.values())
        for ref, model in list(self.loaded.items())[: None if self._arriving else -1]:
            if used > self._budget and not model.users and ref not in self._loading:
                used -= memory_needed(model.spec)
                self.loaded.pop(ref).close()
                log.info("Unloaded %s to stay within the memory for models.", ref)

    async def _files(self, spec: ModelSpec, tower: str) -> Path:
        """The version's folder in the cache, with every file of the half that is asked for checked against its hash."""
        folder = self._cache / f"{spec.name}-{spec.version}-{spec.fingerprint[-16:]}"
        # Python code finds its files by Triton's layout.
        as_triton = spec.platform == "python"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            os.utime(folder)
            for name in spec.files:
                if spec.tower and name.startswith(f"{TOWER}/") != bool(tower):
                    continue
                path = folder / spec.name / spec.path_of(name) if as_triton else folder / name
                if not await asyncio.to_thread(is_whole, spec, name, path):
                    await fetch_file(self._deployment.storage, self._deployment.layout, spec, name, path)
        except OSError as error:
            raise WorkerFault(f"The worker cannot keep {spec.ref} in {folder}: {error.strerror}.") from None
        return folder / spec.name / str(spec.version) if as_triton else folder

    def prune_cache(self) -> None:
        for folder in self._cache.glob("*"):
            if time.time() - folder.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)
        for partial in self._cache.rglob(".*.partial"):
            if time.time() - partial.stat().st_mtime > 3600:
                partial.unlink(missing_ok=True)
