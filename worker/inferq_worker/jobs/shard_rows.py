"""Takes the rows of one shard through the pipeline, and keeps those that are finished safe."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator

from inferq.errors import InferqError, ModelFault
from inferq.messages import ShardRequest, Target
from inferq.runs.output.parts import STALE, Checkpoint, ShardInput
from inferq.runs.output.state import Effort
from inferq_worker.context import Context
from inferq_worker.jobs.bulk_row import BulkRows, loaded_as
from inferq_worker.work.blame import Blame, blame, may_wait
from inferq_worker.work.delivery import Delivery
from inferq_worker.work.errors import HostPaused, WorkLost
from inferq_worker.work.item import Item

_TICK_SECONDS = 0.25
_CHECK_SECONDS = 1.0
_SAVE_SECONDS = 5.0
_LAST_SAVE_SECONDS = 2.0
_MODEL_FAILURES = 8


class ShardRows:
    """A shard's rows on their way through the pipeline. Those that wait for a few slow ones wait in a checkpoint."""

    def __init__(
        self,
        context: Context,
        delivery: Delivery,
        request: ShardRequest,
        rows: BulkRows,
        shard: ShardInput,
        checkpoint: str,
    ) -> None:
        self.checkpoint = checkpoint
        self.has_saved = False
        self._context = context
        self._delivery = delivery
        self._request = request
        self._rows = rows
        self._shard = shard
        self._fresh = Checkpoint(request.attempt)
        self._pending: dict[int, Item] = {}
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._obstacles: list[InferqError] = []
        self._known = self._computed = self._model_failures = 0
        self._failed: set[int] = set()
        self._failed_reported = 0
        self._started = time.time()

    async def embed(self, earlier: Checkpoint, pack: int) -> Checkpoint:
        """An outcome for every row. `pack` is the descriptor of the shard's pack.

        If some rows must wait for their origin, the others are saved, and the fault of one is raised.
        """
        self._fresh, known, work = earlier, earlier.rows, []
        self._known, earlier_results = len(known), bool(earlier.results)
        for at, task in enumerate(self._shard.tasks):
            row = self._shard.first + at
            if task.code:
                self._fresh.results.pop(row, None)
                self._fresh.failures[row] = self._shard.failure(row, task.code, task.message)
            elif row in known:
                continue
            elif self._shard.previous and (results := self._rows.if_current(at)):
                self._fresh.results[row] = results
            else:
                self._pending[row] = Item(self._delivery, [str(row)])
                work.append(asyncio.create_task(self._embed(row, pack)))
        self._context.backlog.activate(self._delivery.load, len(work))
        self._context.backlog.set_unsaved(self._delivery.load, len(self._shard.tasks) - len(known))
        everything = asyncio.gather(*work)
        async with self.saved_if_stopped():
            try:
                await self._watch(everything)
            finally:
                for each in work:
                    each.cancel()
                # Its outcome is of no more use, but must count as seen.
                everything.add_done_callback(lambda done: done.cancelled() or done.exception())
        if self._obstacles:
            await self._save()
            raise max(self._obstacles, key=lambda error: isinstance(error, HostPaused))
        outcomes = await self._gathered()
        if not (self._rows.computed or earlier_results) and self._model_failures >= _MODEL_FAILURES:
            self._blame_model(outcomes)
        if len(outcomes.rows) < len(self._shard.tasks):
            raise WorkLost  # A worker that had lost this shard replaced the checkpoint with its own.
        return outcomes

    @contextlib.asynccontextmanager
    async def saved_if_stopped(self) -> AsyncIterator[None]:
        try:
            yield
        except asyncio.CancelledError, Exception:
            with contextlib.suppress(TimeoutError, InferqError):
                await asyncio.wait_for(self._save(), _LAST_SAVE_SECONDS)
            raise

    async def _embed(self, row: int, pack: int) -> None:
        item, at = self._pending[row], row - self._shard.first
        try:
            async with self._context.pipeline.tracking(item):
                self._fresh.results[row] = await self._rows.embed(item, at, pack)
            self._delivery.progressed = True
        except InferqError as error:
            if blame(error) not in (Blame.ITEM, Blame.ORIGIN):
                raise  # It would be the same for the other rows.
            if may_wait(self._delivery, error):
                self._obstacles.append(error)
                del self._pending[row]
                return
            self._model_failures += error.code == "model_failed"
            self._fresh.failures[row] = self._shard.failure(row, error.code, error.message)
            if blame(error) is Blame.ORIGIN and (kept := self._rows.if_kept(at)):
                self._fresh.results[row] = [each._replace(validator=STALE) for each in kept]
        del self._pending[row]
        self._computed += 1
        for stage, seconds in item.timings.items():
            self._seconds[stage] += seconds

    def _blame_model(self, outcomes: Checkpoint) -> None:
        """A model that fails on every input that inferq prepared for it is at fault, not the inputs."""
        model = self._context.models.loaded.get(self._delivery.model)
        if model and (model.spec.text or (model.spec.image and model.spec.image.preprocess)):
            example = next(each for each in outcomes.failures.values() if each.code == "model_failed")
            raise ModelFault("model_failed", f"The model failed on {self._model_failures} rows. {example.message}")

    async def _watch(self, everything: asyncio.Future[list[None]]) -> None:
        rows = len(self._shard.tasks)
        checked = saved = time.monotonic()
        while not (await asyncio.wait([everything], timeout=_TICK_SECONDS))[0]:
            now, unsaved = time.monotonic(), len(self._fresh.rows)
            if now - checked > _CHECK_SECONDS:
                checked = now
                await self._delivery.check(self._delivery.part)
                await self._report_failures()
            stalled = bool(self._pending) and all(item.parked for item in self._pending.values())
            # A shard that has cost a worker its life may do so again.
            if (stalled and 4 * unsaved >= rows) or (
                (stalled or self._delivery.history) and now - saved > _SAVE_SECONDS
            ):
                await self._save()
                saved = time.monotonic()
            if stalled:
                self._lighten()
        everything.result()

    async def _report_failures(self) -> None:
        self._failed |= self._fresh.failures.keys() - self._fresh.results.keys()
        if (count := len(self._failed)) != self._failed_reported:
            self._failed_reported, request = count, self._request
            await self._context.runs.step("failing", request.run, request.attempt, part=request.part, rows=count)

    async def _save(self) -> None:
        """Moves the finished rows from memory to the checkpoint."""
        moved = self._fresh.rows
        if not moved or (len(moved) == self._known and not self.has_saved):  # The checkpoint has these already.
            return
        outcomes = await self._gathered()
        await self._context.storage.put(self.checkpoint, await asyncio.to_thread(outcomes.encode, self._shard))
        self.has_saved = True
        await self._report_failures()
        self._fresh.forget(moved)
        request = self._request
        await self._context.runs.step("saved", request.run, request.attempt, part=request.part, rows=len(outcomes.rows))
        self._lighten()

    def _lighten(self) -> None:
        """Leaves room for other shards, as far as this one has no work to lose."""
        at_stake = len(self._pending)
        if 3 * at_stake <= len(self._shard.tasks):
            # A few stragglers keep some weight, which bounds how many pile up.
            at_stake = at_stake // 4 + 4
        unsaved = len(self._fresh.rows) - (0 if self.has_saved else self._known)
        load = self._delivery.load
        self._context.backlog.set_unsaved(load, min(load.unsaved, at_stake + unsaved))

    async def _gathered(self) -> Checkpoint:
        data = await self._context.storage.get(self.checkpoint) if self.has_saved else None
        outcomes = Checkpoint.decode(data, self._shard, self._request.attempt)
        outcomes.update(self._fresh)
        return outcomes

    def effort(self, target: Target) -> Effort:
        context = self._context
        model = context.models.loaded.get(self._delivery.model)
        return Effort(
            worker=context.name,
            # While the model loads, no stage is what holds the run up.
            started=max(self._started, model.loaded_at if model else 0),
            finished=time.time(),
            cores=context.cores,
            decode_threads=context.images.bulk_threads,
            model_threads=model.threads if model else 1,
            rows=self._computed,
            precisions=tuple(sorted(precision for each, precision in self._rows.precisions if each == target)),
            notes=context.models.notes(loaded_as(target)),
            **{stage: self._seconds[stage] for stage in ("fetch", "decode", "model")},
        )
