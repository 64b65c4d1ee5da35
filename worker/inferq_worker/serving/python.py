"""A loaded Python model: a thread for each instance, and the calls that they make to other models."""

import asyncio
import contextlib
import graphlib
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextvars import ContextVar

from inferq import tensors
from inferq.errors import InferqError
from inferq.specs import ModelSpec
from inferq.tensors import Tensors
from inferq_models.pipelines.host import Request
from inferq_models.pipelines.python import Instance, Program
from inferq_worker.batching.batcher import Batcher, BatchPolicy
from inferq_worker.batching.collator import STACKING, Collator
from inferq_worker.batching.watchdog import Watchdog
from inferq_worker.serving.base import LoadedModel
from inferq_worker.work.blame import may_wait
from inferq_worker.work.item import Item

_BATCH_SECONDS = 1.0

about: ContextVar[tuple[str, str]] = ContextVar("about", default=("", ""))
"""The id and the parameters of the request that this task serves. An ensemble's steps inherit them."""
_caller: ContextVar[str | None] = ContextVar("caller", default=None)


class Calls:
    """Knows which Python models wait for which, and refuses the call that would close a circle.

    It goes by model, not by job: two jobs that enter a circle at different models would block each other for good.
    """

    def __init__(
        self,
        resolve: Callable[[str], Awaitable[ModelSpec]],
        acquire: Callable[[str], Awaitable[LoadedModel]],
    ) -> None:
        self.resolve = resolve
        self.acquire = acquire
        self._waits: Counter[tuple[str, str]] = Counter()

    @contextlib.contextmanager
    def waiting(self, caller: str, callee: str) -> Iterator[None]:
        if (caller, callee) not in self._waits:
            self._check([*self._waits, (caller, callee)])
        self._waits[caller, callee] += 1
        try:
            yield
        finally:
            self._waits -= Counter([(caller, callee)])

    @staticmethod
    def _check(waits: Sequence[tuple[str, str]]) -> None:
        if {caller for caller, _ in waits}.isdisjoint(callee for _, callee in waits):
            return
        graph: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
        for caller, callee in waits:
            graph.add(callee, caller)
        try:
            graph.prepare()
        except graphlib.CycleError as error:
            circle = " -> ".join(error.args[1])
            raise InferqError("model_failed", f"Models call each other in a cycle: {circle}. Break it.") from None


class LoadedPython(LoadedModel):
    batcher: Batcher[tuple[Item, Request], Tensors]

    def __init__(self, program: Program, provider: str, calls: Calls, cores: int, watchdog: Watchdog) -> None:
        super().__init__(program.spec, program.home, cores)
        self._program, self._provider, self._calls, self._watchdog = program, provider, calls, watchdog
        self._loop = asyncio.get_running_loop()
        self._ragged = {each.name for each in program.config.input if each.allow_ragged_batch}
        self._local = threading.local()
        self._indices = iter(range(program.instances))
        self._started: list[Future[None]] = [Future() for _ in range(program.instances)]
        self._ended: list[Future[None]] = [Future() for _ in range(program.instances)]
        policy = BatchPolicy(program.instances, max(self.spec.max_batch, 1), _BATCH_SECONDS, self.spec.queue_delay)
        self.batcher = Batcher("model", self._execute, policy, watchdog, within=self._instance)

    async def started(self) -> None:
        """Waits until every instance is initialised, and closes the model if one fails."""
        try:
            await asyncio.gather(*map(asyncio.wrap_future, self._started))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.batcher.close()

    async def ended(self) -> None:
        """Waits until every instance of a closed model is finalised."""
        await asyncio.wait(list(map(asyncio.wrap_future, self._ended)))

    @contextlib.contextmanager
    def _instance(self) -> Iterator[None]:
        """An instance stays on one thread, since libraries keep state by thread, as torch does its grad mode."""
        index = next(self._indices)
        instance = self._local.instance = Instance(self._program)
        try:
            with self._watchdog.running([]):
                instance.initialize(index)
            self._started[index].set_result(None)
        except InferqError as error:
            self._started[index].set_exception(error)
        yield
        with self._watchdog.running([]):
            instance.close()
        self._ended[index].set_result(None)

    async def run(self, item: Item, inputs: Tensors, outputs: Sequence[str], collator: Collator = STACKING) -> Tensors:
        item.provider = item.provider or self._provider
        request_id, parameters = about.get()
        rows, request = max(self._rows_of(inputs), 1), Request(request_id or item.id, inputs, outputs, parameters)
        self._row_bytes = 1 + sum(map(tensors.weight, inputs.values())) / rows
        # As in Triton, code that stacks its requests can count on equal shapes.
        key = tuple((name, name in self._ragged or array.shape[1:]) for name, array in inputs.items())
        caller = _caller.get()
        with self._calls.waiting(caller, self.spec.ref) if caller else contextlib.nullcontext():
            return await self.batcher.submit(item, (item, request), key, rows)

    def _execute(self, batch: list[tuple[Item, Request]]) -> Sequence[Tensors | InferqError]:
        # Triton's API does not say which request a call serves, so all run under the first one's item.
        item = batch[0][0]
        pinned: dict[str, str] = {}
        obstacles: list[InferqError] = []

        async def call(ref: str, request: Request) -> Tensors:
            _caller.set(self.spec.ref)
            about.set((request.id, request.parameters))
            try:
                if ref not in pinned:
                    pinned.setdefault(ref, (await self._calls.resolve(ref)).ref)
                with await self._calls.acquire(pinned[ref]) as model:
                    tensors.check_outputs(model.spec, request.outputs, 0)
                    return await model.run_step(item, tensors.check_inputs(model.spec, request.inputs), request.outputs)
            except InferqError as error:
                if may_wait(item.delivery, error):
                    obstacles.append(error)
                raise

        instance: Instance = self._local.instance
        answers = instance.execute(
            [request for _, request in batch],
            lambda *arguments: asyncio.run_coroutine_threadsafe(call(*arguments), self._loop).result(),
        )
        # Whatever the model's code made of a call that failed for a passing cause, its jobs are tried again.
        return [obstacles[0]] * len(batch) if obstacles else answers
