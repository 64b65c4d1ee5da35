"""Starts an attempt at a run, and queues the parts that its output lacks."""

import asyncio
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from inferq import messages
from inferq.deployment import Deployment
from inferq.policy import Policy
from inferq.runs import packer, passwords, resume, temporary
from inferq.runs.input.sources import Sources
from inferq.runs.options import Options
from inferq.runs.output import failures, inventory, part_files
from inferq.runs.output.folder import Folder, LocalFolder, Staging, check_writable
from inferq.runs.output.mirror import Mirror
from inferq.runs.output.parts import Checkpoint
from inferq.runs.output.state import Finished, Marker, RunFile, find_run, read_finished, write_marker, write_run
from inferq.runs.resume import Resolve
from inferq.runs.sharding import Shard, Sharder
from inferq.specs import DEFAULT_TEXT_MODEL, ModelSpec
from inferq.tensors import Array

_OPEN_PACKS_PER_WORKER = 8


class AttemptEnded(Exception):
    """The attempt was stopped or replaced, Redis lost it, or its input changed under it."""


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
        self._retried: set[tuple[int, float]] = set()
        self._policy = Policy(deployment.settings.fetch_allow)

    @classmethod
    async def begin(
        cls,
        deployment: Deployment,
        folder: Folder,
        sources: Sources,
        options: Options,
        resolve: Resolve,
        earlier: "Attempt | None",
    ) -> "Attempt":
        """Changes nothing unless the output is new, or holds a run of the same input and model.

        `earlier` is the caller's own last attempt.
        """
        own = earlier.run.id if earlier else None
        run = await find_run(folder)
        finished = await read_finished(folder) if run else {}
        rebuilt = await inventory.rebuild_markers(folder, run, finished) if run else []
        finished |= {marker.part: Finished.of(marker) for marker in rebuilt}
        outdated: dict[int, int] = {}
        if run and (finished or run.input_digest or run.id == own):
            spec = await resume.same_model(folder, run, options, resolve)
            outdated = await resume.check_input(folder, run, sources, finished)
            await failures.check_replaceable(folder)
        else:
            await (failures.check_replaceable(folder, has_rows=False) if run else resume.check_unused(folder))
            spec = await resolve(options.model or (None if options.text_column is None else DEFAULT_TEXT_MODEL))
            # An attempt that stopped before it had anything to show binds nobody, and its staged files are not reused.
            if run:
                await deployment.runs.stop(run.id, None, "interrupted")
            run = resume.new_run(own or deployment.new_id(), sources, spec, options)
        attempt = cls(deployment, folder, sources, run, spec)
        await attempt._start(rebuilt)
        if earlier:
            # A part that this call has written since has had its second try, and gets no third.
            attempt._retried = earlier._retried
        elif options.retry_failed:
            attempt._retried = {(part, each.written) for part, each in attempt._finished.items() if each.failed}
        await attempt._choose_kept(finished, outdated)
        return attempt

    async def _start(self, rebuilt: Sequence[Marker]) -> None:
        if isinstance(self._folder, LocalFolder):
            await self._folder.remove_partial_files()
        else:
            await self._check_writable()
        # These come first, since only a run that is recorded as finished can be read without them.
        for marker in rebuilt:
            await write_marker(self._folder, marker)
        self.run = self.run.but(state="running")
        await write_run(self._folder, self.run)
        await self._announce()
        # Only now that the last attempt is withdrawn can no more of its parts appear.
        async with self._deployment.runs.attending(self.run.id, self.id):
            if self._mirror:
                await self._mirror.pull_all()
            self._finished = await read_finished(self._folder)

    async def _choose_kept(self, checked: Mapping[int, Finished], outdated: Mapping[int, int]) -> None:
        """`outdated` holds for the parts that are still as they were `checked`."""
        if not self._finished:
            return
        async with self._deployment.runs.attending(self.run.id, self.id):
            damaged = await inventory.damaged(self._folder, self._finished)
        embedded = failed = reused = truncated = 0
        for part, each in self._finished.items():
            if part in damaged or (part, each.written) in self._retried:
                continue
            if part in outdated and each == checked[part]:
                reused += outdated[part]
            else:
                self._kept.add(part)
                embedded, failed = embedded + each.embedded, failed + len(each.failed)
                truncated += each.truncated
        await self._announce(embedded=embedded, failed=failed, truncated=truncated, resumed=embedded + failed + reused)

    async def _announce(self, **counts: int) -> None:
        await self._deployment.runs.start(
            self.run.id,
            self.id,
            out=os.fsencode(self._folder.where).decode(errors="backslashreplace"),
            model=self.run.ref,
            pool=self._deployment.pool_for(self._spec),
            rows=self.run.counts.rows or 0,
            **counts,
        )

    async def _check_writable(self) -> None:
        deployment = self._deployment
        pool = deployment.pool_for(self._spec)
        rules = [worker.output_allow for worker in await deployment.leases.workers() if pool in worker.pools]
        for allowed in rules or [deployment.settings.output_allow]:
            check_writable(self._folder.where, deployment.layout, allowed)

    async def queue(self, throttle: bool) -> None:
        """Reads the input to its end. With `throttle`, packs are staged only as fast as workers use them."""
        shards = Sharder(self._sources.chunks(self.run.chunk_bytes), self.run, self._finished)
        with temporary.writing("A pack of images"), tempfile.NamedTemporaryFile(prefix="inferq-") as pack:
            while shard := await asyncio.to_thread(shards.next):
                resume.check_shard(self._folder, self.run, shard, self._finished)
                if shard.part not in self._kept:
                    await self._add(shard, pack, throttle)
                elif shard.outdates(self._finished[shard.part], self.run):
                    raise AttemptEnded  # Its rows are counted as done, which only a new attempt can take back.
        await self._step("attend")
        counts = self.run.counts.but(rows=shards.rows, skipped=self._sources.skipped)
        folders = tuple(sorted(self._sources.manifest_folders))
        self.run = self.run.but(input_digest=shards.digest, counts=counts, manifest_folders=folders)
        await write_run(self._folder, self.run)
        alone = self._deployment.settings.pool is None
        await self._step("planned", message=self._message(None), rows=shards.rows, alone=alone)

    async def _add(self, shard: Shard, pack: IO[bytes], throttle: bool) -> None:
        storage, limit = self._deployment.storage, self._deployment.settings.max_image_bytes
        vectors = await self._reusable(shard)
        staged = await asyncio.to_thread(packer.pack, shard, vectors, self._policy, limit, pack)
        if staged.pack_bytes:
            while throttle and await self._far_ahead():
                await self._pause()
            await storage.upload(self._staging.pack(self.id, shard.part), Path(pack.name))
        await storage.put(self._staging.rows(self.id, shard.part), await asyncio.to_thread(staged.encode))
        if vectors:
            saved = await asyncio.to_thread(Checkpoint(vectors=vectors).encode, staged)
            await storage.put(self._staging.checkpoint(shard.part, shard.digest), saved)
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

    async def _reusable(self, shard: Shard) -> dict[int, Array]:
        """The vectors that a finished part hands on to its replacement. The part stays until that is whole."""
        finished = self._finished.get(shard.part)
        if finished is None or not (rows := shard.unchanged_rows(finished, self.run)):
            return {}
        sources = {row: passwords.from_text(entry.source) for row, entry in shard.embedded(finished).items()}
        vectors = await part_files.vectors_left(self._folder, shard.part, sources, self.run.per_image)
        return {row: vectors[row] for row in rows if row in vectors}

    def _message(self, shard: Shard | None) -> str:
        request = messages.ShardRequest(
            run=self.run.id,
            attempt=self.id,
            out=self._staging.out if self._mirror else self._folder.where,
            part=shard.part if shard else None,
            digest=shard.digest if shard else "",
            output=self.run.output,
            per_image=self.run.per_image,
            prompt=self.run.prompt,
        )
        tower = self.run.prompt is not None and self._spec.tower is not None
        part = f"{self.id}/{shard.part if shard else 'end'}"
        return messages.envelope("shard", self.run.ref, [messages.encode(request)], part=part, tower=tower)

    async def _step(self, step: str, **values: object) -> int:
        answer = await self._deployment.runs.step(step, self.run.id, self.id, **values)
        if not answer:
            raise AttemptEnded
        return answer
