"""Takes the rows of one shard through the pipeline, and keeps those that are finished safe."""

import asyncio
import contextlib
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator

from inferq.display import printable
from inferq.errors import InferqError, ModelFault
from inferq.messages import ShardRequest
from inferq.runs.output.parts import Checkpoint, ShardInput, StagedRow
from inferq.runs.output.state import Effort, Failure
from inferq.tensors import Array
from inferq_worker.context import Context
from inferq_worker.fetching.fetcher import ImageBytes, ImageLocation
from inferq_worker.inputs.images import ImageInput
from inferq_worker.inputs.texts import TextInput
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
        shard: ShardInput,
        checkpoint: str,
    ) -> None:
        self.checkpoint = checkpoint
        self.has_saved = False
        self._context = context
        self._delivery = delivery
        self._request = request
        self._shard = shard
        self._fresh = Checkpoint(request.attempt)
        self._pending: dict[int, Item] = {}
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._truncated: dict[int, bool] = {}
        self._precisions: set[str] = set()
        self._obstacles: list[InferqError] = []
        self._known = self._computed = self._model_failures = 0
        self._started = time.time()

    async def embed(self, earlier: Checkpoint, pack: int) -> Checkpoint:
        """An outcome for every row. `pack` is the descriptor of the shard's pack.

        If some rows must wait for their origin, the others are saved, and the fault of one is raised.
        """
        self._fresh, known = earlier, earlier.rows
        self._known = len(known)
        work = []
        for row, task in enumerate(self._shard.tasks, self._shard.first):
            if task.code:
                self._fresh.vectors.pop(row, None)
                self._fresh.failures[row] = Failure(task.source, row, task.code, task.message)
            elif row not in known:
                self._pending[row] = Item(self._delivery, [str(row)])
                work.append(asyncio.create_task(self._embed(row, task, pack)))
        self._context.backlog.activate(self._delivery.load, len(work))
        self._context.backlog.set_unsaved(self._delivery.load, len(work))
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
        if not outcomes.vectors and self._model_failures >= _MODEL_FAILURES:
            self._blame_model(outcomes)
        if len(outcomes.rows) < len(self._shard.tasks):
            raise WorkLost  # A worker that had lost this shard replaced the checkpoint with its own.
        return outcomes

    @contextlib.asynccontextmanager
    async def saved_if_stopped(self) -> AsyncIterator[None]:
        try:
            yield
        except (asyncio.CancelledError, Exception):
            with contextlib.suppress(TimeoutError, InferqError):
                await asyncio.wait_for(self._save(), _LAST_SAVE_SECONDS)
            raise

    async def _embed(self, row: int, task: StagedRow, pack: int) -> None:
        item = self._pending[row]
        try:
            async with self._context.pipeline.tracking(item):
                is_image = self._request.prompt is None
                self._fresh.vectors[row] = await (self._image(item, task, pack) if is_image else self._text(item, task))
            self._truncated[row] = bool(item.truncated)
            self._delivery.progressed = True
            if item.precision:
                self._precisions.add(item.precision)
        except InferqError as error:
            if blame(error) not in (Blame.ITEM, Blame.ORIGIN):
                raise  # It would be the same for the other rows.
            if may_wait(self._delivery, error):
                self._obstacles.append(error)
                del self._pending[row]
                return
            self._model_failures += error.code == "model_failed"
            self._fresh.failures[row] = Failure(task.source, row, error.code, error.message)
        del self._pending[row]
        self._computed += 1
        for stage, seconds in item.timings.items():
            self._seconds[stage] += seconds

    async def _image(self, item: Item, task: StagedRow, pack: int) -> Array:
        context = self._context
        image: ImageLocation | ImageBytes = ImageLocation(task.location)
        if not task.location:
            image = ImageBytes(
                printable(task.source, 300), lambda: os.pread(pack, task.length, task.offset) if task.length else b""
            )
        async with context.fetcher.open(image, item) as fetched:
            return await context.pipeline.compute(item, context.images, ImageInput(fetched, self._request.output))

    async def _text(self, item: Item, task: StagedRow) -> Array:
        texts = self._context.texts
        tokens = await texts.tokenise(item, TextInput([task.source], self._request.prompt, literal=True))
        return (await self._context.pipeline.compute(item, texts, tokens)).reshape(-1)

    async def count_truncated(self, outcomes: Checkpoint) -> int:
        """Of the embedded texts. Those that came from a checkpoint are tokenised for this."""
        if self._request.prompt is None:
            return 0
        shard, item = self._shard, Item(self._delivery, [""])
        earlier = [shard.tasks[row - shard.first].source for row in outcomes.vectors.keys() - self._truncated.keys()]
        if earlier:
            await self._context.texts.tokenise(item, TextInput(earlier, self._request.prompt, literal=True))
        return item.truncated + sum(self._truncated.values())

    def _blame_model(self, outcomes: Checkpoint) -> None:
        """A model that fails on every input that inferq prepared for it is at fault, not the inputs."""
        model = self._context.models.loaded.get(self._delivery.model)
        if model and (model.spec.text or (model.spec.image and model.spec.image.preprocess)):
            example = next(each for each in outcomes.failures.values() if each.code == "model_failed")
            raise ModelFault("model_failed", f"The model failed on {self._model_failures} rows. {example.message}")

    async def _watch(self, everything: "asyncio.Future[list[None]]") -> None:
        rows = len(self._shard.tasks)
        checked = saved = time.monotonic()
        while not (await asyncio.wait([everything], timeout=_TICK_SECONDS))[0]:
            now, unsaved = time.monotonic(), len(self._fresh.rows)
            if now - checked > _CHECK_SECONDS:
                checked = now
                await self._delivery.check(self._delivery.part)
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

    async def _save(self) -> None:
        """Moves the finished rows from memory to the checkpoint."""
        moved = self._fresh.rows
        if not moved or (len(moved) == self._known and not self.has_saved):  # The checkpoint has these already.
            return
        outcomes = await self._gathered()
        await self._context.storage.put(self.checkpoint, await asyncio.to_thread(outcomes.encode, self._shard))
        self.has_saved = True
        for row in moved:
            self._fresh.vectors.pop(row, None)
            self._fresh.failures.pop(row, None)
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

    def effort(self) -> Effort:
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
            precisions=tuple(sorted(self._precisions)),
            notes=context.models.notes(self._delivery.model),
            **{stage: self._seconds[stage] for stage in ("fetch", "decode", "model")},
        )
