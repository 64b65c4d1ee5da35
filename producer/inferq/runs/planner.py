"""Starts an attempt at a run, and queues the parts that its output lacks."""

import asyncio
import os
import tempfile
from pathlib import Path
from typing import IO

from inferq import messages
from inferq.deployment import Deployment
from inferq.policy import Policy
from inferq.runs import packer, parts, resume
from inferq.runs.cutter import Cutter, Finished, Shard
from inferq.runs.folder import Folder, LocalFolder, Staging, check_writable, marker_file
from inferq.runs.mirror import Mirror
from inferq.runs.parts import Checkpoint, ShardInput
from inferq.runs.resume import Options, Resolve
from inferq.runs.sources import Sources
from inferq.runs.state import RunFile, find_run, finished_parts, write_run
from inferq.specs import ModelSpec

_OPEN_PACKS_PER_WORKER = 8


class Over(Exception):
    """The attempt was stopped or replaced, or Redis lost it."""


class Attempt:
    """One go at finishing a run. A later attempt at the same output withdraws it."""

    def __init__(self, deployment: Deployment, folder: Folder, sources: Sources, run: RunFile, spec: ModelSpec) -> None:
        self.id = os.urandom(8).hex()
        self.run = run
        self._deployment = deployment
        self._folder = folder
        self._sources = sources
        self._spec = spec
        self._staging = Staging(deployment.layout, run.id)
        self._mirror = Mirror(deployment, run.id, folder) if isinstance(folder, LocalFolder) else None
        self._finished: dict[int, Finished] = {}
        self._kept: set[int] = set()
        self._retried: set[int] = set()
        self._policy = Policy(deployment.settings.fetch_allow)

    @classmethod
    async def begin(
        cls,
        deployment: Deployment,
        folder: Folder,
        sources: Sources,
        options: Options,
        resolve: Resolve,
        own: str | None,
    ) -> "Attempt":
        """Changes nothing unless the output is new, or holds a run of the same input and model.

        `own` is the run's id if the caller made an earlier attempt.
        """
        run = await find_run(folder)
        finished = {} if run is None else await resume.read_finished(folder, {})
        if run and (finished or run.input_digest or run.id == own):
            spec = await resume.same_model(folder, run, options, resolve)
            await resume.check_input(folder, run, sources, finished)
        else:
            if run is None:
                await resume.check_unused(folder)
            spec = await resolve(options.model)
            # An attempt that stopped before it had anything to show binds nobody, and its staged files are not reused.
            if run:
                await deployment.runs.stop(run.id, None, "interrupted")
            run = resume.new_run(own or deployment.new_id(), sources, spec, options)
        attempt = cls(deployment, folder, sources, run, spec)
        await attempt._start(finished, options.retry_failed)
        return attempt

    async def _start(self, finished: dict[int, Finished], retry_failed: bool) -> None:
        if self._mirror is None:
            await self._check_writable()
        self.run = self.run.but(state="running")
        await write_run(self._folder, self.run)
        await self._announce(0, 0)
        # Only now that the last attempt is withdrawn can no more of its parts appear.
        async with self._deployment.runs.attending(self.run.id, self.id):
            if self._mirror:
                await self._mirror.pull_all()
            listed = await finished_parts(self._folder)
            self._finished = await resume.read_finished(self._folder, finished)
            for damaged in set(listed) - self._finished.keys():
                await self._folder.delete(marker_file(damaged))
            if not self._finished:
                return
            whole = await resume.intact(self._folder, self.run, self._finished)
        self._retried = {part for part in whole if retry_failed and self._finished[part].failed}
        self._kept = whole - self._retried
        failed = sum(len(self._finished[part].failed) for part in self._kept)
        await self._announce(sum(self._finished[part].rows for part in self._kept) - failed, failed)

    async def _announce(self, embedded: int, failed: int) -> None:
        await self._deployment.runs.start(
            self.run.id,
            self.id,
            out=os.fsencode(self._folder.where).decode(errors="backslashreplace"),
            model=self.run.ref,
            pool=self._deployment.pool_for(self._spec),
            rows=self.run.counts.rows or 0,
            embedded=embedded,
            failed=failed,
            resumed=embedded + failed,
        )

    async def _check_writable(self) -> None:
        deployment = self._deployment
        pool = deployment.pool_for(self._spec)
        rules = [worker.output_allow for worker in await deployment.leases.workers() if pool in worker.pools]
        for allowed in rules or [deployment.settings.output_allow]:
            check_writable(self._folder.where, deployment.layout, allowed)

    async def queue(self, throttle: bool) -> None:
        """Reads the input to its end. With `throttle`, packs are staged only as fast as workers use them."""
        shards = Cutter(self._sources.chunks(), self.run, self._finished)
        with tempfile.NamedTemporaryFile(prefix="inferq-") as pack:
            while shard := await asyncio.to_thread(shards.next):
                resume.check_shard(self._folder, self.run, shard, self._finished)
                if shard.part not in self._kept:
                    await self._add(shard, pack, throttle)
        await self._step("attend")
        counts = self.run.counts.but(rows=shards.rows, skipped=self._sources.skipped)
        folders = tuple(sorted(self._sources.manifest_folders))
        self.run = self.run.but(input_digest=shards.digest, counts=counts, manifest_folders=folders)
        await write_run(self._folder, self.run)
        alone = self._deployment.settings.pool is None
        await self._step("planned", message=self._message(None), rows=shards.rows, alone=alone)

    async def _add(self, shard: Shard, pack: IO[bytes], throttle: bool) -> None:
        storage, limit = self._deployment.storage, self._deployment.settings.max_image_bytes
        staged = await asyncio.to_thread(packer.pack, shard, self._policy, limit, pack)
        if staged.needs_pack:
            while throttle and await self._far_ahead():
                await self._pause()
            await storage.upload(self._staging.pack(self.id, shard.part), Path(pack.name))
        await storage.put(self._staging.rows(self.id, shard.part), await asyncio.to_thread(staged.encode))
        if shard.part in self._finished:
            await self._reopen(shard, staged)
        rows = self.run.counts.rows or shard.first + len(shard.entries)
        while await self._step("add", part=shard.part, rows=rows, message=self._message(shard)) < 0:
            await self._pause()

    async def _far_ahead(self) -> bool:
        open_parts = await self._deployment.runs.open_parts(self.id)
        if open_parts < _OPEN_PACKS_PER_WORKER:
            return False
        pool = self._deployment.pool_for(self._spec)
        workers = sum(pool in worker.pools for worker in await self._deployment.leases.workers())
        return 0 < workers * _OPEN_PACKS_PER_WORKER <= open_parts

    async def _pause(self) -> None:
        await asyncio.sleep(0.1)
        await self._step("attend")

    async def _reopen(self, shard: Shard, staged: ShardInput) -> None:
        """Makes a finished part unfinished. For a retry, the rows that it embedded become its checkpoint."""
        finished = self._finished[shard.part]
        if shard.part in self._retried and len(finished.failed) < finished.rows:
            vectors, metadata = await parts.read_part(self._folder, shard.part)
            saved = Checkpoint(vectors=dict(zip(metadata["row"].to_pylist(), vectors, strict=True)))
            data = await asyncio.to_thread(saved.encode, staged)
            await self._deployment.storage.put(self._staging.checkpoint(shard.part, shard.digest), data)
        if self._mirror:
            await self._mirror.remote.delete(marker_file(shard.part))
        await self._folder.delete(marker_file(shard.part))

    def _message(self, shard: Shard | None) -> str:
        request = messages.ShardRequest(
            run=self.run.id,
            attempt=self.id,
            out=self._staging.out if self._mirror else self._folder.where,
            part=shard.part if shard else None,
            digest=shard.digest if shard else "",
            output=self.run.output,
            per_image=self.run.per_image,
        )
        part = f"{self.id}/{shard.part if shard else 'end'}"
        return messages.envelope("shard", self.run.ref, [messages.encode(request)], part=part)

    async def _step(self, step: str, **values: object) -> int:
        answer = await self._deployment.runs.step(step, self.run.id, self.id, **values)
        if not answer:
            raise Over
        return answer
