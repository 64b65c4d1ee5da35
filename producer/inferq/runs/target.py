"""One model's output during an attempt: what it holds already, and what of that still counts."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import Self

from inferq import messages
from inferq.deployment import Deployment
from inferq.errors import InferqError
from inferq.runs import passwords, resume
from inferq.runs.input.rows import CHUNK_BYTES
from inferq.runs.input.sources import Sources
from inferq.runs.options import Options
from inferq.runs.output import failures, generations, inventory, part_content, part_files, removed
from inferq.runs.output.folder import STALE_FILE, UPDATE, Folder, LocalFolder, Staging
from inferq.runs.output.mirror import Mirror
from inferq.runs.output.parts import STALE, Embedded, Previous
from inferq.runs.output.state import (
    FORMAT,
    Finished,
    Marker,
    RunFile,
    Update,
    find_run,
    read_finished,
    write_marker,
    write_run,
)
from inferq.runs.previous import PreviousRows
from inferq.runs.resume import Resolve
from inferq.runs.sharding import Shard
from inferq.specs import DEFAULT_TEXT_MODEL, ModelSpec

_ANEW = {"state", "input_digest", "counts", "causes", "stages", "precisions", "notes", "changes", "repeats"}


class Target:
    """Parts are written to `folder`. That is `home` or, if `before` is being updated, a hidden folder in it."""

    def __init__(self, deployment: Deployment, home: Folder, run: RunFile, spec: ModelSpec) -> None:
        self.home = self.folder = home
        self.run = run
        self.spec = spec
        self.finished: dict[int, Finished] = {}
        self.before: RunFile | None = None
        self.is_new = True
        self._deployment = deployment
        self._earlier_ids: list[str] = []
        self._rebuilt: list[Marker] = []
        self._outdated: Mapping[int, int] = {}
        self._previous: PreviousRows | None = None

    @classmethod
    async def open(
        cls, deployment: Deployment, home: Folder, sources: Sources, options: Options, resolve: Resolve, own: str | None
    ) -> Self:
        """Raises unless the call may write there. `own` is the id of the run that this call has begun before."""
        await generations.put_in_place(home)
        run, model = await find_run(home), options.models[0]
        if run is None or not (run.id == own or await resume.binding_run(home)):
            await (failures.check_replaceable(home, has_rows=False) if run else resume.check_unused(home))
            spec = await resolve(model or (None if options.text_column is None else DEFAULT_TEXT_MODEL))
            target = cls(deployment, home, resume.new_run(deployment.new_id(), sources, spec, options), spec)
        else:
            target = cls(deployment, home, run, await resume.same_model(home, run, options, resolve))
            await failures.check_replaceable(home)
            if options.update and run.id != own:
                await target._open_update(sources, options)
            else:
                resume.same_columns(home, run, sources)
                await target._resume(sources)
        target._earlier_ids = [each.id for each in (run, await find_run(home.sub(UPDATE))) if each]
        return target

    async def _resume(self, sources: Sources) -> None:
        finished = await read_finished(self.folder)
        self._rebuilt = await inventory.rebuild_markers(self.folder, self.run, finished)
        finished |= {marker.part: Finished.of(marker) for marker in self._rebuilt}
        self._outdated = await resume.check_input(self.folder, self.run, sources, finished)
        self.finished, self.is_new = finished, False

    async def _open_update(self, sources: Sources, options: Options) -> None:
        """Goes on with an unfinished update if its input is the same."""
        before = self.before = self.run
        await failures.check_replaceable(self.home, name=STALE_FILE)
        if not options.allow_shrink:
            rows = await asyncio.to_thread(sources.count, before.counts.embedded // 2 + 1)
            removed.check_shrink(before.counts.embedded - rows, before.counts.embedded)
        self.folder = self.home.sub(UPDATE)
        update = Update(of=before.created, trust_urls=options.trust_urls, allow_shrink=options.allow_shrink)
        begun = await find_run(self.folder)
        if begun and begun.update and (begun.update.of, begun.generation) == (before.created, before.generation):
            try:
                resume.same_columns(self.folder, begun, sources)
                if options.trust_urls or not begun.update.trust_urls:
                    self.run = begun.but(update=update)
                    return await self._resume(sources)
            except InferqError as error:
                if error.code != "conflict":
                    raise
        fields = before.model_dump(exclude=_ANEW) | resume.input_fields(sources, options)
        self.run = RunFile(**fields).but(
            format=FORMAT, id=self._deployment.new_id(), created=time.time(), chunk_bytes=CHUNK_BYTES, update=update
        )
        return None

    @property
    def mirror(self) -> Mirror | None:
        return Mirror(self._deployment, self.run, self.folder) if isinstance(self.folder, LocalFolder) else None

    async def start(self, run_id: str) -> None:
        for earlier in {*self._earlier_ids} - {run_id}:
            await self._deployment.runs.stop(earlier, None, "interrupted")
        if self.before and self.is_new:
            await generations.discard(self.home)
        if isinstance(self.folder, LocalFolder):
            await self.folder.remove_partial_files()
        # These come first, since only a run that is recorded as finished can be read without them.
        for marker in self._rebuilt:
            await write_marker(self.folder, marker)
        self.run = self.run.but(id=run_id, state="running")
        await write_run(self.folder, self.run)

    async def parts_to_redo(self) -> dict[int, int]:
        """Brings `finished` up to date. Answers the damaged and outdated parts, each with its vectors that hold."""
        checked = self.finished
        if mirror := self.mirror:
            await mirror.pull_all()
        self.finished = await read_finished(self.folder)
        outdated = {part: rows for part, rows in self._outdated.items() if self.finished.get(part) == checked[part]}
        return outdated | dict.fromkeys(await inventory.damaged(self.folder, self.finished), 0)

    async def load_previous(self) -> None:
        if self.before and self.run.update:
            self._previous = PreviousRows(self.before, self.run, self.run.update.trust_urls)
            await self._previous.load(self.home)

    async def previous(self, shard: Shard, *, is_kept: bool) -> list[Previous | None]:
        """What each row was before: in the part that it replaces, or else in the state that is updated."""
        found: list[Previous | None] = [None] * len(shard.entries)
        if self._previous:
            found = await asyncio.to_thread(self._previous.match, shard)
        if not is_kept and (finished := self.finished.get(shard.part)):
            unchanged = set(shard.unchanged_rows(finished, self.run))
            for row, result in (await self._results_left(shard, finished)).items():
                entry, older = shard.entries[row - shard.first], found[row - shard.first]
                is_current = result.validator != STALE and (row in unchanged or entry.stamp == result.validator)
                had_key = bool(older and older.same_key) or not self.before
                found[row - shard.first] = Previous(result, is_current and not entry.problem, had_key)
        return found

    async def _results_left(self, shard: Shard, finished: Finished) -> dict[int, Embedded]:
        """The part stays until its replacement is whole."""
        with contextlib.suppress(part_files.Incomplete):
            found = await part_files.read(self.folder, shard.part)
            return dict(zip(found[1]["row"].to_pylist(), part_content.results(*found), strict=True)) if found else {}
        if self.run.top_k or self.run.detect is not None:
            return {}
        sources = {row: passwords.from_text(entry.source) for row, entry in shard.embedded(finished).items()}
        vectors = await part_files.vectors_left(self.folder, shard.part, sources, self.run.per_image)
        return {row: Embedded(each.shape, each.tobytes(), self.run.generation + 1) for row, each in vectors.items()}

    async def record_input(self, sources: Sources, rows: int, digest: str) -> None:
        """For when all of it has been read."""
        counts = self.run.counts.but(rows=rows, skipped=sources.skipped)
        run = self.run.but(input_digest=digest, counts=counts, manifest_folders=tuple(sorted(sources.manifest_folders)))
        if (previous := self._previous) and run.update:
            absent = await removed.write(self.folder, run.generation + 1, "absent", previous.absent())
            run = run.but(update=run.update.but(keys=previous.keys, absent=absent, moved=min(previous.moved, absent)))
            self._previous = None
            if run.update and not run.update.allow_shrink:
                removed.check_shrink(absent - run.update.moved, previous.keys)
                removed.check_whole(absent - run.update.moved, sources.damage)
        self.run = run
        await write_run(self.folder, run)

    @property
    def request(self) -> messages.Target:
        run, is_local = self.run, isinstance(self.home, LocalFolder)
        return messages.Target(
            model=run.ref,
            out=Staging(self._deployment.layout, run.id).out_of(run.mirrored_as) if is_local else self.home.where,
            output=run.output,
            per_image=run.per_image,
            generation=run.generation + 1,
            update=bool(self.before) and not is_local,
            prompt=run.prompt,
            tower=run.prompt is not None and self.spec.tower is not None,
            top_k=run.top_k,
            detect=run.detect,
            embeds=run.shape != (0,),
        )
