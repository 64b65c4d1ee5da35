"""Starts an attempt at a run, and queues the parts that its outputs lack."""

import asyncio
import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from inferq import messages
from inferq.deployment import Deployment
from inferq.errors import InferqError
from inferq.jobstore.leases import WorkerReport
from inferq.policy import Policy
from inferq.runs import packer, resume, temporary
from inferq.runs.input.sources import Sources
from inferq.runs.options import Options
from inferq.runs.output.folder import Folder, LocalFolder, Staging, check_writable
from inferq.runs.output.parts import Previous, ShardInput
from inferq.runs.output.state import Finished
from inferq.runs.packs import Packs
from inferq.runs.resume import Resolve
from inferq.runs.sharding import Shard, Sharder
from inferq.runs.target import Target

_OPEN_PACKS_PER_WORKER = 8


class AttemptEnded(Exception):
    """The attempt was stopped or replaced, Redis lost it, or its input changed under it."""


class Attempt:
    """One go at finishing a run. A later attempt at the same output withdraws it.

    Several models share each shard, so a part is kept only if all of their outputs have it.
    """

    def __init__(self, deployment: Deployment, out: str, targets: Sequence[Target], sources: Sources, run: str) -> None:
        self.id = os.urandom(8).hex()
        self.run = run
        self.targets = targets
        self._deployment = deployment
        self._out = out
        self._sources = sources
        self._staging = Staging(deployment.layout, run)
        self._packs = Packs(deployment, run)
        self._slowest = max(targets, key=lambda each: each.spec.trial_seconds)
        self._pool = deployment.pool_for(self._slowest.spec)
        self._kept: set[int] = set()
        self._retried: set[tuple[int, float]] = set()
        self._policy = Policy(deployment.settings.fetch_allow)

    @classmethod
    async def begin(
        cls,
        deployment: Deployment,
        out: str,
        homes: Sequence[Folder],
        sources: Sources,
        options: Options,
        resolve: Resolve,
        earlier: Attempt | None,
    ) -> Attempt:
        """Changes nothing unless each output is new, or holds a run that this call may resume or update.

        `earlier` is the caller's own last attempt.
        """
        own, models = (earlier.run, [each.run.ref for each in earlier.targets]) if earlier else (None, options.models)
        targets = [
            await Target.open(deployment, home, sources, options.but(model=model), resolve, own)
            for home, model in zip(homes, models, strict=True)
        ]
        resume.check_answers([each.run for each in targets], options)
        attempt = cls(deployment, out, targets, sources, own or min(targets, key=lambda each: each.is_new).run.id)
        await attempt._start(options.subfolders)
        async with deployment.runs.attending(attempt.run, attempt.id):
            # Only now that the last attempt is withdrawn can no more of its parts appear.
            redone = [await each.parts_to_redo() for each in targets]
        if earlier:
            # A part that this call has written since has had its second try, and gets no third.
            attempt._retried = earlier._retried
        elif options.retry_failed or options.update:
            parts = [pair for each in targets for pair in each.finished.items()]
            attempt._retried = {(part, each.written) for part, each in parts if each.failed or each.stale}
        await attempt._choose_kept(redone, options.subfolders)
        return attempt

    async def _start(self, subfolders: Sequence[str]) -> None:
        if len({each.run.ref for each in self.targets}) < len(self.targets):
            refs = ", ".join(each.run.ref for each in self.targets)
            raise InferqError("bad_input", f"A model is named twice among {refs}.")
        self._check_shared_parts()
        for target in self.targets:
            if self._deployment.pool_for(target.spec) != self._pool:
                refs = f"{target.run.ref} and {self._slowest.run.ref}"
                raise InferqError("bad_input", f"{refs} are in different pools. Make a run for each.")
            if not isinstance(target.home, LocalFolder):
                await self._check_writable(target.home)
        for target in self.targets:
            await target.start(self.run)
        await self._announce(subfolders)

    @property
    def _finished(self) -> dict[int, Finished]:
        return {part: each for target in self.targets for part, each in target.finished.items()}

    def _check_shared_parts(self) -> None:
        finished, most = self._finished, min(each.run.max_part_rows for each in self.targets)
        for target in self.targets:
            for part, each in target.finished.items():
                if (each.first, each.rows) != (finished[part].first, finished[part].rows) or each.rows > most:
                    raise resume.refusal(target.home, "a run whose parts do not suit the other models", or_update=True)

    async def _choose_kept(self, redone: Sequence[dict[int, int]], subfolders: Sequence[str]) -> None:
        counts: Counter[str] = Counter()
        for part, each in self.targets[0].finished.items():
            same = [target.finished.get(part) for target in self.targets]
            if any(not one or one.failed != each.failed or (part, one.written) in self._retried for one in same):
                continue
            if left := [parts[part] for parts in redone if part in parts]:
                counts["resumed"] += min(left)
            else:
                self._kept.add(part)
                counts.update(embedded=each.embedded, failed=len(each.failed), resumed=each.rows)
                counts.update(truncated=each.truncated, stale=each.stale)
        if counts:
            await self._announce(subfolders, **counts)

    async def _announce(self, subfolders: Sequence[str], **counts: int) -> None:
        await self._deployment.runs.start(
            self.run,
            self.id,
            out=os.fsencode(self._out).decode(errors="backslashreplace"),
            subfolders=" ".join(subfolders),
            model=" ".join(each.run.ref for each in self.targets),
            pool=self._pool,
            rows=self.targets[0].run.counts.rows or 0,
            **counts,
        )

    async def _check_writable(self, folder: Folder) -> None:
        deployment = self._deployment
        rules = [worker.output_allow for worker in await self._workers()]
        for allowed in rules or [deployment.settings.output_allow]:
            check_writable(folder.where, deployment.layout, allowed)

    async def queue(self, throttle: bool) -> None:
        """Reads the input to its end. With `throttle`, packs are staged only as fast as workers use them."""
        runs = [each.run for each in self.targets]
        sizes = {name: min(getattr(run, name) for run in runs) for name in ("first_part_rows", "max_part_rows")}
        shards = Sharder(self._sources.chunks(runs[0].chunk_bytes), runs[0].but(**sizes), self._finished)
        for target in self.targets:
            await target.load_previous()
        reader = ThreadPoolExecutor(1)  # Each thread that reads would keep a shard's worth of freed memory.
        with temporary.writing("A pack of images"), tempfile.TemporaryDirectory(prefix="inferq-") as scratch:
            while shard := await asyncio.get_running_loop().run_in_executor(reader, shards.next):
                is_kept = shard.part in self._kept
                for target in self.targets:
                    resume.check_shard(target.folder, target.run, shard, target.finished)
                    if is_kept and shard.outdates(target.finished[shard.part], target.run):
                        raise AttemptEnded  # Its rows are counted as done, which only a new attempt can take back.
                previous = [await each.previous(shard, is_kept=is_kept) for each in self.targets]
                if not is_kept:
                    await self._add(shard, previous, Path(scratch, "pack"), throttle)
        await self._step("attend")
        for target in self.targets:
            await target.record_input(self._sources, shards.rows, shards.digest)
        alone = self._deployment.settings.pool is None
        await self._step("planned", message=self._message(None), rows=shards.rows, alone=alone)

    async def _add(self, shard: Shard, previous: list[list[Previous | None]], pack: Path, throttle: bool) -> None:
        def write() -> ShardInput:
            with pack.open("wb") as file:
                return packer.pack(shard, previous, self._policy, self._deployment.settings.max_image_bytes, file)

        storage, staged = self._deployment.storage, await asyncio.to_thread(write)
        if staged.pack_bytes:
            while throttle and await self._far_ahead():
                await self._pause()
            await self._packs.send(self.id, shard.part, pack, await self._workers())
        await storage.put(self._staging.rows(self.id, shard.part), await asyncio.to_thread(staged.encode))
        rows = self.targets[0].run.counts.rows or shard.first + len(shard.entries)
        while await self._step("add", part=shard.part, rows=rows, message=self._message(shard)) < 0:
            await self._pause()

    async def _far_ahead(self) -> bool:
        open_parts = await self._deployment.runs.open_parts(self.id)
        if open_parts < _OPEN_PACKS_PER_WORKER:
            return False
        return 0 < len(await self._workers()) * _OPEN_PACKS_PER_WORKER <= open_parts

    async def _workers(self) -> list[WorkerReport]:
        return [each for each in await self._deployment.leases.workers() if self._pool in each.pools]

    async def _pause(self) -> None:
        await asyncio.sleep(0.1)
        await self._step("attend")

    def _message(self, shard: Shard | None) -> str:
        """It is sent for the slowest model, by which workers judge how much they can take."""
        targets, slowest = [each.request for each in self.targets], self._slowest.request
        request = messages.ShardRequest(
            run=self.run,
            attempt=self.id,
            out=slowest.out,
            part=shard.part if shard else None,
            digest=shard.digest if shard else "",
            targets=[each._asdict() for each in targets],
        )
        part = f"{self.id}/{shard.part if shard else 'end'}"
        return messages.envelope("shard", slowest.model, [messages.encode(request)], part=part, tower=slowest.tower)

    async def _step(self, step: str, **values: object) -> int:
        answer = await self._deployment.runs.step(step, self.run, self.id, **values)
        if not answer:
            raise AttemptEnded
        return answer
